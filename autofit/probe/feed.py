"""Makes batches of any size from the job's own data set, collator and loader settings."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import functools
import heapq
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from accelerate.utils import send_to_device

from . import ranks, scan, typical
from .packing import packs_of
from .session import Session

STREAM_ROWS = 2048
ORDER_ROWS = 100_000
STEPS_DRAWN = 200
SHORTLIST = 64
PADDING_SAMPLES = 8  # of different lengths, which show how the collator pads
_LOADER_SETTINGS = ("num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


class Feed:
    def __init__(self, session: Session, loader: Any, cache: str) -> None:
        self._session, self._loader = session, loader
        self._base = loader.base_dataloader
        self._packs = packs_of(self._base, getattr(session.trainer, "args", None))
        self.collate = self._packs.collate if self._packs else self._base.collate_fn
        self._rank, self._world = ranks.rank(), ranks.world_size()
        self.streams = isinstance(self._base.dataset, torch.utils.data.IterableDataset)
        self.micro_batch = self._packs.micro_batch if self._packs else self._own_micro_batch()
        self.rows = self._read_stream() if self.streams else self._packs or self._base.dataset
        if len(self.rows) == 0:
            raise ValueError("the data set is empty")
        self._sizes = self._packs.sizes if self._packs else self._scan(cache)
        self._scanned = array.array("q", (index for index, size in enumerate(self._sizes) if size != scan.UNSCANNED))
        self.whole = len(self._scanned) == len(self.rows) and not (self.streams and not self._stream_ended)
        self._order: list[int] = []
        self._ranked: list[int] = []
        (own_targets,) = ranks.largest(session, scan.has_own_targets(self._batch(self._largest(1))))
        self._target_sizes = self._scan(f"{cache}.targets", targets=True) if own_targets else None

    def _own_micro_batch(self) -> int | None:
        sampler = self._base.batch_sampler
        splits = getattr(sampler, "split_batches", False) or getattr(self._loader, "split_batches", False)
        size = getattr(sampler, "batch_size", None)
        return size // self._world if size and splits else size

    def _tick(self) -> None:
        self._session.heartbeat.progress += 1

    def _read_stream(self) -> list[Any]:
        rows, deadline, self._stream_ended = [], time.monotonic() + scan.SCAN_SECONDS, False
        stream = self._base.dataset
        if type(stream).__name__ == "IterableDatasetShard":  # it deals out the rows by the batch size
            stream = stream.dataset
        for row in stream:
            rows.append(row)
            self._tick()
            if len(rows) == STREAM_ROWS or time.monotonic() > deadline:
                return rows
        self._stream_ended = True
        return rows

    def _scan(self, cache: str, targets: bool = False) -> array.array[int]:
        if self.streams:
            return scan.scan(self.rows, self.collate, self._tick, targets)
        if self._rank == 0 and scan.load(cache, len(self.rows)) is None:
            scan.store(cache, scan.scan(self.rows, self.collate, self._tick, targets))
        ranks.barrier(self._session)
        sizes = scan.load(cache, len(self.rows))
        missing, most, fewest = ranks.largest(self._session, sizes is None, len(self.rows), -len(self.rows))
        assert most == -fewest, "the ranks' data sets differ in length"
        # NFS shows another node's new file late.
        return ranks.from_first(self._session, sizes or array.array("q")) if missing or sizes is None else sizes

    def describe(self) -> dict[str, Any]:
        width = max((tensor.shape[-1] for tensor in scan.token_tensors(self._batch(self._largest(1)))), default=0)
        # A collator may truncate, or pad every sample to one length.
        lengths = collections.Counter(min(self._sizes[index], width) for index in self._scanned) if width else {}
        rows = None
        with contextlib.suppress(TypeError):  # a stream without a length
            rows = len(self._packs or self._base.dataset)
        return {
            "rows": rows,
            "scanned": len(self._scanned),
            "whole": self.whole,
            "longest": int(width),
            "sequences": sum(tensor.shape[0] for tensor in scan.token_tensors(self._batch(self._largest(1)))),
            "lengths": sorted(lengths.items()),
        }

    def sizes_of_first(self, count: int) -> dict[int, int]:
        return {index: self._sizes[index] for index in self._scanned[:count]}

    def epoch_batches(self) -> int | None:
        """On each rank. None for a stream without a length."""
        if self._packs:
            return math.ceil(len(self._packs) / self._packs.micro_batch / self._world)
        with contextlib.suppress(TypeError):
            return int(type(self._loader).__len__.__wrapped__(self._loader))  # without the probe's endless epoch
        return None

    def _batch(self, indices: list[int]) -> Any:
        return self.collate([self.rows[index] for index in indices])

    def to_device(self, batch: Any) -> Any:
        device = getattr(self._loader, "device", None)
        if type(self._loader).__name__ == "DataLoaderDispatcher":
            device = self._loader.state.device
        return batch if device is None else send_to_device(batch, device, non_blocking=self._loader._non_blocking)

    def _largest(self, count: int) -> list[int]:
        """The shortlist is ranked again through the collator, which may add images or cut text."""
        if not self._ranked:
            self._ranked = heapq.nlargest(4096, self._scanned, key=self._sizes.__getitem__)
            head = sorted(self._ranked[:SHORTLIST], key=lambda index: -scan.elements(self._batch([index])))
            self._ranked[:SHORTLIST] = head
        return list(itertools.islice(itertools.cycle(self._ranked), count))

    def worst(self, micro_batch: int) -> Iterator[Any]:
        """The batch that needs the most memory, again and again."""
        indices = self._largest(micro_batch)
        if micro_batch > 1 and len({self._sizes[index] for index in indices}) == 1:
            # Without padding, attention needs no mask and takes a leaner kernel.
            shorter = (index for index in self._scanned if self._sizes[index] < self._sizes[indices[0]])
            padded = [*indices[:-1], max(shorter, key=self._sizes.__getitem__, default=indices[-1])]
            if scan.elements(self._batch(padded)) >= scan.elements(self._batch(indices)):
                indices = padded
        if targets := self._target_sizes:
            # Inputs and targets are each padded to their longest. One sample alone is worst by both together.
            weight = 1 if micro_batch == 1 else 0
            indices[-1] = max(self._scanned, key=lambda index: targets[index] + weight * self._sizes[index])
        while True:
            batch = self._batch(indices)
            cutoff = self._session.plan.cutoff
            yield _stretched(batch, cutoff) if cutoff and not self.whole else batch

    def uniform(self, micro_batch: int) -> Iterator[Any]:
        """One sample for each rank, repeated. The update is then the same for any split and any accumulation."""
        first = sorted(self._scanned[:64], key=self._sizes.__getitem__)
        index = first[(len(first) // 2 + self._rank) % len(first)]
        while True:
            yield self._batch([index] * micro_batch)

    def is_random(self) -> bool:
        """Whether loading or collating draws random numbers, as masking and augmentation do."""
        one, other = (list(scan.tensors(batch)) for batch in itertools.islice(self.uniform(self.micro_batch or 1), 2))
        return not all(a.shape == b.shape and torch.equal(a, b) for a, b in zip(one, other, strict=False))

    def select(self, micro_batch: int, window: int, steps: int) -> typical.Selection:
        """The updates whose padded size is nearest to the mean, so that a few stand for all."""
        # A sweep extrapolates from one batch of a step, so each batch must be typical, and not only their sum.
        repeats = window if len(self._session.plan.settings) > 1 else 1
        updates = self._draw_updates(micro_batch, window // repeats)
        if pair := typical.either_side(updates):
            chosen, loads = [pair[0]] * repeats + [pair[1]] * repeats, (pair[0].load, pair[1].load)
        else:
            chosen, loads = typical.nearest(updates, steps * repeats, self._world), None
        batches = [batch for update in chosen for batch in update.batches[self._rank :: self._world]]
        return typical.Selection(micro_batch=micro_batch, batches=batches, loads=loads)

    def load(self, selection: typical.Selection) -> Iterator[Any]:
        """Through a loader like the job's own, so that loading takes the time that it does in training."""
        settings = {name: getattr(self._base, name) for name in _LOADER_SETTINGS}
        micro_batch, batches = selection.micro_batch, selection.batches
        if self.streams and len(set(self._sizes)) == 1:
            yield from self._from_stream(micro_batch, settings)
        elif self.streams:  # its own batches would keep bringing new shapes, so they are read and not used
            stand_ins = itertools.cycle(map(self._batch, batches))
            yield from (copy.copy(next(stand_ins)) for _ in self._from_stream(micro_batch, settings))
        # Endless, so that workers are still busy with prefetching during the last timed step.
        yield from torch.utils.data.DataLoader(
            self.rows, batch_sampler=itertools.cycle(batches), collate_fn=self.collate, **settings
        )

    def _from_stream(self, micro_batch: int, settings: dict[str, Any]) -> Iterator[Any]:
        loader = torch.utils.data.DataLoader(
            self._base.dataset, micro_batch, collate_fn=self.collate, drop_last=True, **settings
        )
        # In training rank 0 reads every rank's batches, so each rank here reads them all and keeps its own.
        shares = self._world if type(self._loader).__name__ == "DataLoaderDispatcher" else 1
        return itertools.islice(loader, self._rank % shares, None, shares)

    def _sampler_order(self) -> list[int]:
        """The beginning of an epoch as the job's sampler orders it, which may group samples by length."""
        if self.streams or self._packs:
            return list(self._scanned)
        order: list[int] = []
        if self._rank == 0:
            sampler = self._base.batch_sampler
            sampler = getattr(sampler, "batch_sampler", sampler)  # without accelerate's sharding
            indices = itertools.islice(itertools.chain.from_iterable(sampler), ORDER_ROWS)
            order = [index for index in indices if isinstance(index, int) and self._sizes[index] != scan.UNSCANNED]
        return list(ranks.from_first(self._session, array.array("q", order))) or list(self._scanned[:ORDER_ROWS])

    def _draw_updates(self, micro_batch: int, window: int) -> list[typical.Update]:
        order = self._order = self._order or self._sampler_order()
        span = micro_batch * window * self._world
        starts = list(range(0, max(len(order) - span, 0) + 1, span))
        drawn = []
        for start in random.Random(0).sample(starts, min(len(starts), STEPS_DRAWN)):
            rows = [order[(start + offset) % len(order)] for offset in range(span)]
            batches = [rows[first : first + micro_batch] for first in range(0, span, micro_batch)]
            padded = [self._padded(batch) for batch in batches]
            slowest = max(sum(size[0] for size in padded[rank :: self._world]) for rank in range(self._world))
            shapes = frozenset((at % self._world, size) for at, size in enumerate(padded))
            drawn.append((batches, shapes, slowest, sum(self._sizes[index] for index in rows)))
        mean_load = max(sum(update[2] for update in drawn) / len(drawn), 1)
        mean_tokens = max(sum(update[3] for update in drawn) / len(drawn), 1)
        return [
            typical.Update(batches=batches, shapes=shapes, load=load / mean_load, tokens=tokens / mean_tokens)
            for batches, shapes, load, tokens in drawn
        ]

    @functools.cached_property
    def _width(self) -> Callable[[int], int]:
        """What the collator makes of a length, where it only cuts it and pads it to a multiple."""
        by_size = {self._sizes[index]: index for index in self._scanned[:ORDER_ROWS]}
        sizes = sorted(by_size, reverse=True)[:: math.ceil(len(by_size) / PADDING_SAMPLES)]
        batches = (scan.token_tensors(self._batch([by_size[size]])) for size in sizes)
        widths = [max((int(tensor.shape[-1]) for tensor in batch), default=0) for batch in batches]
        is_padded = any(width > size for width, size in zip(widths, sizes, strict=True))
        multiple, widest = math.gcd(*widths) if is_padded else 1, max(widths)

        def width(size: int) -> int:
            return min(math.ceil(size / multiple) * multiple, widest)

        return width if list(map(width, sizes)) == widths else int

    def _padded(self, batch: list[int]) -> tuple[int, int]:
        """The width of its inputs, and of its targets if they have their own."""
        targets = max(self._target_sizes[index] for index in batch) if self._target_sizes else 0
        return self._width(max(self._sizes[index] for index in batch)), targets

    def shapes_in_epoch(self, micro_batch: int) -> int:
        """About how many a rank meets. Call it after `select`."""
        starts = range(0, len(self._order), micro_batch * self._world)
        return len({self._padded(self._order[start : start + micro_batch]) for start in starts})


def _stretched(batch: Any, length: int) -> Any:
    """The batch with its sequences repeated up to the cutoff, standing in for samples that were not scanned."""
    width = max((tensor.shape[-1] for tensor in scan.token_tensors(batch)), default=length)
    if width >= length or not isinstance(batch, MutableMapping) or any("pixel" in str(key) for key in batch):
        return batch
    for key, value in list(batch.items()):
        if isinstance(value, torch.Tensor) and value.dim() == 2 and value.shape[1] == width:
            repeated = value.repeat(1, -(-length // width))[:, :length]
            batch[key] = torch.arange(length).expand_as(repeated) if key == "position_ids" else repeated.contiguous()
    return batch
