"""Data that a sampler packs as it goes, as Axolotl's does: its batches are lists of packs, and not of samples."""

from __future__ import annotations

import array
import copy
import random

from .base import Batch, Loader


class Packs:
    """A data set whose rows are packs of one cutoff's worth, so that a micro-batch is a number of rows as elsewhere."""

    def __init__(self, loader: Loader, cutoff: int, is_joined: bool) -> None:
        self._loader = loader
        self._is_joined = is_joined  # a micro-batch is one long sequence
        sampler = loader.sampler
        self.micro_batch = max(sampler.batch_size * sampler.batch_max_len // cutoff, 1)
        single = copy.copy(sampler)
        # The same on every rank and in every trial.
        single.sampler = random.Random(0).sample(range(len(sampler.lengths)), len(sampler.lengths))
        single.batch_size = 1
        single.batch_max_len = cutoff
        single._batches = None
        self._packs = [[int(index) for index in batch[0]] for batch in single.generate_batches()]
        self.sizes = array.array("q", (int(sampler.lengths[pack].sum()) for pack in self._packs))

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> list[object]:
        return [self._loader.dataset[sample] for sample in self._packs[index]]

    def collate(self, packs: list[list[object]]) -> Batch:
        if self._is_joined:
            packs = [[sample for pack in packs for sample in pack]]
        return self._loader.base.collate_fn(packs)
