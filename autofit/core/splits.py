"""The ways of making one global batch."""

from __future__ import annotations

from autofit.core.errors import UsageError
from autofit.core.options import Options
from autofit.core.topology import Topology


def splits(global_batch: int, topology: Topology, options: Options) -> list[tuple[int, int]]:
    """Every (micro-batch, accumulation) that gives exactly this global batch and suits the pins."""
    ranks = topology.data_ranks
    per_rank, remainder = divmod(global_batch, ranks)
    if remainder or not per_rank:
        below = per_rank * ranks
        near = f"{below} or {below + ranks}" if below else str(ranks)
        raise UsageError(f"{ranks} ranks cannot divide a global batch of {global_batch}", f"use --global-batch {near}.")
    small = [size for size in range(1, int(per_rank**0.5) + 1) if per_rank % size == 0]
    pairs = [(size, per_rank // size) for size in sorted({*small, *(per_rank // size for size in small)})]
    pins = options.pins
    pinned = [(size, count) for size, count in pairs if size in pins.get("micro_batch", [size])]
    pinned = [(size, count) for size, count in pinned if count in pins.get("accumulation", [count])]
    if not pinned:
        raise UsageError(
            f"no pinned micro_batch and accumulation keep the global batch of {global_batch} on {ranks} ranks",
            f"micro_batch × accumulation must be {per_rank}, or set --global-batch.",
        )
    return pinned
