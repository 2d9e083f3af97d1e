"""The answer, as result.json holds it. docs/results.md describes each key."""

import datetime
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from autofit.core.candidate import Candidate, Values
from autofit.core.edits import Edits
from autofit.core.errors import Exit
from autofit.core.facts import Facts, LoopFacts
from autofit.core.problem import FixedKnob
from autofit.core.recovery import Recovery
from autofit.core.sandbox import SandboxFacts
from autofit.core.trial import Outcome

FORMAT = 1
CHECKS = ("load", "worst_batch", "optimizer_step", "eval", "save", "gradients")


def now() -> str:
    """For `tuned_at`."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


class Status(str, Enum):
    """How a tuning ended."""

    VETTED = "vetted"
    NOTHING_FITS = "nothing_fits"
    JOB_FAILED = "job_failed"
    OUT_OF_TIME = "out_of_time"
    UNVETTED = "unvetted"  # the job is of a kind that cannot be tuned

    @property
    def exit(self) -> Exit:
        return {
            Status.VETTED: Exit.DONE,
            Status.NOTHING_FITS: Exit.NOTHING_FITS,
            Status.JOB_FAILED: Exit.JOB_FAILED,
            Status.OUT_OF_TIME: Exit.OUT_OF_TIME,
            Status.UNVETTED: Exit.USAGE,
        }[self]


class LeftOut(NamedTuple):
    """A knob, or one value of it, that was not searched. Its text is a key of a result's `left_out`."""

    knob: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.knob}={self.value}" if self.value else self.knob


@dataclass(frozen=True, kw_only=True)
class Vetted:
    """A confirmed configuration. Every figure is measured, unless its name says that it is projected."""

    knobs: Values | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    speed_uncertainty: float | None = None
    speedup: float | None = None  # over the job as given, where that fits
    projected_training_seconds: float | None = None
    projected_gpu_hours: float | None = None
    mfu: float | None = None  # the model's arithmetic, as a share of the GPUs' peak
    data_wait_share: float | None = None  # of a step's time
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    device_capacity_bytes: int | None = None
    memory_fraction: float | None = None  # the cap on the training's allocator, as a share of each card
    changes_training: list[str] = field(default_factory=list)
    costs: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    confirmed_in_trial: int | None = None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.knobs or {})


@dataclass(frozen=True, kw_only=True)
class Proposal(Vetted):
    """A configuration that fits only by changing the training in a way that was not allowed."""

    accept: list[str] = field(default_factory=list)  # the options that allow it


@dataclass(frozen=True, kw_only=True)
class Result(Vetted):
    """All that a tuning found. The fields of `Vetted` are empty unless that is its status."""

    format: int = FORMAT
    status: Status
    reason: str = ""
    error: str = ""  # the job's own first error
    advice: list[str] = field(default_factory=list)
    global_batch: int | None = None
    world_size: int | None = None
    nodes: int = 1
    tasks: int = 1  # how often the command is started: once for each node, or for each rank
    device: str | None = None
    as_given: Outcome | None = None
    proposals: list[Proposal] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # "knob=value" that was not searched, and why
    notable_left_out: list[str] | None = None  # those of its keys that the summary shows
    fixed_in_code: list[FixedKnob] = field(default_factory=list)
    sandbox: SandboxFacts | None = None
    launches: int = 0
    tuning_seconds: float = 0.0
    tuned_at: str = ""  # in UTC, as ISO 8601 writes it
    recoveries: list[Recovery] = field(default_factory=list)  # oldest first
    edits: Edits | None = None
    # For reuse.
    fingerprint: dict[str, str] = field(default_factory=dict)
    adopted: dict[str, str] = field(default_factory=dict)  # the settings' fingerprint, once they have the tuned values
    steering: dict[str, Any] = field(default_factory=dict)
    facts: Facts | None = None
    reads: str = ""  # names the record of what its trials read
    loop: LoopFacts | None = None  # as the confirmation saw it
    variant: str = ""  # that it was seen under
    schedule: str = ""  # digest of the length and warm-up for which the split was checked
    order: str = ""  # digest of the settings for which the order of rebalanced batches was checked
    seal: str = ""
    too_short_at: str | None = None  # digest of a length at which a whole search did not pay

    @property
    def config(self) -> Vetted | None:
        """The configuration that is written out: the vetted one, or else the proposal."""
        return self if self.status is Status.VETTED else next(iter(self.proposals), None)
