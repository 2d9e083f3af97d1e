"""One launch: what was asked for, and what came of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from autofit.core.candidate import Candidate
from autofit.core.facts import Facts, Gradient, LoopFacts
from autofit.probe.facts import NewShapes as NewShapes


class Purpose(str, Enum):
    """Why a launch is made."""

    AS_GIVEN = "as_given"  # the user's own command and files
    SWEEP = "sweep"  # several candidates on one loaded model
    CONFIRM = "confirm"  # the written files, with evaluation and saving
    REFERENCE = "reference"  # one update, for the winner's gradients to be held against
    RESUME = "resume"  # one update from a checkpoint, on the job's own data
    SPLIT_CHECK = "split_check"  # a few updates on short samples, for the winner's split to be held against


class Verdict(str, Enum):
    """Whether a candidate fits, or how it failed."""

    FITS = "fits"
    OVER_LIMIT = "over_limit"
    DEVICE_OOM = "device_oom"
    TOO_TIGHT = "too_tight"
    HOST_OOM = "host_oom"
    HANG = "hang"
    DISK_FULL = "disk_full"
    NOT_APPLIED = "not_applied"
    TRAINS_DIFFERENTLY = "trains_differently"
    BAD_SAVE = "bad_save"
    CRASHED = "crashed"
    OUTSIDE_FAULT = "outside_fault"  # of the machine or the launcher, whatever the candidate
    CUT_SHORT = "cut_short"  # says nothing about the candidate

    @property
    def lacks_device_memory(self) -> bool:
        return self in (Verdict.OVER_LIMIT, Verdict.DEVICE_OOM, Verdict.TOO_TIGHT)

    @property
    def lacks_memory(self) -> bool:
        return self.lacks_device_memory or self is Verdict.HOST_OOM

    @property
    def is_breakdown(self) -> bool:
        return self in (Verdict.CRASHED, Verdict.HANG, Verdict.DISK_FULL)


@dataclass(frozen=True)
class Fault:
    """What a guard has found wrong with a launch."""

    verdict: Verdict
    reason: str
    blame: tuple[str, ...]  # knobs, or "engine" for all the shardings that one library does


@dataclass(frozen=True, kw_only=True)
class Request:
    """A launch that the search asks for."""

    purpose: Purpose
    candidates: tuple[Candidate, ...]  # of one layout, lightest first
    window: int  # the accumulation to launch with; a sweep shortens it and extrapolates

    @classmethod
    def alone(cls, purpose: Purpose, candidate: Candidate) -> Request:
        return cls(purpose=purpose, candidates=(candidate,), window=candidate.accumulation)

    @property
    def launched(self) -> Candidate:
        """What the launch's files say."""
        return self.candidates[0].replace(accumulation=self.window)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A candidate's peak memory. Device figures are the tightest rank's, and the host's is the sum over the ranks."""

    device_bytes: int
    allocated_bytes: int
    context_bytes: int = 0
    capacity_bytes: int | None = None
    host_bytes: int = 0
    step_bytes: int = 0  # allocated in training alone, without loading, evaluation or saving
    peak_phase: str = "step"
    cache_held: bool = False  # measured under a cap: left alone, the allocator's cache fills the card
    cap: float | None = None  # that cap, as a share of the card, if the training can be given it
    reserved_bytes: int = 0  # the most that any rank's allocator took

    def exceeds(self, headroom: float) -> bool:
        return self.capacity_bytes is not None and self.device_bytes > self.capacity_bytes * (1 - headroom)


@dataclass(frozen=True, kw_only=True)
class Speed:
    """A candidate's speed in the steady state."""

    samples_per_second: float
    tokens_per_second: float | None
    uncertainty: float  # the standard error, as a share of the speed
    new_shapes: NewShapes | None = None  # where they matter
    flops_per_second: float | None = None  # the model's own, on all ranks together
    data_wait_share: float | None = None  # of the time; a sweep does not tell


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one launch showed of one candidate."""

    candidate: Candidate
    verdict: Verdict
    phase: str = "step"  # where it failed: load, step, eval or save
    reason: str = ""
    blame: tuple[str, ...] = ()  # knobs whose values together are the cause, where that is known
    window: int = 1  # the accumulation that was really in force
    memory: Memory | None = None
    speed: Speed | None = None
    may_lack_memory: bool = False  # a crash that a full GPU often causes, though it does not prove one
    is_projected: bool = False  # it is over the limit only when scaled up to the whole evaluation set

    def is_twin_of(self, other: Outcome) -> bool:
        """Whether the configs differ at most in what is made safe after a sweep."""
        return self.candidate.changes_from(other.candidate).keys() <= {"allocator", "eval_batch"}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One finished launch, as trial.json holds it."""

    number: int
    request: Request
    outcomes: tuple[Outcome, ...]
    seconds: float
    facts: Facts = field(default_factory=Facts)
    gradient: Gradient | None = None  # on one sample, repeated, which any two layouts can be compared on
    loop: LoopFacts | None = None
    checked: tuple[str, ...] = ()
    unchecked: dict[str, str] = field(default_factory=dict)
    error: str = ""  # the job's first traceback
    out_of_scope: str = ""  # why the job cannot be tuned at all
    fingerprint: str = ""
    reads: str = ""  # names the record of what the trials of its search read
    length: str = ""  # digest of the settings that say how long the job trains
    schedule: str = ""  # digest of those, and of the warm-up, that a loop may count in batches
    order: str = ""  # digest of the settings that the order of the samples rests on
    variant: str = ""  # digest of what the fingerprint leaves out, such as the seed and the learning rate

    @property
    def distinct_gradient(self) -> Gradient | None:
        """On distinct samples, unless it is zero."""
        return self.loop.gradient if self.loop and self.loop.gradient and self.loop.gradient.norm else None

    @property
    def has_gradient(self) -> bool:
        return bool(self.gradient or self.distinct_gradient)


def outcomes_of(trials: Iterable[Trial]) -> list[Outcome]:
    return [outcome for trial in trials for outcome in trial.outcomes]
