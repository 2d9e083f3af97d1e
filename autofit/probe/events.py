"""What a launch reports: one class for each kind of event, written as JSON lines with one file for each process.

Stored trials keep these files, so a kind or a field is never renamed, and a field that is added has a default.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import field
from time import time as now
from typing import ClassVar, Literal

from . import facts
from .config import FORMAT
from .facts import Record

KnobValue = int | str
PhaseName = Literal["load", "scan", "loop_check", "first_step", "worst_step", "timing", "eval", "save"]
KINDS: dict[str, type[Event]] = {}


class Event(Record):
    """Something that happened in a launch. `kind` is its name in JSON."""

    kind: ClassVar[str]
    time: float = field(default_factory=now)
    pid: int = 0
    task: int = 0  # the leader sets it as the event arrives

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        if kind:
            cls.kind = kind
            KINDS[kind] = cls


class ProbeEvent(Event):
    """An event from inside the job. The writer fills in the time, the process and its rank."""

    rank: int = 0


class Hello(ProbeEvent, kind="hello"):
    """The probe has started in a process, which may be a launcher or a helper."""


class Beat(ProbeEvent, kind="beat"):
    """A rank's sign of life, about once a second."""

    progress: int
    host_bytes: int
    compiling: bool = False
    curve: Sequence[Sequence[float]] = ()  # pairs of epoch time and live tensor bytes


class Phase(ProbeEvent, kind="phase"):
    phase: PhaseName
    setting: int = 0  # an index into ProbeConfig.settings, as in all events
    micro_batch: int = 1


class OwnPhase(ProbeEvent, kind="own_phase"):
    """What the script does of its own accord on this rank, until the rank's next Phase. The others may not follow."""

    phase: PhaseName


class Ending(ProbeEvent, kind="ending"):
    """All is measured, and the script is let run to its end."""

    cannot_stop: str = ""  # the connections that could still reach a server


class Refused(ProbeEvent, kind="refused"):
    servers: Sequence[str]  # that the script has tried to reach


class Done(ProbeEvent, kind="done"):
    host_bytes: int
    ends_trial: bool = False  # the other ranks may be waiting for this one, and cannot report
    has_ended: bool = False  # the script has run to its last line


class Unsupported(ProbeEvent, kind="unsupported"):
    """The job cannot be vetted."""

    reason: str


class Failure(ProbeEvent, kind="failure"):
    """The exception that ended a process."""

    error: str
    traceback: str
    in_probe: bool = False


class OutOfMemory(ProbeEvent, kind="oom"):
    how: str = "the script caught the error"  # what to say if no traceback tells of it


class Flags(ProbeEvent, kind="flags"):
    flags: list[facts.Flag]


class ConfigKeys(ProbeEvent, kind="keys"):
    keys: dict[str, int | None]  # that the script's config parser takes, with their defaults


class HydraKeys(ProbeEvent, kind="overrides"):
    keys: dict[str, int | None]  # dotted, with their values


class Sources(ProbeEvent, kind="sources"):
    paths: Sequence[str]  # the project's own modules and configs


class Read(ProbeEvent, kind="read"):
    """The job has used a file, a folder or an environment variable."""

    how: str
    name: str


class Installed(ProbeEvent, kind="installed"):
    modules: dict[str, list[str]]  # the files that the job has imported, by their package's folder


class Output(ProbeEvent, kind="output"):
    path: str  # an output folder of the job's, for which it was given one in scratch


class DataReady(ProbeEvent, kind="ready"):
    """The files that the job wrote up to `time_ns`, by their file system's clock, are prepared data."""

    time_ns: int
    unfinished: Sequence[str] = ()


class Device(facts.RankDevice, ProbeEvent, kind="device"):
    """This process is a rank."""


class EnginePlan(ProbeEvent, kind="accelerator"):
    """What the engine is about to do, for a job that runs out of memory before it gets there."""

    knobs: dict[str, KnobValue]
    accumulation: int | None = None
    engine_clipping: float | str | None = None
    mixed_precision: str | None = None
    fsdp_version: int | None = None


class TrainerArguments(facts.TrainerFacts, ProbeEvent, kind="asked"):
    """As they were before the probe changed any."""


class Script(facts.ScriptFacts, ProbeEvent, kind="script"):
    """It replaces any earlier one."""


class Precision(ProbeEvent, kind="precision"):
    """For a loop that has no setting which tells."""

    mixed: str  # as accelerate names it


class Model(facts.ModelFacts, ProbeEvent, kind="model"):
    """The size and shape of the model that trains or, provisionally, of one that is being built."""


class ModelConfig(ProbeEvent, kind="config"):
    text: str  # as in config.json


class Weights(ProbeEvent, kind="weights"):
    values: Sequence[float]  # a few starting values, which tell whether two trials began from the same weights


class Data(facts.DataFacts, ProbeEvent, kind="data"):
    """The training data has been scanned."""


class KnobsInForce(ProbeEvent, kind="live"):
    knobs: dict[str, KnobValue]  # they add to, and replace, those of earlier events
    stepped: bool = False  # the first update has been made, which shows checkpointing that the model does itself


class OwnOptimizer(ProbeEvent, kind="own_optimizer"):
    optimizer: facts.OptimizerFacts  # as the script made it, before an engine could replace it


class Training(facts.TrainingFacts, ProbeEvent, kind="training"):
    stepped: bool  # False if fp16 overflow made every update skip


class Gradient(ProbeEvent, kind="gradient"):
    """This rank's loss, and the gradient's norm, in an update on one repeated sample."""

    loss: float
    norm: float | None
    random: bool = False


