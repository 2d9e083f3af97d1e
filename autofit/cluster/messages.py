"""What the leader and a follower say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autofit.cluster.recipe import Recipe
from autofit.core.candidate import Values
from autofit.hardware.node import Node
from autofit.probe.config import ProbeConfig


@dataclass(frozen=True)
class Message:
    """Each subclass is sent as JSON, under its class's name."""


@dataclass(frozen=True)
class Error(Message):
    """A follower cannot do its part."""

    message: str
    hint: str


@dataclass(frozen=True, kw_only=True)
class Hello(Message):
    """A follower's first message: its node, and its job or why that cannot be read."""

    index: int | None = None  # None asks the leader for one
    node: Node
    error: Error | None = None
    rank: str | None = None
    local_rank: str | None = None
    is_main: bool = False  # the job's main address is this node's
    knobs: Values = field(default_factory=dict)
    settings: str = ""  # digest
    packages: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Welcome(Message):
    index: int


@dataclass(frozen=True)
class Start(Message):
    """Launch the job, and send News of it until the next order."""

    recipe: Recipe | None  # None for the job as given
    port: int | None
    probe: ProbeConfig | None


@dataclass(frozen=True)
class News(Message):
    events: list[dict[str, Any]]  # as JSON, since a reused result must not wait for the events' classes to load
    sent_at: float  # by the follower's clock


class Stop(Message):
    """End the launch, and answer Ready once nothing of it is left."""


@dataclass(frozen=True)
class Prepare(Message):
    """Write the training's files, and answer Ready."""

    recipe: Recipe | None


class Ready(Message):
    """The follower has carried out its order."""


class Go(Message):
    """Become the training."""


@dataclass(frozen=True)
class Leave(Message):
    status: int  # to exit with
