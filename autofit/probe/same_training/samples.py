"""The distinct samples on which two splits' gradients are compared.

They are the same in every launch, and short, so that they fit under the job's own split where real batches do not.
Each has as many target tokens as the next: a loss that is a mean over each micro-batch then weighs them alike.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from .. import ranks
from ..loops.base import Batch
from ..measure import sample_sizes
from ..measure.feed import Feed
from ..session import Session
from . import fixed_randomness

# Primes, so that no two sizes of batch are made of whole rounds of them and have the same statistics.
COUNTS = (127, 61, 31, 13, 7, 5)
CANDIDATES = 1024
SHORT_TOKENS = 16
IGNORED = -100


def short_tokens(session: Session) -> int:
    """A ring cuts each sequence into two parts for each of its ranks."""
    return math.lcm(SHORT_TOKENS, 2 * session.ring_ranks, session.ulysses_ranks)


def _is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _end_of_targets(columns: Mapping[str, Any], length: int) -> int:
    """A sample may end in padding, and begin with a prompt that takes no loss."""
    for suffix, nothing in (("labels", IGNORED), ("_masks", 0), ("completion_mask", 0), ("attention_mask", 0)):
        for key, column in columns.items():
            if key.endswith(suffix):
                values = torch.as_tensor(column).tolist()
                return max((at + 1 for at, value in enumerate(values) if value != nothing), default=length)
    return length


def shortened(sample: object, tokens: int) -> object:
    """None unless it is made of token sequences alone."""
    if isinstance(sample, list):  # a pack
        first = shortened(sample[0], tokens) if sample else None
        return [first] if first else None
    if not isinstance(sample, Mapping):
        return None
    short = dict(sample)
    left = {str(key) for key, value in sample.items() if _is_sequence(value) and len(value)}
    token_keys = sorted(filter(sample_sizes.is_token_key, left), key=len, reverse=True)
    for token_key in token_keys:
        length = len(sample[token_key])
        prefix = token_key.removesuffix("ids").removesuffix("input_")
        columns = {key: sample[key] for key in sorted(left) if key.startswith(prefix) and len(sample[key]) == length}
        if any(_is_sequence(column[0]) or isinstance(column[0], (str, Mapping)) for column in columns.values()):
            return None
        end = max(_end_of_targets(columns, length), min(tokens, length))
        for key, column in columns.items():
            short[key] = column[max(end - tokens, 0) : end]
            if key.endswith("position_ids"):
                positions = torch.arange(len(short[key]))
                short[key] = positions if isinstance(column, torch.Tensor) else positions.tolist()
        left -= set(columns)
    if "seq_lengths" in left and "input_ids" in short:  # of TRL's packs
        short["seq_lengths"] = [len(short["input_ids"])]
    has_media = any(sample_sizes.is_media_key(key) and value is not None for key, value in sample.items())
    return short if token_keys and not has_media and not left - {"labels", "seq_lengths"} else None


def copied(value: object) -> object:
    """Collators pop keys and pad in place. deepcopy would copy the whole data set behind a tensor that is a view."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    value = copy.copy(value)
    if isinstance(value, MutableMapping):
        value.update({key: copied(item) for key, item in value.items()})
    elif isinstance(value, list) and value and isinstance(value[0], (Mapping, torch.Tensor)):  # a pack, or a batch
        value = list(map(copied, value))
    return value


def _token_labels(batch: Batch, count: int) -> torch.Tensor | None:
    """The labels, if they have one row for each of `count` samples and can be replaced."""
    labels = sample_sizes.token_labels(batch)
    if labels is None or len(labels) != count or not isinstance(batch, MutableMapping):
        return None
    return labels if sample_sizes.token_tensors(batch) else None


