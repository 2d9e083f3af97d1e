"""Makes the worst and the typical batches, of any size, from the job's own data set, collator and loader settings."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import heapq
import itertools
import math
import time
from collections.abc import Iterator, MutableMapping

import torch

from .. import events, ranks
from ..loops.base import Batch, Loader, TrainingLoop
from ..patching import unhooked
from . import batch_form, rebalancing, sample_sizes, typical_updates
from .epoch import Epoch
from .sample_sizes import SCAN_SECONDS, UNSCANNED, elements
from .typical_updates import Loads

STREAM_ROWS = 2048
SHORTLIST = 64
_LOADER_SETTINGS = ("num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


class Feed:
    """One loader's data, with the size of each row. `cache` is the file that keeps the sizes between trials."""

    def __init__(self, loop: TrainingLoop, loader: Loader, cache: str) -> None:
        self.loader = loader
        self.session = loop.session
        self._rank = ranks.data_rank(self.session)
        self._world = ranks.data_ranks(self.session)
        self.packs = loop.packs(loader)
        self.collate: sample_sizes.Collate = loader.base.collate_fn
        self.rebalancer = rebalancing.Rebalancer(loader.sampler) if rebalancing.rebalances(loader.sampler) else None
        self.micro_batch = self.rebalancer.micro_batch if self.rebalancer else loader.micro_batch(self._world)
        self.streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.rows = self.packs or loader.dataset
        has_all_rows = True
        if self.streams:
            self.rows, has_all_rows = self._read_stream()
        if len(self.rows) == 0:
            raise ValueError("the data set is empty")
        if self.packs:
            self.collate = self.packs.collate
            self.micro_batch = self.packs.micro_batch
            self.sizes = self.packs.sizes
        else:
            self.sizes = self._scan(cache)
        self.scanned = array.array("q", (index for index, size in enumerate(self.sizes) if size != UNSCANNED))
        self.is_whole = has_all_rows and len(self.scanned) == len(self.rows)
        self._ranked = heapq.nlargest(4096, self.scanned, key=self.sizes.__getitem__)
        # The shortlist is ranked again through the collator, which may add images or cut text.
        self._ranked[:SHORTLIST] = sorted(self._ranked[:SHORTLIST], key=lambda index: -elements(self.batch([index])))
        (own_targets,) = ranks.largest(self.session, sample_sizes.has_own_targets(self.batch(self._ranked[:1])))
        self.target_sizes = self._scan(f"{cache}.targets", targets=True) if own_targets else None
        self.shortest = min(self.scanned, key=self.sizes.__getitem__)
        self._mixed = self._mix()
        self.is_text = batch_form.is_text(self._mixed)
        self.flattens = not self.packs and batch_form.is_flattened(self._mixed)
        self.epoch = Epoch(self)

    def _mix(self) -> Batch:
        """The longest sample with the shortest. None for what is not text, and if the collator refuses them."""
        if batch_form.is_text(self.batch(self._ranked[:1])):
            with contextlib.suppress(Exception):  # it may insist on the job's own batch size
                return self.batch([self.shortest, self._ranked[0]])
        return None

    @property
    def padding(self) -> str:
        """The knob."""
        if self.flattens:
            return "none"
        return "rebalanced" if self.rebalancer else "usual"

    @property
    def starts_slowly(self) -> bool:
        return bool(self.streams or self.loader.base.num_workers)

    def begin(self) -> None:
        self.loader.begin()

    def to_device(self, batch: Batch) -> Batch:
        return self.loader.to_device(batch)

    def _tick(self) -> None:
        self.session.heartbeat.progress += 1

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
        if ranks.rank() == 0 and sample_sizes.load(cache, len(self.rows)) is None:
            sample_sizes.store(cache, sample_sizes.scan(self.rows, self.collate, self._tick, targets))
        ranks.barrier(self.session)
        sizes = sample_sizes.load(cache, len(self.rows))
        missing, most, fewest = ranks.largest(self.session, sizes is None, len(self.rows), -len(self.rows))
        assert most == -fewest, "the ranks' data sets differ in length"
        if missing or sizes is None:  # NFS shows another node's new file late
            return ranks.from_first(self.session, sizes or array.array("q"))
        return sizes

    def describe(self) -> events.Data:
        largest = self.batch(self._ranked[:1])
        width = sample_sizes.width(largest)
        # A collator may truncate, or pad every sample to one length.
        lengths = collections.Counter(min(self.sizes[index], width) for index in self.scanned) if width else {}
        rows = None
        with contextlib.suppress(TypeError):  # a stream without a length
            rows = len(self.packs or self.loader.base.dataset)
        is_text = self.is_text
        return events.Data(
            rows=rows,
            scanned=len(self.scanned),
            whole=self.is_whole,
            longest=width,
            sequences=sum(tensor.shape[0] for tensor in sample_sizes.token_tensors(largest)),
            lengths=tuple(sorted(lengths.items())),
            is_text=is_text,
            width_multiple=self.epoch.width_multiple() if is_text else 1,
            needs_mask=is_text and (self.packs is not None or batch_form.needs_mask(self._mixed)),
            has_positions=batch_form.has_positions(largest),
            orders=self.epoch.digests() if is_text and not self.streams else (),
        )

    def sizes_of_first(self, count: int) -> dict[int, int]:
        return {index: self.sizes[index] for index in self.scanned[:count]}

    def epoch_batches(self) -> int | None:
        """On each rank. None for a stream without a length."""
        if self.packs:
            return math.ceil(len(self.packs) / self.packs.micro_batch / self._world)
        return self.loader.epoch_batches()

    def batch(self, indices: list[int]) -> Batch:
        return self.collate([self.rows[index] for index in indices])

    def worst(self, micro_batch: int, accumulation: int | None = None) -> Iterator[Batch]:
        """The batch that needs the most memory, again and again."""
        indices = list(itertools.islice(itertools.cycle(self._ranked), micro_batch))
        if self.rebalancer:
            fullest = self.rebalancer.worst(micro_batch, accumulation or self.rebalancer.accumulation)
            indices = max(indices, fullest, key=lambda rows: elements(self.batch(rows)))
        if len(indices) > 1 and len({self.sizes[index] for index in indices}) == 1:
            # Without padding, attention needs no mask and takes a leaner kernel.
            shorter = (index for index in self.scanned if self.sizes[index] < self.sizes[indices[0]])
            padded = [*indices[:-1], max(shorter, key=self.sizes.__getitem__, default=indices[-1])]
            if elements(self.batch(padded)) >= elements(self.batch(indices)):
                indices = padded
        if targets := self.target_sizes:
            # Inputs and targets are each padded to their longest. One sample alone is worst by both together.
            weight = int(micro_batch == 1)
            indices[-1] = max(self.scanned, key=lambda index: targets[index] + weight * self.sizes[index])
        # A collator that pads to a multiple gives attention a mask for one long sample, and none for the next.
        long_ones = (index for index in self._ranked[:SHORTLIST] if 2 * self.sizes[index] > self.sizes[indices[0]])
        pads_alone = len(indices) == 1 and self.is_text and any(self.epoch.is_padded(index) for index in long_ones)
        while True:
            batch = self.batch(indices)
            cutoff = self.session.config.cutoff
            if pads_alone:
                batch_form.pad_last_token(batch)
            joined = len(indices) if self.flattens else 1
            yield _stretched(batch, cutoff, joined) if cutoff and not self.is_whole else batch

    def uniform(self, micro_batch: int) -> Iterator[Batch]:
        """One sample for each rank, repeated. The update is then the same for any split and any accumulation."""
        first = sorted(self.scanned[:64], key=self.sizes.__getitem__)
        index = first[(len(first) // 2 + self._rank) % len(first)]
        while True:
            yield self.batch([index] * micro_batch)

    def is_random(self) -> bool:
        """Whether loading or collating draws random numbers, as masking and augmentation do."""
        one, other = map(sample_sizes.tensors, itertools.islice(self.uniform(self.micro_batch or 1), 2))
        return not all(map(torch.equal, one, other))

    def typical(
        self, micro_batch: int, window: int, steps: int, accumulation: int | None = None
    ) -> tuple[Iterator[Batch], Loads | None]:
        """The updates whose work is nearest to the mean, so that a few stand for all. Each has `window` batches."""
        # A sweep extrapolates from one batch of a step, so each batch must be typical, and not only their sum.
        is_sweep = len(self.session.config.settings) > 1
        repeats = window if is_sweep else 1
        updates = self.epoch.updates(micro_batch, accumulation or window if is_sweep else window, by_batch=is_sweep)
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
        if self.streams and len(set(self.sizes)) == 1:
            yield from self._from_stream(micro_batch)
        elif self.streams:  # its own batches would keep bringing new shapes, so they are read and not used
            stand_ins = itertools.cycle(map(self.batch, batches))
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

    def shapes_in_epoch(self, micro_batch: int) -> int:
        return self.epoch.count_shapes(micro_batch)


def _stretched(batch: Batch, cutoff: int, joined: int) -> Batch:
    """Stands in for samples that were not scanned: each row is repeated up to the cutoff of its `joined` samples."""
    length = cutoff * joined
    width = sample_sizes.width(batch) or length
    if width >= length or not isinstance(batch, MutableMapping) or any("pixel" in str(key) for key in batch):
        return batch
    for key, value in list(batch.items()):
        if isinstance(value, torch.Tensor) and value.dim() == 2 and value.shape[1] == width:
            repeated = value.repeat(1, math.ceil(length / width))[:, :length]
            if key == "position_ids":
                repeated = (torch.arange(length) % cutoff).expand_as(repeated)
            batch[key] = repeated.contiguous()
    return batch
