"""A job's ranks and nodes. Outside the probe, nothing else turns a rank's batch into a global one, or back."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Topology:
    """How many ranks a job has, on how many nodes, and how they divide the work."""

    ranks: int = 1
    nodes: int = 1
    sequence_ranks: int = 1  # that work on the same samples, each on a part of every sequence

    def __post_init__(self) -> None:
        if self.ranks % self.sequence_ranks:
            raise ValueError(f"{self.ranks} ranks cannot form groups of {self.sequence_ranks}")

    @property
    def data_ranks(self) -> int:
        """How many groups of ranks get samples of their own."""
        return self.ranks // self.sequence_ranks

    @property
    def ranks_per_node(self) -> int:
        return math.ceil(self.ranks / self.nodes)

    def under(self, candidate: Candidate) -> "Topology":
        return replace(self, sequence_ranks=candidate.sequence_ranks)

    def batch_of(self, candidate: Candidate) -> int:
        """Its global batch. Before a launch has shown the ranks, a job that splits its sequences may have too few."""
        return candidate.samples_per_rank * max(self.ranks // candidate.sequence_ranks, 1)

    def global_batch(self, samples_per_rank: int) -> int:
        return samples_per_rank * self.data_ranks

    def samples_per_rank(self, global_batch: int) -> int:
        """Rounded down."""
        return global_batch // self.data_ranks

    def splits(self, global_batch: int, pins: Mapping[str, Collection[object]]) -> list[tuple[int, int]]:
        """Every (micro-batch, accumulation) that gives exactly this global batch and suits the pins."""
        ranks = self.data_ranks
        per_rank, remainder = divmod(global_batch, ranks)
        if remainder or not per_rank:
            below = per_rank * ranks
            near = f"{below} or {below + ranks}" if below else str(ranks)
            hint = f"use --global-batch {near}."
            raise UsageError(f"{ranks} ranks cannot divide a global batch of {global_batch}", hint)
        small = [size for size in range(1, int(per_rank**0.5) + 1) if per_rank % size == 0]
        pairs = [(size, per_rank // size) for size in sorted({*small, *(per_rank // size for size in small)})]
        pinned = [(size, count) for size, count in pairs if size in pins.get("micro_batch", [size])]
        pinned = [(size, count) for size, count in pinned if count in pins.get("accumulation", [count])]
        if not pinned:
            raise UsageError(
                f"no pinned micro_batch and accumulation keep the global batch of {global_batch} on {ranks} ranks",
                f"micro_batch × accumulation must be {per_rank}, or set --global-batch.",
            )
        return pinned
