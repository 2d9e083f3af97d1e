"""Live tensor bytes, as a function of the batch and the length."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .messages import NOTHING, Terms

_BATCHES = (101, 103, 107, 109)
_LENGTHS = (317, 283, 173, 277)  # their neighbours have a large prime factor too: labels are shifted or padded by one


def plus(a: Terms, b: Terms, times: float = 1.0) -> Terms:
    return tuple(x + times * y for x, y in zip(a, b, strict=True))


class Ledger(TorchDispatchMode):  # type: ignore[misc]
    """Counts each tensor that is made, at a batch and a length that are no factor of the model's own dimensions."""

    def __init__(self, dimensions: set[int], uncounted: Iterable[torch.Tensor]) -> None:
        super().__init__()
        batches = (batch for batch in _BATCHES if all(size % batch for size in dimensions))
        lengths = (n for n in _LENGTHS if all(size % near for size in dimensions for near in (n - 1, n, n + 1)))
        self.batch = next(batches, _BATCHES[0])
        self.length = next(lengths, _LENGTHS[0])
        self._seen = {tensor.untyped_storage()._cdata for tensor in uncounted}
        self.live = NOTHING
        self.written = NOTHING  # all that was ever allocated, which stands for the traffic to memory
        self.phase: str | None = None
        self.skips_squares = False
        self.peaks: dict[str, list[Terms]] = {}  # by phase: each is the highest at some batch and length

    def terms(self, size: int) -> Terms:
        index = 0
        if size % self.batch == 0:
            size //= self.batch
            index = 3
        for _ in range(2):
            if factors := [near for near in (self.length, self.length - 1, self.length + 1) if size % near == 0]:
                size //= factors[0]
                index += 1
        return (*NOTHING[:index], float(size), *NOTHING[index + 1 :])

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: Iterable[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage())._cdata not in self._seen:
                self._count(storage)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        terms = self.terms(storage.nbytes())
        if self.skips_squares and (terms[2] or terms[5]):
            terms = NOTHING
        self._seen.add(storage._cdata)
        weakref.finalize(storage, self._free, storage._cdata, terms)
        self.live = plus(self.live, terms)
        self.written = plus(self.written, terms)
        if self.phase:
            peaks = self.peaks.setdefault(self.phase, [])
            if not any(_covers(peak, self.live) for peak in peaks):
                peaks[:] = [*(peak for peak in peaks if not _covers(self.live, peak)), self.live]

    def _free(self, key: int, terms: Terms) -> None:
        self._seen.discard(key)
        self.live = plus(self.live, terms, -1)


def _covers(a: Terms, b: Terms) -> bool:
    return all(x >= y for x, y in zip(a, b, strict=True))
