"""What only a launch can tell. Any part is None if the launch failed before it got there."""

from __future__ import annotations

from dataclasses import field, replace

from autofit.core.candidate import Values
from autofit.core.topology import Topology
from autofit.probe.facts import DataFacts as DataFacts
from autofit.probe.facts import DataWait as DataWait
from autofit.probe.facts import Flag as Flag
from autofit.probe.facts import LoopCourse, RankDevice, Record
from autofit.probe.facts import ModelFacts as ModelFacts
from autofit.probe.facts import OptimizerFacts as OptimizerFacts
from autofit.probe.facts import ScriptFacts as ScriptFacts
from autofit.probe.facts import TrainerFacts as TrainerFacts
from autofit.probe.facts import TrainingFacts as TrainingFacts

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")


class DeviceFacts(RankDevice):
    """The device of the rank with the least memory, and how the ranks are placed. `card` is empty if theirs differ."""

    nodes: int = 1
    uneven: bool = False  # the launchers start different numbers of ranks


class Gradient(Record):
    """The first update's loss and gradient norm, on samples that are the same in every launch."""

    loss: float
    norm: float
    weights: tuple[float, ...]  # a few starting values


class LoopFacts(LoopCourse):
    """A training loop's course under one split of its batch, and what one update on distinct samples showed."""

    gradient: Gradient | None = None
    samples: str = ""  # digest
    shortened: bool = False
    unevenness: float = 0.0  # by which a mean over each micro-batch may weigh one above another
    random: bool = False
    blank: bool = False  # the model gave only zeros and got no gradient, so it learns nothing under any split
    uneven_gradient: Gradient | None = None  # on samples of unequal length
    uneven_samples: str = ""  # digest


def _of_the_script(training: TrainingFacts) -> TrainingFacts:
    """What holds under any config."""
    return TrainingFacts(clipping=training.script_clipping, has_tf32=training.has_tf32)


class Facts(Record):
    knobs: Values = field(default_factory=dict)  # in force
    flags: tuple[Flag, ...] = ()
    keys: dict[str, int | None] = field(default_factory=dict)  # that its config parser takes, with their defaults
    overrides: dict[str, int | None] = field(default_factory=dict)  # Hydra's dotted keys, with their values
    trainer: TrainerFacts | None = None
    script: ScriptFacts | None = None
    device: DeviceFacts | None = None
    model: ModelFacts | None = None
    data: DataFacts | None = None
    data_wait: DataWait | None = None
    sees_neighbour: bool = False  # a sample of a flattened batch attends to the one before it
    mixed_precision: str | None = None
    accelerator_accumulation: int | None = None
    engine_clipping: float | str | None = None  # in the DeepSpeed config, if there is one
    fsdp_version: int | None = None
    own_optimizer: OptimizerFacts | None = None  # as the script made it, before an engine could replace it
    training: TrainingFacts | None = None
    sources: tuple[str, ...] = ()  # the project's own modules that it imports
    output_follows_config: bool = False  # it takes a relative output path from its config's folder
    beside_config: tuple[str, ...] = ()  # what it reads in its config's folder, though no setting names it
    saved_files: tuple[str, ...] = ()  # a few that it wrote and that look like checkpoints
    has_ended: bool = False  # the script ran to its last line
    open_connections: str = ""  # those that could still reach a server while it did
    length_is_stale: bool = False  # the job has since been given another number of steps

    @property
    def topology(self) -> Topology:
        return Topology(ranks=self.device.world_size, nodes=self.device.nodes) if self.device else Topology()

    @property
    def feeds_itself(self) -> bool:
        return self.script is not None and self.script.feeds_itself

    def without_lengths(self) -> Facts:
        return replace(self, data=self.data and replace(self.data, lengths=()))

    def completed_by(self, later: Facts, same_data: bool) -> Facts:
        """Adds what a later launch saw of the job itself, where this one failed too early to see it."""
        model = later.model if later.model and (not self.model or self.model.provisional) else self.model
        return replace(
            self,
            trainer=self.trainer or later.trainer,
            script=self.script if self.data else later.script or self.script,
            device=self.device or later.device,
            model=model,
            data=self.data or (later.data if same_data else None),
            data_wait=self.data_wait or later.data_wait,
            mixed_precision=self.mixed_precision or later.mixed_precision,
            own_optimizer=self.own_optimizer or later.own_optimizer,
            training=self.training or (later.training and _of_the_script(later.training)),
            sources=tuple(sorted({*self.sources, *later.sources})),
            beside_config=tuple(sorted({*self.beside_config, *later.beside_config})),
            saved_files=self.saved_files or later.saved_files,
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
