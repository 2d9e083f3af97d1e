"""Whether the training waits for its loader, and whether other workers would make the same batches."""

from __future__ import annotations

import os
import pickle
import random
import statistics
import sys
from collections.abc import Sequence

import torch

from .. import events
from ..heartbeat import host_bytes
from . import sample_sizes
from .feed import Feed

LEAST_SHARE = 0.05
LEAST_SECONDS = 0.01  # for one batch. Less than this, a worker's hand-over costs about as much
SAMPLES = 8


def _random_states() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps([random.getstate(), numpy and numpy.random.get_state(), torch.get_rng_state().tolist()])


def _is_repeatable(feed: Feed) -> bool:
    """Each worker has its own generators and its own copy of any state, and reads a stream from its beginning."""
    if feed.streams:
        return False
    before = _random_states()
    for index in feed.scanned[:SAMPLES]:
        one, other = (list(sample_sizes.tensors(feed.batch([index]))) for _ in range(2))
        if any(tensor.is_cuda for tensor in one) or not all(map(torch.equal, one, other)):  # a fork cannot use CUDA
            return False
    return _random_states() == before


def found(feed: Feed, waits: Sequence[float], updates: Sequence[float], batches: int) -> events.DataWait | None:
    """From the seconds that each timed update waited, and that it took. None if the wait does not matter."""
    wait = statistics.median(waits)
    share = wait / max(statistics.median(updates), wait, 1e-9)
    if share < LEAST_SHARE or wait < LEAST_SECONDS * batches:
        return None
    return events.DataWait(
        share=share,
        workers=feed.loader.base.num_workers,
        is_repeatable=_is_repeatable(feed),
        cores=len(os.sched_getaffinity(0)),
        rank_bytes=host_bytes(),
    )
