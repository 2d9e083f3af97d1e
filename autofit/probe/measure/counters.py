"""The counters of torch's CUDA allocator, kept through the job's resets.

Many jobs reset them for their own logs: Axolotl in every step, and DeepSpeed in see_memory_usage.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass

from ..patching import Original, around

# Only builds for CUDA have the first of each pair, and old versions lack torch.accelerator's.
_PEAK_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
_TOTAL_RESETS = ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")


@dataclass(kw_only=True)
class Counters:
    """Of one GPU."""

    allocated_bytes: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    retries: int = 0  # the allocator had to empty its cache first
    refusals: int = 0  # even that left too little


_erased: defaultdict[int, Counters] = defaultdict(Counters)  # by the job's resets, on each device


def watch() -> None:
    def reset_peaks(original: Original, device: int) -> None:
        counters = read(device)
        _erased[device].peak_allocated_bytes = counters.peak_allocated_bytes
        _erased[device].peak_reserved_bytes = counters.peak_reserved_bytes
        original(device)

    def reset_totals(original: Original, device: int) -> None:
        counters = read(device)
        _erased[device].retries = counters.retries
        _erased[device].refusals = counters.refusals
        original(device)

    for name in _PEAK_RESETS:
        around("torch", f"_C.{name}", optional=True)(reset_peaks)
    for name in _TOTAL_RESETS:
        around("torch", f"_C.{name}", optional=True)(reset_totals)


def read(device: int) -> Counters:
    """The peaks are those since `forget_peaks`."""
    stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict(device)
    if not stats:  # CUDA has not started
        return Counters()
    erased = _erased[device]
    return Counters(
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        peak_allocated_bytes=max(stats["allocated_bytes"]["all"]["peak"], erased.peak_allocated_bytes),
        peak_reserved_bytes=max(stats["reserved_bytes"]["all"]["peak"], erased.peak_reserved_bytes),
        retries=stats["num_alloc_retries"] + erased.retries,
        refusals=stats["num_ooms"] + erased.refusals,
    )


def forget_peaks(device: int) -> None:
    sys.modules["torch"].cuda.reset_peak_memory_stats(device)
    _erased[device].peak_allocated_bytes = 0
    _erased[device].peak_reserved_bytes = 0
