"""A job's ranks and nodes. Nothing else turns a rank's batch into a global one, or back."""

from __future__ import annotations

import math
from dataclasses import dataclass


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

    def global_batch(self, samples_per_rank: int) -> int:
        return samples_per_rank * self.data_ranks

    def samples_per_rank(self, global_batch: int) -> int:
        """Rounded down."""
        return global_batch // self.data_ranks
