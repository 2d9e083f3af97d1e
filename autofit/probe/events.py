"""What a launch reports: one class for each kind of event, written as JSON lines with one file for each process.

Stored trials keep these files, so a kind or a field is never renamed, and a field that is added has a default.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import MISSING, Field, FrozenInstanceError, asdict, dataclass, field, fields
from time import time as now
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from .config import FORMAT

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # it only informs type checkers, and `typing` has it from Python 3.11
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731

KnobValue = int | str
PhaseName = Literal["load", "scan", "loop_check", "first_step", "worst_step", "timing", "eval", "save"]
_KINDS: dict[str, type[Event]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class _Frozen:
    """Makes each subclass a frozen, keyword-only dataclass.

    They share these methods, since generating them for every class would slow the start of each process in a trial.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[object]]]
    _defaults: ClassVar[dict[str, object]]  # MISSING for a field that has none

    def __init_subclass__(cls) -> None:
        dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        cls._defaults = {each.name: each.default for each in fields(cls)}

    def __init__(self, **values: object) -> None:
        if "time" in self._defaults:
            values.setdefault("time", now())
        vars(self).update(self._defaults, **values)
        if len(vars(self)) > len(self._defaults) or any(value is MISSING for value in vars(self).values()):
            raise TypeError(f"{type(self).__name__} has the fields {list(self._defaults)}, and got {list(values)}")

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"


class Event(_Frozen):
    """Something that happened in a launch. `kind` is its name in JSON."""

    kind: ClassVar[str]
    time: float = field(default_factory=now)
    pid: int = 0
    task: int = 0  # the leader sets it as the event arrives

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        if kind:
            cls.kind = kind
            _KINDS[kind] = cls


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


class Forward(ProbeEvent, kind="forward"):
    """The first forward pass of any module. A loop that the probe does not feed has no other phases."""


class Phase(ProbeEvent, kind="phase"):
    phase: PhaseName
    setting: int = 0  # an index into ProbeConfig.settings, as in all events
    micro_batch: int = 1


class Done(ProbeEvent, kind="done"):
    host_bytes: int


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


class Flag(_Frozen):
    """An option of the script's own argument parser."""

    names: Sequence[str]
    dest: str
    takes_value: bool = True
    const: bool | None = None  # what it sets when given alone
    default: int | None = None
    value: int | None = None
    text_is_true: bool = False  # argparse's type=bool reads any text but the empty one as true


class Flags(ProbeEvent, kind="flags"):
    flags: Sequence[Flag]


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


class Device(ProbeEvent, kind="device"):
    """This process is a rank. The fields are those of core's DeviceFacts."""

    device: str
    world_size: int
    capacity_bytes: int | None = None
    context_bytes: int = 0
    card_bytes: int | None = None
    capability: int = 0
    cap_by_variable: bool = False
    native_allocator: bool = True


class EnginePlan(ProbeEvent, kind="accelerator"):
    """What the engine is about to do, for a job that runs out of memory before it gets there."""

    knobs: dict[str, KnobValue]
    accumulation: int | None = None
    engine_clipping: float | str | None = None
    mixed_precision: str | None = None
    fsdp_version: int | None = None


class TrainerArguments(ProbeEvent, kind="asked"):
    """The job's TrainingArguments, before the probe changed any. The fields are those of core's TrainerFacts."""

    fields: Sequence[str] = ()
    trainer_classes: Sequence[str] = ()
    sums_tokens: bool = True
    output_dir: str | None = None
    per_device_train_batch_size: int = 8
    per_device_eval_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    gradient_checkpointing: bool = False
    max_grad_norm: float | None = 1.0
    max_steps: int = -1
    num_train_epochs: float = 3.0
    optim: str = "adamw_torch"
    use_liger_kernel: bool = False
    bf16: bool = False
    fp16: bool = False
    eval_strategy: str = "no"
    save_strategy: str = "no"
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    auto_find_batch_size: bool = False
    loss_type: str | list[str] | None = None


class Model(ProbeEvent, kind="model"):
    """The model's size and shape. The fields are those of core's ModelFacts."""

    name: str = ""
    provisional: bool = False
    parameters: int
    trainable: int
    quantizable: int = 0
    largest_layer: int = 0
    largest_tensor: int = 0
    trainable_bits: int = 32
    frozen_bits: int = 32
    layer_classes: Sequence[str] = ()
    expert_classes: Sequence[str] = ()
    hidden: int = 0
    layers: int = 0
    heads: int = 0
    intermediate: int = 0
    logits: int = 0
    adapters: bool = False
    lora_rank: int = 0
    lora_targets: Sequence[str] = ()
    batch_norm: bool = False
    placed_by_map: bool = False
    can_checkpoint: bool = True
    can_offload_checkpoints: bool = False
    attentions: Sequence[str] = ()


class ModelConfig(ProbeEvent, kind="config"):
    text: str  # as in config.json


class Weights(ProbeEvent, kind="weights"):
    values: Sequence[float]  # a few starting values, which tell whether two trials began from the same weights


