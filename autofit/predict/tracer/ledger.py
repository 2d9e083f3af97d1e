"""Live tensor bytes, as a function of the batch and the length."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Bytes for each 1, S, S², B, B·S and B·S².
Terms = tuple[float, ...]
NOTHING: Terms = (0.0,) * 6
# Each length's neighbours have a large prime factor too: labels are shifted or padded by one.
_BATCHES, _LENGTHS = (101, 103, 107, 109), (317, 283, 173, 277)


def plus(a: Terms, b: Terms, times: float = 1.0) -> Terms:
    return tuple(x + times * y for x, y in zip(a, b, strict=True))


def pick_sizes(dimensions: Iterable[int]) -> tuple[int, int]:
    """A batch and a length that are no factor of any of the model's own dimensions."""
    known = {size for size in dimensions if size}
    batch = next((b for b in _BATCHES if all(size % b for size in known)), _BATCHES[0])
    length = next((s for s in _LENGTHS if all(size % (s + d) for size in known for d in (-1, 0, 1))), _LENGTHS[0])
    return batch, length


class Ledger(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, batch: int, length: int, uncounted: Iterable[Any]) -> None:
        super().__init__()
        self._batch, self._length = batch, length
        self._seen = {tensor.untyped_storage()._cdata for tensor in uncounted}
        self.live = NOTHING
        self.written = NOTHING  # all that was ever allocated, which stands for the traffic to memory
        self.phase: str | None = None
        self.skips_squares = False
        self.peaks: dict[str, list[Terms]] = {}  # by phase: each is the highest at some batch and length

    def terms(self, size: int) -> Terms:
        rest, place = (size // self._batch, 3) if size and size % self._batch == 0 else (size, 0)
        for _ in range(2):
            if factor := next((s for s in (self._length + d for d in (0, -1, 1)) if rest and rest % s == 0), None):
                rest, place = rest // factor, place + 1
        return tuple(float(rest) if at == place else 0.0 for at in range(6))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage())._cdata not in self._seen:
                self._count(storage)
        return result

    def _count(self, storage: Any) -> None:
        terms = self.terms(storage.nbytes())
        if self.skips_squares and (terms[2] or terms[5]):
            terms = NOTHING
        self._seen.add(storage._cdata)
        weakref.finalize(storage, self._free, storage._cdata, terms)
        self.live, self.written = plus(self.live, terms), plus(self.written, terms)
        if self.phase:
            peaks = self.peaks.setdefault(self.phase, [])
            if not any(_covers(peak, self.live) for peak in peaks):
                peaks[:] = [*(peak for peak in peaks if not _covers(self.live, peak)), self.live]

    def _free(self, key: int, terms: Terms) -> None:
        self._seen.discard(key)
        self.live = plus(self.live, terms, -1)


def _covers(a: Terms, b: Terms) -> bool:
    return all(x >= y for x, y in zip(a, b, strict=True))
