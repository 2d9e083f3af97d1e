"""Makes the worst and the typical batches, of any size, from the job's own data set, collator and loader settings."""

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
from dataclasses import replace

import torch

from .. import events, ranks
from ..loops.base import Batch, Loader, TrainingLoop
from ..patching import unhooked
from . import sample_sizes, typical_updates
from .sample_sizes import SCAN_SECONDS, UNSCANNED, elements
from .typical_updates import Loads, Update

STREAM_ROWS = 2048
ORDER_ROWS = 100_000
STEPS_DRAWN = 200
SHORTLIST = 64
PADDING_SAMPLES = 8  # of different lengths, which show how the collator pads
_LOADER_SETTINGS = ("num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


class Feed:
    """One loader's data, with the size of each row. `cache` is the file that keeps the sizes between trials."""

    def __init__(self, loop: TrainingLoop, loader: Loader, cache: str) -> None:
        self.loader = loader
        self._session = loop.session
        self._rank = ranks.rank()
        self._world = ranks.world_size()
        self._packs = loop.packs(loader)
        self.collate: sample_sizes.Collate = loader.base.collate_fn
        self.micro_batch = loader.micro_batch(self._world)
        self.streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.rows = self._packs or loader.dataset
        has_all_rows = True
        if self.streams:
            self.rows, has_all_rows = self._read_stream()
        if len(self.rows) == 0:
            raise ValueError("the data set is empty")
        if self._packs:
            self.collate = self._packs.collate
            self.micro_batch = self._packs.micro_batch
            self._sizes = self._packs.sizes
        else:
            self._sizes = self._scan(cache)
        self._scanned = array.array("q", (index for index, size in enumerate(self._sizes) if size != UNSCANNED))
        self.is_whole = has_all_rows and len(self._scanned) == len(self.rows)
        self._ranked = heapq.nlargest(4096, self._scanned, key=self._sizes.__getitem__)
        # The shortlist is ranked again through the collator, which may add images or cut text.
        self._ranked[:SHORTLIST] = sorted(self._ranked[:SHORTLIST], key=lambda index: -elements(self._batch([index])))
        (own_targets,) = ranks.largest(self._session, sample_sizes.has_own_targets(self._batch(self._ranked[:1])))
        self._target_sizes = self._scan(f"{cache}.targets", targets=True) if own_targets else None

    @property
    def starts_slowly(self) -> bool:
        return bool(self.streams or self.loader.base.num_workers)

    def begin(self) -> None:
        self.loader.begin()

    def to_device(self, batch: Batch) -> Batch:
        return self.loader.to_device(batch)

    def _tick(self) -> None:
        self._session.heartbeat.progress += 1

    def _read_stream(self) -> tuple[list[object], bool]:
        """Its first rows, and whether they are all."""
        rows = []
        deadline = time.monotonic() + SCAN_SECONDS
        for row in self.loader.dataset:
            rows.append(row)
            self._tick()
            if len(rows) == STREAM_ROWS or time.monotonic() > deadline:
                return rows, False
        return rows, True

    def _scan(self, cache: str, targets: bool = False) -> array.array[int]:
        if self.streams:
            return sample_sizes.scan(self.rows, self.collate, self._tick, targets)
        if self._rank == 0 and sample_sizes.load(cache, len(self.rows)) is None:
            sample_sizes.store(cache, sample_sizes.scan(self.rows, self.collate, self._tick, targets))
        ranks.barrier(self._session)
        sizes = sample_sizes.load(cache, len(self.rows))
        missing, most, fewest = ranks.largest(self._session, sizes is None, len(self.rows), -len(self.rows))
        assert most == -fewest, "the ranks' data sets differ in length"
        if missing or sizes is None:  # NFS shows another node's new file late
            return ranks.from_first(self._session, sizes or array.array("q"))
        return sizes

    def describe(self) -> events.Data:
        largest = self._batch(self._ranked[:1])
        width = sample_sizes.width(largest)
        # A collator may truncate, or pad every sample to one length.
        lengths = collections.Counter(min(self._sizes[index], width) for index in self._scanned) if width else {}
        rows = None
        with contextlib.suppress(TypeError):  # a stream without a length
            rows = len(self._packs or self.loader.base.dataset)
        return events.Data(
            rows=rows,
            scanned=len(self._scanned),
            whole=self.is_whole,
            longest=width,
            sequences=sum(tensor.shape[0] for tensor in sample_sizes.token_tensors(largest)),
            lengths=tuple(sorted(lengths.items())),
        )

    def sizes_of_first(self, count: int) -> dict[int, int]:
        return {index: self._sizes[index] for index in self._scanned[:count]}

    def epoch_batches(self) -> int | None:
        """On each rank. None for a stream without a length."""
        if self._packs:
            return math.ceil(len(self._packs) / self._packs.micro_batch / self._world)
        return self.loader.epoch_batches()

    def _batch(self, indices: list[int]) -> Batch:
        return self.collate([self.rows[index] for index in indices])

    def worst(self, micro_batch: int) -> Iterator[Batch]:
        """The batch that needs the most memory, again and again."""
        indices = list(itertools.islice(itertools.cycle(self._ranked), micro_batch))
        if micro_batch > 1 and len({self._sizes[index] for index in indices}) == 1:
            # Without padding, attention needs no mask and takes a leaner kernel.
            shorter = (index for index in self._scanned if self._sizes[index] < self._sizes[indices[0]])
            padded = [*indices[:-1], max(shorter, key=self._sizes.__getitem__, default=indices[-1])]
            if elements(self._batch(padded)) >= elements(self._batch(indices)):
                indices = padded
        if targets := self._target_sizes:
            # Inputs and targets are each padded to their longest. One sample alone is worst by both together.
            weight = int(micro_batch == 1)
            indices[-1] = max(self._scanned, key=lambda index: targets[index] + weight * self._sizes[index])
        while True:
            batch = self._batch(indices)
            cutoff = self._session.config.cutoff
            yield _stretched(batch, cutoff) if cutoff and not self.is_whole else batch

    def uniform(self, micro_batch: int) -> Iterator[Batch]:
        """One sample for each rank, repeated. The update is then the same for any split and any accumulation."""
        first = sorted(self._scanned[:64], key=self._sizes.__getitem__)
        index = first[(len(first) // 2 + self._rank) % len(first)]
        while True:
            yield self._batch([index] * micro_batch)

    def is_random(self) -> bool:
        """Whether loading or collating draws random numbers, as masking and augmentation do."""
        one, other = map(sample_sizes.tensors, itertools.islice(self.uniform(self.micro_batch or 1), 2))
        return not all(map(torch.equal, one, other))

    def typical(self, micro_batch: int, window: int, steps: int) -> tuple[Iterator[Batch], Loads | None]:
        """The updates whose padded size is nearest to the mean, so that a few stand for all."""
        # A sweep extrapolates from one batch of a step, so each batch must be typical, and not only their sum.
        repeats = window if len(self._session.config.settings) > 1 else 1
        updates = self._draw_updates(micro_batch, window // repeats)
        if pair := typical_updates.either_side(updates):
            lighter, heavier = pair
            chosen = [lighter] * repeats + [heavier] * repeats
            loads = (lighter.load, heavier.load)
        else:
            chosen = typical_updates.nearest(updates, steps * repeats, self._world)
            loads = None
        batches = [batch for update in chosen for batch in update.batches[self._rank :: self._world]]
        return self._load(batches, micro_batch), loads

    def _load(self, batches: list[list[int]], micro_batch: int) -> Iterator[Batch]:
        """Through a loader like the job's own, so that loading takes the time that it does in training."""
        if self.streams and len(set(self._sizes)) == 1:
            yield from self._from_stream(micro_batch)
        elif self.streams:  # its own batches would keep bringing new shapes, so they are read and not used
            stand_ins = itertools.cycle(map(self._batch, batches))
            yield from (copy.copy(next(stand_ins)) for _ in self._from_stream(micro_batch))
        # Endless, so that workers are still busy with prefetching during the last timed step.
        yield from self._iterate(self.rows, batch_sampler=itertools.cycle(batches))

    def _iterate(self, dataset: object, **options: object) -> Iterator[Batch]:
        options.update({name: getattr(self.loader.base, name) for name in _LOADER_SETTINGS})
        loader = torch.utils.data.DataLoader(dataset, collate_fn=self.collate, **options)
        batches: Iterator[Batch] = unhooked(type(loader).__iter__)(loader)  # a loop may have hooked torch's loader
        return batches

    def _from_stream(self, micro_batch: int) -> Iterator[Batch]:
        batches = self._iterate(self.loader.base.dataset, batch_size=micro_batch, drop_last=True)
        # Where rank 0 reads every rank's batches in training, each rank here reads them all and keeps its own.
        shares = self._world if self.loader.is_dealt_by_first_rank else 1
        return itertools.islice(batches, self._rank % shares, None, shares)

    @functools.cached_property
    def _order(self) -> list[int]:
        """The beginning of an epoch as the job's sampler orders it, which may group samples by length."""
        if self.streams or self._packs:
            return list(self._scanned)
        order: list[int] = []
        if self._rank == 0:
            indices = itertools.islice(itertools.chain.from_iterable(self.loader.sampler), ORDER_ROWS)
            order = [index for index in indices if isinstance(index, int) and self._sizes[index] != UNSCANNED]
        return list(ranks.from_first(self._session, array.array("q", order))) or list(self._scanned[:ORDER_ROWS])

    def _draw_updates(self, micro_batch: int, window: int) -> list[Update]:
        order = self._order
        span = micro_batch * window * self._world
        starts = list(range(0, max(len(order) - span, 0) + 1, span))
        drawn = []
        for start in random.Random(0).sample(starts, min(len(starts), STEPS_DRAWN)):
            rows = [order[(start + offset) % len(order)] for offset in range(span)]
            batches = [rows[first : first + micro_batch] for first in range(0, span, micro_batch)]
            padded = [self._padded(batch) for batch in batches]
            slowest = max(sum(size[0] for size in padded[rank :: self._world]) for rank in range(self._world))
            shapes = frozenset((at % self._world, size) for at, size in enumerate(padded))
            tokens = sum(self._sizes[index] for index in rows)
            drawn.append(Update(batches=batches, shapes=shapes, load=slowest, tokens=tokens))
        mean_load = max(sum(update.load for update in drawn) / len(drawn), 1)
        mean_tokens = max(sum(update.tokens for update in drawn) / len(drawn), 1)
        return [replace(update, load=update.load / mean_load, tokens=update.tokens / mean_tokens) for update in drawn]

    @functools.cached_property
    def _width(self) -> Callable[[int], int]:
        """What the collator makes of a length, where it only cuts it and pads it to a multiple."""
        by_size = {self._sizes[index]: index for index in self._scanned[:ORDER_ROWS]}
        sizes = sorted(by_size, reverse=True)[:: math.ceil(len(by_size) / PADDING_SAMPLES)]
        widths = [sample_sizes.width(self._batch([by_size[size]])) for size in sizes]
        is_padded = any(width > size for width, size in zip(widths, sizes, strict=True))
        multiple = math.gcd(*widths) if is_padded else 1
        widest = max(widths)

        def width(size: int) -> int:
            return min(math.ceil(size / multiple) * multiple, widest)

        return width if list(map(width, sizes)) == widths else int

    def _padded(self, batch: list[int]) -> tuple[int, int]:
        """The width of its inputs, and of its targets if they have their own."""
        targets = max(self._target_sizes[index] for index in batch) if self._target_sizes else 0
        return self._width(max(self._sizes[index] for index in batch)), targets

    def shapes_in_epoch(self, micro_batch: int) -> int:
        """About how many a rank meets."""
        starts = range(0, len(self._order), micro_batch * self._world)
        return len({self._padded(self._order[start : start + micro_batch]) for start in starts})


def _stretched(batch: Batch, length: int) -> Batch:
    """The batch with its sequences repeated up to the cutoff, standing in for samples that were not scanned."""
    width = sample_sizes.width(batch) or length
    if width >= length or not isinstance(batch, MutableMapping) or any("pixel" in str(key) for key in batch):
        return batch
    for key, value in list(batch.items()):
        if isinstance(value, torch.Tensor) and value.dim() == 2 and value.shape[1] == width:
            repeated = value.repeat(1, math.ceil(length / width))[:, :length]
            batch[key] = torch.arange(length).expand_as(repeated) if key == "position_ids" else repeated.contiguous()
    return batch
