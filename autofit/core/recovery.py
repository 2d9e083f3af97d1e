"""A training that ran out of memory after it was vetted, and what autofit did about it."""

from dataclasses import dataclass, field

from autofit.core.candidate import Candidate
from autofit.core.trial import Verdict


@dataclass(frozen=True, kw_only=True)
class Crash:
    """What the supervisor saw of a lack of memory."""

    time: float  # since the epoch
    status: int = 1  # the job's own, as a shell gives it
    verdict: Verdict
    phase: str = "step"  # load, step, eval or save
    message: str
    node: str = ""
    rank: int | None = None
    bars: dict[str, int] = field(default_factory=dict)  # where each progress bar last stood, by its length


@dataclass(frozen=True, kw_only=True)
class LateFailure:
    """What a search must know of such a crash: only a config that is clearly leaner may follow it."""

    candidate: Candidate
    verdict: Verdict
    phase: str = "step"
    share: float = 0.6  # of what the steps took beside the model's state, at most this much may be left
    lacking_bytes: int = 0  # by which the last request exceeded the free memory
    stranded_bytes: int = 0  # in the allocator's cache, in pieces too small for that request
    neighbour_bytes: int = 0  # that other processes had taken since the job was vetted, if they were the cause


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """One crash and its outcome, as result.json holds them."""

    time: str  # ISO 8601
    verdict: Verdict
    phase: str
    error: str
    node: str = ""
    rank: int | None = None
    neighbour_bytes: int = 0
    before: Candidate
    after: Candidate | None = None  # None if nothing leaner was found
    restarted: bool = False
    reason: str = ""  # why it was not
    checkpoint: str | None = None  # that it was shown to go on from
    update: int | None = None  # of that checkpoint
    lost_seconds: float = 0.0  # of training since the last complete checkpoint
    lost_updates: int | None = None
    launches: int = 0  # of trials
    seconds: float = 0.0  # from the crash to the restart
    unchecked: tuple[str, ...] = ()  # of the resumption


@dataclass(frozen=True, kw_only=True)
class Resume:
    """Tells a job to go on from a checkpoint."""

    path: str
    place: str | None = None  # of its setting for that, as --map gives it
