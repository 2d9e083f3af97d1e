"""What only a launch can tell. Any part is None if the launch failed before it got there."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from autofit.core.candidate import Values
from autofit.core.topology import Topology


@dataclass(frozen=True, kw_only=True)
class Flag:
    """An option of the script's own argument parser."""

    names: tuple[str, ...]
    dest: str
    takes_value: bool = True
    const: bool | None = None  # what it sets when given alone
    default: int | None = None
    value: int | None = None
    text_is_true: bool = False  # argparse's type=bool


@dataclass(frozen=True, kw_only=True)
class TrainerFacts:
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
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    auto_find_batch_size: bool = False
    loss_type: str | list[str] | None = None
    sums_tokens: bool = True  # the loss is a mean over the whole update, not over each micro-batch

    @property
    def saves_optimizer(self) -> bool:
        return self.save_strategy != "no" and not self.save_only_model


@dataclass(frozen=True, kw_only=True)
class DeviceFacts:
    device: str
    world_size: int
    capacity_bytes: int | None = None  # of the tightest rank
    context_bytes: int = 0
    card_bytes: int | None = None
    capability: int = 0
    cap_by_variable: bool = False  # torch takes a memory cap from its allocator variable
    native_allocator: bool = True  # and not cudaMallocAsync
    nodes: int = 1
    uneven: bool = False  # the launchers start different numbers of ranks


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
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
    can_offload_checkpoints: bool = False
    attentions: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    rows: int | None  # None for a stream
    scanned: int
    whole: bool
    longest: int  # tokens; 0 without text
    sequences: int = 1  # for each sample: 2 in preference training
    lengths: tuple[tuple[int, ...], ...] = ()  # (tokens, rows), ascending


@dataclass(frozen=True, kw_only=True)
class OptimizerFacts:
    rule: str
    state_bits: int | None = None  # None: as wide as the weights
    betas: tuple[float, ...] = ()
    eps: float | None = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    foreach: bool = False  # it makes a temporary as large as all of its state


@dataclass(frozen=True, kw_only=True)
class TrainingFacts:
    """How the first update was really made."""

    optimizer: OptimizerFacts | None = None
    master_bits: int | None = None
    compute_dtype: str | None = None
    clipping: float = 0.0
    script_clipping: float = 0.0
    learning_rate: float | None = None  # as the schedule set it for the second update
    script_stepped: bool = True  # False: the engine updated before the script asked it to


@dataclass(frozen=True, kw_only=True)
class Gradient:
    """The first update's loss and gradient norm, on samples that are the same in every launch."""

    loss: float
    norm: float
    weights: tuple[float, ...]  # a few starting values


@dataclass(frozen=True, kw_only=True)
class LoopFacts:
    """What a training loop was seen to do under one split of its batch."""

    rates: dict[str, float] = field(default_factory=dict)  # the learning rate, by the number of updates before
    settings: dict[str, float] = field(default_factory=dict)  # of the optimizer, and the clipping
    batches: int | None = None  # in an update
    stop: int | None = None  # updates in all; None where epochs, time or the end of a stream decide
    stop_where: str = ""  # file and line
    stop_understood: bool = False
    # Of one update on distinct samples:
    gradient: Gradient | None = None
    samples: str = ""  # digest
    shortened: bool = False
    unevenness: float = 0.0  # by which a mean over each micro-batch may weigh one above another
    random: bool = False
    blank: bool = False  # the model gave only zeros and got no gradient, so it learns nothing under any split


@dataclass(frozen=True, kw_only=True)
class Facts:
    knobs: Values = field(default_factory=dict)  # in force
    flags: tuple[Flag, ...] = ()
    keys: dict[str, int | None] = field(default_factory=dict)  # that its config parser takes, with their defaults
    overrides: dict[str, int | None] = field(default_factory=dict)  # Hydra's dotted keys, with their values
    trainer: TrainerFacts | None = None
    device: DeviceFacts | None = None
    model: ModelFacts | None = None
    data: DataFacts | None = None
    mixed_precision: str | None = None
    accelerator_accumulation: int | None = None
    engine_clipping: float | str | None = None  # in the DeepSpeed config, if there is one
    fsdp_version: int | None = None
    own_optimizer: OptimizerFacts | None = None  # as the script made it, before an engine could replace it
    training: TrainingFacts | None = None
    sources: tuple[str, ...] = ()  # the project's own modules that it imports
    output_follows_config: bool = False  # it takes a relative output path from its config's folder
    length_is_stale: bool = False  # the job has since been given another number of steps

    @property
    def topology(self) -> Topology:
        return Topology(ranks=self.device.world_size, nodes=self.device.nodes) if self.device else Topology()

    def without_lengths(self) -> Facts:
        return dataclasses.replace(self, data=self.data and dataclasses.replace(self.data, lengths=()))

    def completed_by(self, later: Facts, same_data: bool) -> Facts:
        """Adds what a later launch saw of the job itself, where this one failed too early to see it."""
        model = later.model if later.model and (not self.model or self.model.provisional) else self.model
        return dataclasses.replace(
            self,
            trainer=self.trainer or later.trainer,
            device=self.device or later.device,
            model=model,
            data=self.data or (later.data if same_data else None),
            mixed_precision=self.mixed_precision or later.mixed_precision,
            own_optimizer=self.own_optimizer or later.own_optimizer,
            training=self.training or (later.training and TrainingFacts(clipping=later.training.script_clipping)),
            sources=tuple(sorted({*self.sources, *later.sources})),
            output_follows_config=self.output_follows_config or later.output_follows_config,
        )

    @property
    def clipping(self) -> float | None:
        """The job's own limit on the gradient norm: 0 for none, and None while no launch has shown it."""
        if self.training and self.training.optimizer:
            return self.training.clipping
        if isinstance(self.engine_clipping, (int, float)):
            return self.engine_clipping
        if self.trainer:
            return self.trainer.max_grad_norm or 0.0
        if self.engine_clipping == "auto":
            return 1.0  # accelerate's default
        return self.training.clipping if self.training else None

    @property
    def compute_bits(self) -> int:
        if self.mixed_precision not in (None, "no") or (self.trainer and (self.trainer.bf16 or self.trainer.fp16)):
            return 16
        return self.model.frozen_bits if self.model else 32
