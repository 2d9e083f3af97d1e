"""Data that a sampler packs as it goes, as Axolotl's does: its batches are lists of packs, and not of samples."""

from __future__ import annotations

import array
import copy
import random
from collections.abc import Callable
from typing import Any


class Packs:
    """A data set whose rows are packs of one cutoff's worth, so that a micro-batch is a number of rows as elsewhere."""

    def __init__(self, dataset: Any, sampler: Any, collate: Callable[[Any], Any], cutoff: int) -> None:
        self._dataset, self._collate = dataset, collate
        self.micro_batch = max(sampler.batch_size * sampler.batch_max_len // cutoff, 1)
        single = copy.copy(sampler)
        # The same on every rank and in every trial.
        single.sampler = random.Random(0).sample(range(len(sampler.lengths)), len(sampler.lengths))
        single.batch_size, single.batch_max_len, single._batches = 1, cutoff, None
        self._packs = [[int(index) for index in batch[0]] for batch in single.generate_batches()]
        self.sizes = array.array("q", (int(sampler.lengths[pack].sum()) for pack in self._packs))
        self.joined = False  # a micro-batch is one long sequence

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> list[Any]:
        return [self._dataset[sample] for sample in self._packs[index]]

    def collate(self, packs: list[list[Any]]) -> Any:
        return self._collate([[sample for pack in packs for sample in pack]] if self.joined else packs)


def packs_of(loader: Any, arguments: Any) -> Packs | None:
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # without accelerate's sharding
    cutoff = getattr(arguments, "max_seq_length", None)
    if not (cutoff and hasattr(sampler, "batch_max_len") and hasattr(sampler, "generate_batches")):
        return None
    packs = Packs(loader.dataset, sampler, loader.collate_fn, cutoff)
    packs.joined = not getattr(arguments, "multipack_real_batches", True)
    return packs
