"""What `autofit doctor --json` prints."""

from dataclasses import dataclass

from autofit.core.sandbox import SandboxFacts


@dataclass(frozen=True)
class Holder:
    pid: int
    used_bytes: int | None  # a container may hide it, and the name
    name: str | None


@dataclass(frozen=True)
class GpuState:
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    holders: list[Holder]


@dataclass(frozen=True)
class Trouble:
    cause: str
    cure: str


@dataclass(frozen=True, kw_only=True)
class KnobValue:
    knob: str
    value: str
    offered: bool
    reason: str | None  # what the machine lacks
    install: str | None


@dataclass(frozen=True, kw_only=True)
class Checkup:
    format: int = 1
    python: str
    gpus: list[GpuState] | None  # None without NVML
    host_limit_bytes: int
    host_free_bytes: int
    has_slurm: bool
    slurm_job: str | None
    nodes: int
    seconds_left: float | None
    versions: dict[str, str]
    troubles: list[Trouble]
    knobs: list[KnobValue]
    sandbox: SandboxFacts | None = None  # for a job in the working folder
