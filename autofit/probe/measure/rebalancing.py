"""transformers' BatchRebalanceSampler, which sorts an update's samples into micro-batches of unequal size."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

SCAN_SECONDS = 10.0


def rebalances(sampler: object) -> bool:
    return type(sampler).__name__ == "BatchRebalanceSampler"


class Rebalancer:
    """The job's sampler, as it would be under any split."""

    def __init__(self, sampler: Any) -> None:
        self._own = sampler
        self.micro_batch: int = sampler.effective_batch_size // (sampler.dp_size * sampler.grad_accum)  # on average
        self.accumulation: int = sampler.grad_accum

    def _under(self, micro_batch: int, accumulation: int) -> Any:
        own = self._own
        size = micro_batch * accumulation * own.dp_size
        twin = type(own)(own.lengths, size, own.dp_size, accumulation, own.shuffle, own.seed, own.rank, own.drop_last)
        twin.set_epoch(own.epoch)
        return twin

    def order(self) -> Iterator[int]:
        """The samples of the epoch as they are drawn, before they are sorted."""
        twin = self._under(self.micro_batch, self.accumulation)
        twin._yield_global_batch = iter
        yield from twin

    def deal(self, rows: list[int], accumulation: int) -> list[list[int]]:
        """One update's batches, of all ranks in turn."""
        twin = type(self._own)([], len(rows), self._own.dp_size, accumulation)
        by_rank = twin._assign(rows, [self._own.lengths[row] for row in rows])
        return list(itertools.chain.from_iterable(zip(*by_rank, strict=True)))

    def worst(self, micro_batch: int, accumulation: int) -> list[int]:
        """The largest batch of this epoch, or of an update of the longest samples, which another epoch may bring."""
        twin = self._under(micro_batch, accumulation)
        lengths = twin.lengths
        longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        deadline = time.monotonic() + SCAN_SECONDS

        def tokens(batch: list[int]) -> int:
            return len(batch) * int(max(lengths[row] for row in batch))

        worst = max(self.deal(_filled(longest_first, twin.effective_batch_size), accumulation), key=tokens)
        for batch in twin:
            worst = max(worst, batch, key=tokens)
            if time.monotonic() > deadline:
                break
        return worst


def _filled(rows: list[int], count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(rows), count))