def of_this_rank(session: Session, *pools: Sequence[int]) -> Iterator[int]:
    """The ranks take turns in drawing from the pools.

    A ring of ranks gets in turn what each of them would get alone, so an update has the same under any ring.
    """
    stride = max(len(pools[0]) // ranks.world_size(), 1)
    first = ranks.data_rank(session) * session.ring_ranks
    ring = range(first, first + session.ring_ranks)
    alone = (itertools.islice(itertools.cycle(pools[rank % len(pools)]), rank * stride, None) for rank in ring)
    return itertools.chain.from_iterable(zip(*alone, strict=True))


class Samples:
    """The samples of the loop check. They are made and used within `fixed_randomness.alike()`."""

    def __init__(self, feed: Feed, shortens: bool) -> None:
        self._feed = feed
        self._indices, sizes = self._most_alike(feed.sizes_of_first(CANDIDATES))
        self._short = self._shorten(min(short_tokens(feed.session), *sizes)) if shortens else {}
        self.is_short = bool(self._short)
        self._targets = self._common_targets()
        # The most by which a mean over each micro-batch may weigh one sample above another.
        self.unevenness = 0.0 if self._targets or self.is_short else max(sizes) / max(min(sizes), 1) - 1

    @staticmethod
    def _most_alike(sizes: dict[int, int]) -> tuple[list[int], list[int]]:
        """The run of the most similar sizes, and of those the shortest."""
        ordered = sorted(sizes, key=sizes.__getitem__)
        count = next((count for count in COUNTS if count <= len(ordered) / 3), min(len(ordered), COUNTS[-1]))
        runs = [ordered[start : start + count] for start in range(len(ordered) - count + 1)]
        runs = [run for run in runs if sizes[run[0]] > 3] or runs
        best = min(runs, key=lambda run: round(sizes[run[-1]] / max(sizes[run[0]], 1), 2))
        return sorted(best), [sizes[index] for index in best]

    def _shorten(self, tokens: int) -> dict[int, object]:
        short = {}
        for index in self._indices:
            with fixed_randomness.seeded():
                short[index] = shortened(self._feed.rows[index], tokens)
            if not short[index] or self._count_targets(short[index]) == 0:
                return {}
        return short

    def _load(self, index: int) -> object:
        """Whole samples are not kept, since pictures would count in the memory that is measured."""
        if self.is_short:
            return self._short[index]
        with fixed_randomness.seeded():
            return self._feed.rows[index]

    def _collate(self, samples: list[object]) -> Batch:
        with fixed_randomness.seeded():
            return self._feed.collate([copied(sample) for sample in samples])

    def _count_targets(self, sample: object) -> int | None:
        labels = _token_labels(self._collate([sample]), 1)
        return None if labels is None else int((labels[:, 1:] != IGNORED).sum())  # the first is shifted out

    def _common_targets(self) -> int:
        first = self._load(self._indices[0])
        try:
            if _token_labels(self._collate([first] * 3), 3) is None:  # as when the batch is flattened
                return 0
        except Exception:  # a collator may insist on the job's own batch size
            return 0
        return min(self._count_targets(self._load(index)) or 0 for index in self._indices)

    def _batch(self, indices: Iterable[int]) -> Batch:
        samples = list(map(self._load, indices))
        batch = self._collate(samples)
        labels = _token_labels(batch, len(samples))
        if self._targets and labels is not None:
            from_the_end = (labels != IGNORED).flip(1).cumsum(1).flip(1)
            batch["labels"] = labels.masked_fill(from_the_end > self._targets, IGNORED)
        return batch

    def batches(self, size: int) -> Iterator[Batch]:
        """Each rank gets the same samples in the same order, whatever the size."""
        order = of_this_rank(self._feed.session, self._indices)
        while True:
            yield self._batch(itertools.islice(order, size))

    lead_batches = batches

    def digest(self) -> str:
        """Two launches that differ in it have had other data, say from a shuffle without a seed."""
        total = hashlib.sha256()
        indices = self._indices if self.is_short else self._indices[:8]
        for index in indices:
            for tensor in sample_sizes.tensors(self._batch([index])):
                total.update(repr(tensor.flatten()[:256].tolist()).encode())
        return total.hexdigest()[:16]
