"""What the leader and a follower say to each other."""

from dataclasses import field
from typing import Any

from autofit.core.candidate import Candidate, Values
from autofit.core.problem import Problem
from autofit.core.recovery import Crash, Resume
from autofit.hardware.node import Node
from autofit.probe.config import ProbeConfig
from autofit.probe.facts import Record


class Message(Record):
    """Each subclass is sent as JSON, under its class's name."""


class Error(Message):
    """A follower cannot do its part."""

    message: str
    hint: str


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


class Welcome(Message):
    index: int


class Recipe(Record):
    """What the leader's job was rendered from, so that a follower can render the same from its own command."""

    candidate: Candidate
    problem: Problem  # less what each task has of its own
    memory_fraction: float | None
    folder: str
    files_digest: str
    resume: Resume | None = None


class Start(Message):
    """Launch the job, and send News of it until the next order."""

    recipe: Recipe | None  # None for the job as given
    port: int | None
    probe: ProbeConfig | None


class News(Message):
    events: list[dict[str, Any]]  # as JSON, since a reused result must not wait for the events' classes to load
    sent_at: float  # by the follower's clock


class Stop(Message):
    """End the launch, and answer Ready once nothing of it is left."""


class Prepare(Message):
    """Write the training's files, and answer Ready."""

    recipe: Recipe | None


class Ready(Message):
    """The follower has carried out its order."""


class Go(Message):
    """Become the training, or its supervisor."""

    restarts: int | None = None  # so far, if there is to be a supervisor


class Detached(Message):
    """The answer to that Go. All later messages are between the supervisors."""


class Ended(Message):
    """How a task's training has ended."""

    status: int
    crash: Crash | None = None
    is_own_error: bool = False  # and not one that follows from another node's


class Recover(Message):
    """Kill the training, and launch again."""

    crash: Crash


class Leave(Message):
    status: int  # to exit with
