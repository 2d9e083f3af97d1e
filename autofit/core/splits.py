"""The ways of making one global batch."""

from __future__ import annotations

from autofit.core.errors import UsageError
from autofit.core.options import Options
from autofit.core.topology import Topology


def splits(global_batch: int, topology: Topology, options: Options) -> list[tuple[int, int]]:
    """Every (micro-batch, accumulation) that gives exactly this global batch and suits the pins."""
    world_size = topology.data_ranks
    share, remainder = divmod(global_batch, world_size)
    if remainder or not share:
        below = share * world_size
        near = f"{below} or {below + world_size}" if below else str(world_size)
        raise UsageError(
            f"{world_size} ranks cannot divide a global batch of {global_batch}", f"use --global-batch {near}."
        )
    small = [size for size in range(1, int(share**0.5) + 1) if share % size == 0]
    pairs = [(size, share // size) for size in sorted({*small, *(share // size for size in small)})]
    pins = options.pins
    pinned = [(m, a) for m, a in pairs if m in pins.get("micro_batch", [m]) and a in pins.get("accumulation", [a])]
    if not pinned:
        raise UsageError(
            f"no pinned micro_batch and accumulation keep the global batch of {global_batch} on {world_size} ranks",
            f"micro_batch × accumulation must be {share}, or set --global-batch.",
        )
    return pinned
