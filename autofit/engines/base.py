"""What an engine must tell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.engines.cost import EngineCost
from autofit.engines.settings import EngineSettings
from autofit.knobs.base import Rule

SHARDING = ("sharding",)
SHARDING_OR_OFFLOAD = ("sharding", "offload")


class Engine(ABC):
    """A library that spreads a model over the ranks."""

    name: str  # as it is stored
    title: str  # as users know it
    shardings: tuple[str, ...]  # the values of that knob that it provides
    weight_shardings: tuple[str, ...] = ()  # those under which no rank has the whole weights
    rules: tuple[Rule, ...] = ()  # for candidates on this engine
    settings: type[EngineSettings] = EngineSettings  # reads it from a job, and applies it to one
    cost: type[EngineCost]  # its memory and its time
    accumulates_itself = False  # it counts micro-batches and updates, whatever the script's loop does
    accumulation_takes_memory = False  # so much that a sweep, which accumulates, misjudges a config that does not
    offload_replaces_optimizer = False  # with a full-width Adam on the host
    flattens_weights = False  # and so takes only floating-point tensors, all of one type

    @abstractmethod
    def widens_weights(self, is_mixed_precision: bool) -> bool:
        """Whether it updates 32-bit weights, whatever width they were loaded in."""

    @abstractmethod
    def sharding_in(self, checkpoint: Path) -> str | None:
        """The sharding that wrote this checkpoint, or one that leaves the same files. None if another engine did."""

    def can_resume(self, written_by: Candidate, candidate: Candidate) -> bool:
        """Whether a candidate can load a checkpoint that this engine wrote."""
        return (candidate.sharding, candidate.offload) == (written_by.sharding, written_by.offload)
