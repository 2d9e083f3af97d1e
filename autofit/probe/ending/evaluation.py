"""The script's own evaluation in a trial: all of it if it is short, and otherwise its beginning and its worst batch.

It is never shortened without need, since code that counts by class or fills an array may fail on a part of the data.
One rank may evaluate alone, so nothing here waits for the others.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator

import torch

from ..loops.base import Batch, Loader
from ..measure import sample_sizes
from ..session import Session

SECONDS = 20.0  # for one pass over a loader
FEWEST_BATCHES = 4
_FORWARD_SHARE = 1 / 3  # of the time of a training batch
_SCAN_SECONDS = 10.0


class Evaluation:
    """`batch_seconds` is the time of a training batch. It is the same on all ranks, so they stop together."""

    def __init__(self, session: Session, batch_seconds: float) -> None:
        self._session = session
        self.most_batches = max(int(SECONDS / max(batch_seconds * _FORWARD_SHARE, 1e-3)), FEWEST_BATCHES)
        self.micro_batch: int | None = None
        self.was_cut = False
        self.partial: str | None = None  # what the cut has left unchecked
        self.projected_bytes = 0  # of tensors that the batches after the cut would add

    def rest(self, loader: Loader, first_bytes: int) -> Iterable[Batch]:
        """What stands in for the batches after the cut. `first_bytes` were allocated after the first one."""
        self.was_cut = True
        meter = self._session.meter
        batches = loader.epoch_batches()
        size = loader.micro_batch(1)
        ran = f"only {self.most_batches:,} {f'of its {batches:,} ' if batches else ''}batches ran"
        if not (batches and size) or isinstance(loader.dataset, torch.utils.data.IterableDataset):
            self.partial = ran
            return ()
        growth_bytes = max(meter.strain()[1] - first_bytes, 0) // (self.most_batches - 1)
        self.projected_bytes = growth_bytes * (batches - self.most_batches)
        return self._worst(loader, size, ran)

    def _worst(self, loader: Loader, size: int, ran: str) -> Iterator[Batch]:
        collate = loader.base.collate_fn
        sizes = sample_sizes.scan(loader.dataset, collate, self._tick, targets=False, seconds=_SCAN_SECONDS)
        if sample_sizes.UNSCANNED in sizes:
            self.partial = f"{ran}, and only part of the data was scanned for the worst"
        elif self._session.meter.device.type == "cpu":
            self.partial = f"{ran} beside the worst, and on the CPU what the others would keep is not projected"
        largest = heapq.nlargest(size, range(len(sizes)), key=sizes.__getitem__)
        yield loader.to_device(collate([loader.dataset[index] for index in largest]))

    def _tick(self) -> None:
        self._session.heartbeat.progress += 1
