"""What `autofit explain --json` prints. docs/troubleshooting.md describes each key."""

from dataclasses import dataclass, field

from autofit.core.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Figures:
    """From torch's message. None for what it does not say."""

    request_bytes: int
    gpu: int | None = None
    capacity_bytes: int | None = None
    free_bytes: int | None = None
    allowed_bytes: int | None = None
    allocated_bytes: int | None = None
    unused_bytes: int | None = None  # reserved, and not allocated
    own_bytes: int | None = None
    process_bytes: tuple[int, ...] = ()  # in a container, the process's own is among these


@dataclass(frozen=True)
class Cure:
    what: str
    lines: tuple[str, ...] = ()
    changes_training: bool = False
    predicted: bool = False


@dataclass(frozen=True, kw_only=True)
class Explanation:
    format: int = 1
    kind: str
    cause: str | None  # None if the log shows no failure
    summary: str
    certain: bool = True
    file: str | None = None
    line: str | None = None
    line_number: int | None = None
    rank: int | None = None
    phase: str | None = None
    step: str | None = None
    figures: Figures | None = None
    readings: dict[str, str] = field(default_factory=dict)
    cures: list[Cure] = field(default_factory=list)
    plan: Plan | None = None