class Data(ProbeEvent, kind="data"):
    """The training data's size and lengths. The fields are those of core's DataFacts."""

    rows: int | None
    scanned: int
    whole: bool
    longest: int
    sequences: int = 1
    lengths: Sequence[Sequence[int]] = ()


class KnobsInForce(ProbeEvent, kind="live"):
    knobs: dict[str, KnobValue]  # they add to, and replace, those of earlier events
    stepped: bool = False  # the first update has been made, which shows checkpointing that the model does itself


class Optimizer(_Frozen):
    """An update rule. The fields are those of core's OptimizerFacts."""

    rule: str
    state_bits: int | None = None
    betas: Sequence[float] = ()
    eps: float | None = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    foreach: bool = False


class OwnOptimizer(ProbeEvent, kind="own_optimizer"):
    optimizer: Optimizer  # as the script made it, before an engine could replace it


class Training(ProbeEvent, kind="training"):
    """How the first update was made. The fields are those of core's TrainingFacts."""

    stepped: bool  # False if fp16 overflow made every update skip
    optimizer: Optimizer | None = None
    master_bits: int | None = None
    compute_dtype: str | None = None
    clipping: float = 0.0
    script_clipping: float = 0.0
    learning_rate: float | None = None
    script_stepped: bool = True


class Gradient(ProbeEvent, kind="gradient"):
    """This rank's loss, and the gradient's norm, in an update on one repeated sample."""

    loss: float
    norm: float | None
    random: bool = False


class SplitGradient(ProbeEvent, kind="split_gradient"):
    """The same for an update on distinct samples. The last four fields are those of core's LoopFacts."""

    loss: float
    norm: float | None
    random: bool
    samples: str
    shortened: bool
    unevenness: float
    blank: bool


class Loop(ProbeEvent, kind="loop"):
    """The loop's course, as in core's LoopFacts. `rates` add to those of earlier events, and the rest replaces."""

    rates: dict[str, float]
    settings: dict[str, float]
    batches: int | None = None
    stop: int | None = None
    stop_where: str = ""
    stop_understood: bool = False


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


class StepTiming(_Frozen):
    """One timed update on one rank."""

    seconds: float
    batch_seconds: float  # what one more batch in the update would cost
    batches: int
    tokens: float
    retries: int  # of the allocator
    allocated_bytes: int  # at its end


class Timing(ProbeEvent, kind="timing"):
    setting: int
    micro_batch: int
    steps: Sequence[StepTiming]
    cap: float | None = None  # as in Memory


class NewShapes(ProbeEvent, kind="new_shapes"):
    """What the first batch of a shape adds to a step. The fields are those of core's NewShapes."""

    seconds: float = 0.0
    count: int = 0
    cause: str = ""
    never_repeat: bool = False


class Evaluated(ProbeEvent, kind="eval"):
    micro_batch: int | None = None
    absent: bool = False  # the job does not evaluate
    unchecked: str | None = None  # why nothing was run
    partial: str | None = None  # what was left out


class Saved(ProbeEvent, kind="save"):
    fault: str | None = None  # why the saved model would not load as the one that trained
    unchecked: str | None = None
    partial: str | None = None


class Busy(Event, kind="busy"):
    """From the runner, as are the events below: the launch's processes are at work."""


class ShortOfHost(Event, kind="short_of_host"):
    reason: str


class Exit(Event, kind="exit"):
    status: int


class SandboxReport(_Frozen):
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


# The classes within events, by the name of their field.
_NESTED = {"flags": Flag, "optimizer": Optimizer, "steps": StepTiming, "sandbox": SandboxReport}


def _build(cls: type[_Frozen], data: Any) -> Any:
    if isinstance(data, list):
        return [_build(cls, item) for item in data]
    values = {name: value for name, value in data.items() if name in cls._defaults}
    for name in values.keys() & _NESTED.keys():
        if values[name] is not None:
            values[name] = _build(_NESTED[name], values[name])
    return cls(**values)


def parse(data: dict[str, Any]) -> Event | None:
    """The inverse of `to_json`. None for a kind that this version does not know; unknown keys are passed over."""
    if data.get("kind") not in _KINDS:
        return None
    event: Event = _build(_KINDS[data["kind"]], data)
    return event


def to_json(event: Event) -> dict[str, Any]:
    return {"kind": event.kind, **asdict(event)}


def _encode(value: object) -> object:
    return vars(value) if isinstance(value, _Frozen) else str(value)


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


class EventReader:
    """Follows a folder of event files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def new(self) -> list[Event]:
        """Those of the whole lines written since the last call, oldest first."""
        events = []
        for name in os.listdir(self._folder):
            with open(os.path.join(self._folder, name), "rb") as file:
                file.seek(self._offsets.get(name, 0))
                lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[name] = self._offsets.get(name, 0) + len(lines) + len(newline)
            for line in lines.splitlines():
                with contextlib.suppress(ValueError):  # torn by a full disk
                    if event := parse(json.loads(line)):
                        events.append(event)
        return sorted(events, key=lambda event: event.time)
