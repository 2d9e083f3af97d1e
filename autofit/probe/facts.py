"""What the probe finds out about a job. Its events carry these, and so do stored trials: a field is never renamed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # it only informs type checkers, and `typing` has it from Python 3.11
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Record:
    """Makes each subclass a frozen, keyword-only dataclass.

    They share these methods, since generating them for every class would slow the start of each process in a trial.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[object]]]
    _defaults: ClassVar[dict[str, object]]  # MISSING for a field that has none
    _factories: ClassVar[dict[str, Callable[[], object]]]
    _required: ClassVar[set[str]]

    def __init_subclass__(cls) -> None:
        dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        cls._defaults = {one.name: one.default for one in fields(cls)}
        cls._factories = {one.name: one.default_factory for one in fields(cls) if one.default_factory is not MISSING}
        cls._required = {name for name, default in cls._defaults.items() if default is MISSING} - cls._factories.keys()

    def __init__(self, **values: object) -> None:
        if not self._required <= values.keys() <= self._defaults.keys():
            raise TypeError(f"{type(self).__name__} has the fields {list(self._defaults)}, and got {list(values)}")
        vars(self).update(self._defaults, **values)
        for name in self._factories.keys() - values.keys():
            vars(self)[name] = self._factories[name]()

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"


class Flag(Record):
    """An option of the script's own argument parser."""

    names: tuple[str, ...]
    dest: str
    takes_value: bool = True
    const: bool | None = None  # what it sets when given alone
    default: int | None = None
    value: int | None = None
    text_is_true: bool = False  # argparse's type=bool reads any text but the empty one as true
    is_python: bool = False  # it is given as --name=value, and the value is read as Python


def python_flag(name: str, default: object) -> Flag:
    number = default if isinstance(default, int) else None  # a string could be a secret
    return Flag(names=(f"--{name}",), dest=name, default=number, value=number, is_python=True)


class TrainerFacts(Record):
    """The job's TrainingArguments."""

    fields: tuple[str, ...] = ()
    trainer_classes: tuple[str, ...] = ()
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
    save_strategy: str = "no"
    save_steps: float = 500
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    auto_find_batch_size: bool = False
    loss_type: str | list[str] | None = None
    seed: int = 42
    data_seed: int | None = None
    train_sampling_strategy: str | None = None
    dataloader_drop_last: bool = False
    average_tokens_across_devices: bool | None = None
    sums_tokens: bool = True  # the loss is a mean over the whole update, not over each micro-batch

    @property
    def saves_optimizer(self) -> bool:
        return self.save_strategy != "no" and not self.save_only_model


class ScriptFacts(Record):
    """What kind of loop the job has, and what that allows."""

    loop: str  # its `kind`
    feeds_itself: bool = False  # the probe gives it no batches, so a launch measures only the micro-batch that it has
    has_other_data: bool = False  # it goes on to train on data that was not scanned
    thaws_weights: bool = False  # a callback of Lightning's unfreezes some in a later epoch
    engine_where: str = ""  # file and line at which the script makes its engine
    engine_micro_batch: int | None = None  # as DeepSpeed's config has it
    optimizes_manually: bool = False  # Lightning then refuses to accumulate
    clips_by_norm: bool = False  # through Lightning, which refuses that under FSDP
    has_host_optimizer: bool = False  # DeepSpeed's own, which its offload asks for


class RankDevice(Record):
    """The device of one rank."""

    device: str
    world_size: int
    card: str = ""  # as the driver names the GPU
    capacity_bytes: int | None = None
    context_bytes: int = 0
    card_bytes: int | None = None
    capability: int = 0
    cap_by_variable: bool = False  # torch takes a memory cap from its allocator variable
    native_allocator: bool = True  # and not cudaMallocAsync


class ModelFacts(Record):
    """Counts are of weights, not bytes. A dimension is 0 where the model has no config that gives it."""

    name: str = ""
    provisional: bool = False  # seen before its weights were loaded or any were frozen
    parameters: int
    trainable: int
    quantizable: int = 0
    largest_layer: int = 0
    largest_tensor: int = 0
    trainable_bits: int = 32
    frozen_bits: int = 32
    layer_classes: tuple[str, ...] = ()
    expert_classes: tuple[str, ...] = ()
    hidden: int = 0
    layers: int = 0
    heads: int = 0
    intermediate: int = 0
    logits: int = 0  # for each token
    adapters: bool = False
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    batch_norm: bool = False
    placed_by_map: bool = False
    can_checkpoint: bool = True
    switches_checkpointing: bool = True  # by transformers' attribute, which a sweep can turn off and on
    can_offload_checkpoints: bool = False
    attentions: tuple[str, ...] = ()
    key_heads: int = 0
    attends_fully: bool = False  # in every layer, a token attends to all before it and to none after


class DataFacts(Record):
    rows: int | None  # None for a stream
    scanned: int
    whole: bool
    longest: int  # tokens; 0 without text
    sequences: int = 1  # for each sample: 2 in preference training
    lengths: tuple[tuple[int, ...], ...] = ()  # (tokens, rows), ascending
    is_text: bool = False  # a batch has one sequence of tokens for each sample, with labels of its shape, and no media
    width_multiple: int = 1  # every batch's width is a multiple of it
    needs_mask: bool = False  # causal attention alone would see padding, or another sample
    has_positions: bool = False  # the collator makes position_ids
    orders: tuple[str, ...] = ()  # digests of how the first epochs begin, where a seed alone decides that


class DataWait(Record):
    """The training waits for its loader."""

    share: float  # of the time
    workers: int  # that each rank had
    is_repeatable: bool  # other workers would make the same batches
    cores: int  # that a rank may run on
    rank_bytes: int  # of the host. A forked worker may come to copy them all


class OptimizerFacts(Record):
    rule: str
    state_bits: int | None = None  # None: as wide as the weights
    betas: tuple[float, ...] = ()
    eps: float | None = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    foreach: bool = False  # it makes a temporary as large as all of its state


class TrainingFacts(Record):
    """How the first update was really made."""

    optimizer: OptimizerFacts | None = None
    master_bits: int | None = None
    compute_dtype: str | None = None
    has_tf32: bool = False
    clipping: float = 0.0
    script_clipping: float = 0.0
    learning_rate: float | None = None  # as the schedule set it for the second update
    script_stepped: bool = True  # False: the engine updated before the script asked it to


CLIPPING = "gradient clipping"  # its key in a loop's settings


class LoopCourse(Record):
    """When a training loop would stop, and with what learning rates it would get there."""

    rates: dict[str, float] = field(default_factory=dict)  # the learning rate, by the number of updates before
    settings: dict[str, float] = field(default_factory=dict)  # of the optimizer, and the clipping
    batches: int | None = None  # in an update
    stop: int | None = None  # updates in all; None where epochs, time or the end of a stream decide
    stop_where: str = ""  # file and line
    stop_understood: bool = False


class NewShapes(Record):
    """What the first batch of a shape adds to a step."""

    seconds: float = 0.0
    count: int = 0  # of the shapes that a rank meets in an epoch; an estimate
    cause: str = ""  # the likely one
    never_repeat: bool = False  # then their cost could not be told from the speed
