"""A job as the search sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from autofit.core.facts import Facts
from autofit.core.knobs import Candidate
from autofit.core.options import Options

NO_GAIN = "no gain"


@dataclass(frozen=True)
class Constraint:
    """Values that the job's framework refuses together."""

    values: dict[str, tuple[str, ...]]  # by knob, or "engine"
    reason: str


@dataclass(frozen=True, kw_only=True)
class FixedKnob:
    """A knob that the script sets in its code."""

    knob: str
    where: str  # file and line
    change: str  # the one line that would let autofit set it
    gain: str = ""  # predicted


@dataclass(frozen=True, kw_only=True)
class JobConstraints:
    """What the job's command and files say, beyond the knobs."""

    fixed: dict[str, str] = field(default_factory=dict)  # "knob" or "knob=value" that cannot be written, and why
    in_code: tuple[FixedKnob, ...] = ()
    forbidden: tuple[Constraint, ...] = ()
    places_by_engine: bool = False  # it drops its device_map when the weights are sharded
    engine_owns_optimizer: bool = False  # a DeepSpeed config has an optimizer or scheduler block
    bucket_elements: int = 0  # that the job's own DeepSpeed config keeps for gradients, whatever the model
    sets_quantized_storage: bool = False
    saves_whole_weights_at: str | None = None  # file and line of saving code that sharded weights would break


@dataclass(frozen=True, kw_only=True)
class Problem:
    given: Candidate
    facts: Facts
    options: Options = field(default_factory=Options)
    constraints: JobConstraints = field(default_factory=JobConstraints)
    packages: dict[str, str] = field(default_factory=dict)  # installed in the job's environment, with versions
    host_bytes: int | None = None  # for all ranks of the node that has the least
    resumed: Candidate | None = None  # what wrote the checkpoints that the output folder holds

    @property
    def world_size(self) -> int:
        return self.facts.device.world_size if self.facts.device else 1

    @property
    def nodes(self) -> int:
        return self.facts.device.nodes if self.facts.device else 1

    @property
    def ranks_on_node(self) -> int:
        return math.ceil(self.world_size / self.nodes)

    @property
    def on_cuda(self) -> bool:
        return self.facts.device is not None and self.facts.device.device == "cuda"

    @property
    def global_batch(self) -> int:
        return self.options.global_batch or self.given.micro_batch * self.given.accumulation * self.world_size

    @property
    def budget_bytes(self) -> float:
        capacity = self.facts.device.capacity_bytes if self.facts.device else self.options.memory_limit_bytes
        return capacity * (1 - self.options.headroom) if capacity else float("inf")

    @property
    def lengths_differ(self) -> bool:
        data = self.facts.data
        return data is not None and (len(data.lengths) > 1 or not data.whole)

    @property
    def total_steps(self) -> int | None:
        trainer, data = self.facts.trainer, self.facts.data
        if trainer and trainer.max_steps > 0:
            return trainer.max_steps
        if trainer and data and data.rows:
            return math.ceil(trainer.num_train_epochs * math.ceil(data.rows / self.global_batch))
        return None

    def master_bits(self, candidate: Candidate) -> int:
        """The width of the weights that the optimizer updates."""
        mixed = self.facts.mixed_precision not in (None, "no")
        if candidate.engine == "deepspeed" or (candidate.engine == "fsdp" and mixed):
            return 32
        return self.facts.model.trainable_bits if self.facts.model else 32

    def split_matters(self) -> str | None:
        """Why the micro-batch is part of what this job learns, if it is known to be."""
        model, trainer = self.facts.model, self.facts.trainer
        if model and model.batch_norm:
            return "BatchNorm takes its statistics from each micro-batch"
        if trainer and "KTOTrainer" in trainer.trainer_classes:
            return "KTO estimates its KL term in each micro-batch"
        if trainer and any(name in str(trainer.loss_type) for name in ("aot", "bnpo")):
            return f"the {trainer.loss_type} loss compares the samples of a micro-batch"
        return None