class SplitGradient(Gradient, kind="split_gradient"):
    """The same for an update on distinct samples. Its own fields are those of core's LoopFacts."""

    samples: str
    shortened: bool
    unevenness: float
    blank: bool


class UnevenGradient(Gradient, kind="uneven_gradient"):
    """The same for samples of unequal length."""

    samples: str


class SeesNeighbour(ProbeEvent, kind="sees_neighbour"):
    """In a flattened batch, one sample's loss has a gradient for the tokens of the sample before it."""


class DataWait(facts.DataWait, ProbeEvent, kind="data_wait"):
    """In the timed updates of one setting."""


class Loop(facts.LoopCourse, ProbeEvent, kind="loop"):
    """`rates` add to those of earlier events, and the rest replaces."""


class Pace(ProbeEvent, kind="pace"):
    """How long an untimed update took, for the watchdog."""

    seconds: float
    micro_batch: int


class Memory(ProbeEvent, kind="memory"):
    """This rank's peak since its last reading."""

    setting: int
    phase: str  # load, step, eval or save
    held_bytes: int  # what the limit applies to: on a GPU, cache and context included
    allocated_bytes: int
    context_bytes: int = 0
    capacity_bytes: int | None = None  # None on a CPU with no limit
    projected_bytes: int = 0  # of tensors that the whole job would add
    host_bytes: int = 0
    cache_held: bool = False
    cap: float | None = None  # the share of the card that the training's allocator would get
    curve: Sequence[Sequence[float]] = ()  # as in Beat


class HostProjection(ProbeEvent, kind="host_projection"):
    bytes: int  # that the whole evaluation would keep on the host


class Fits(ProbeEvent, kind="fits"):
    setting: int


class StepTiming(Record):
    """One timed update on one rank."""

    seconds: float
    batch_seconds: float  # what one more batch in the update would cost
    batches: int
    tokens: float
    retries: int  # of the allocator
    allocated_bytes: int  # at its end
    flops: float = 0.0  # the model's own; 0 if they cannot be told
    starved_seconds: float | None = None  # in which the device had no work for want of a batch
    position: int = 0  # among the updates of its block, of which some are not timed


class Timing(ProbeEvent, kind="timing"):
    setting: int
    micro_batch: int
    steps: list[StepTiming]
    cap: float | None = None  # as in Memory


class NewShapes(facts.NewShapes, ProbeEvent, kind="new_shapes"):
    """Batches of a new shape were seen to be slower."""


class Evaluated(ProbeEvent, kind="eval"):
    micro_batch: int | None = None
    absent: bool = False  # the job does not evaluate
    unchecked: str | None = None  # why nothing was run
    partial: str | None = None  # what was left out


class Saved(ProbeEvent, kind="save"):
    fault: str | None = None  # why the saved model would not load as the one that trained
    unchecked: str | None = None
    partial: str | None = None


class Resumed(ProbeEvent, kind="resumed"):
    """How a job stood at its first backward pass after loading a checkpoint. None is what does not show."""

    update: int | None = None  # the last that was made, by the count of Trainer or Lightning
    last_update: int | None = None  # of the whole training
    counters: dict[str, int] = field(default_factory=dict)  # for any other loop, the script's own
    optimizer_steps: int | None = None
    had_state: bool = False  # the optimizer
    has_state: bool = False  # after the update
    schedule_steps: int | None = None
    micro_batch: int | None = None
    batch: int | None = None  # its index in the epoch
    epoch_batches: int | None = None
    epoch_after: float | None = None  # Trainer's, after the update
    shuffle_epoch: int | None = None  # for which the sampler drew its order
    has_opened: bool = False  # any file of the checkpoint
    is_over: bool = False  # no update was left to make


class Busy(Event, kind="busy"):
    """From the runner, as are the events below: the launch's processes are at work."""


class ShortOfHost(Event, kind="short_of_host"):
    reason: str


class Exit(Event, kind="exit"):
    status: int


class SandboxReport(Record):
    """How the sandbox fared on one node."""

    tier: str
    scratch: str
    free_bytes: int  # the least that scratch had
    error: str = ""
    lines: Sequence[str] = ()  # of the log, which could show the sandbox at work
    filled_memory: str = ""  # why the launch was stopped, if that was for its files


class Log(Event, kind="log"):
    """What a task's log says went wrong, for when no rank could tell."""

    verdict: str  # a value of core's Verdict
    reason: str
    detail: str = ""
    blamed: int | None = None  # the rank that the launcher names
    sandbox: SandboxReport


def _encode(value: object) -> object:
    return vars(value) if isinstance(value, Record) else str(value)


class EventWriter:
    """Appends each event with one unbuffered write, so a rank that is killed has told all that it knew."""

    def __init__(self, folder: str) -> None:
        self._pid = os.getpid()
        self._path = os.path.join(folder, f"{self._pid}.jsonl")
        self._open = os.open  # as it is before outputs are redirected
        self._fd: int | None = None
        self.rank = int(os.environ.get("RANK", "0"))

    def __call__(self, event: ProbeEvent) -> None:
        if os.getpid() != self._pid:  # a forked data worker
            return
        if self._fd is None:
            self._fd = self._open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        line = {"format": FORMAT, "kind": event.kind, **vars(event)}
        line.update(time=now(), pid=self._pid, rank=self.rank)
        del line["task"]
        os.write(self._fd, json.dumps(line, default=_encode).encode() + b"\n")
