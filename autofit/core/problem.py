"""A job as the search sees it."""

import math
from dataclasses import dataclass, field

from autofit.core.candidate import Candidate, Value
from autofit.core.facts import Facts, ModelFacts, TrainerFacts
from autofit.core.options import Options
from autofit.core.recovery import LateFailure
from autofit.core.topology import Topology

_UNKNOWN_MODEL = ModelFacts(parameters=0, trainable=0)
_NO_TRAINER = TrainerFacts()


@dataclass(frozen=True)
class Constraint:
    """A value that the job's framework cannot write, or values that it refuses together."""

    values: dict[str, tuple[str, ...]]  # by knob, or "engine"
    reason: str
    if_accumulating: bool = False  # it holds only for an accumulation above 1


@dataclass(frozen=True)
class Obstacle:
    """Why autofit cannot set a knob at all, and what the user can do about it."""

    cause: str
    next_step: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.next_step}"


@dataclass(frozen=True, kw_only=True)
class Gain:
    """What freeing a knob is predicted to bring. With no figure, it is only known that a lower value is leaner."""

    speedup: float | None = None  # where a config fits
    saved_bytes: float | None = None  # where none does
    is_enough: bool = False  # to fit
    partner: str | None = None  # a knob that must be freed with it


@dataclass(frozen=True, kw_only=True)
class FixedKnob:
    """A knob that the script sets in its code."""

    knob: str
    where: str  # file and line
    change: str  # the one line that would let autofit set it
    gain: str = ""  # predicted
    has_gain: bool = True
    left_out: tuple[str, ...] = ()  # the keys of a result's `left_out` that it is the reason for


@dataclass(frozen=True, kw_only=True)
class JobConstraints:
    """What the job's command and files say, beyond the knobs."""

    fixed: dict[str, Obstacle] = field(default_factory=dict)  # by knob
    in_code: tuple[FixedKnob, ...] = ()
    forbidden: tuple[Constraint, ...] = ()
    on_cpu: tuple[str, ...] = ()  # knobs that usually need a GPU, and that this job can change without one
    places_by_engine: bool = False  # it drops its device_map when the weights are sharded
    engine_owns_optimizer: bool = False  # a DeepSpeed config has an optimizer or scheduler block
    bucket_elements: int = 0  # that the job's own DeepSpeed config keeps for gradients, whatever the model
    sets_quantized_storage: bool = False
    pads_on_request: bool = False  # to a multiple that autofit can set, or to the one that a split sequence needs
    adds_positions: bool = False  # to its batches, under Ulysses
    has_own_savings: bool = False  # a chunked loss and selective checkpointing, which Trainer alone lacks
    has_own_ring: bool = False  # Axolotl's: it is made of flash attention, and counts tokens in each micro-batch alone
    saves_whole_weights_at: str | None = None  # file and line of saving code that sharded weights would break


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The job's own config, what launches have shown of it, and all that limits the search."""

    given: Candidate
    facts: Facts
    options: Options = field(default_factory=Options)
    constraints: JobConstraints = field(default_factory=JobConstraints)
    packages: dict[str, str] = field(default_factory=dict)  # installed in the job's environment, with versions
    host_bytes: int | None = None  # for all ranks of the node that has the least
    resumed: Candidate | None = None  # what wrote the checkpoints that the output folder holds
    resumes_own_optimizer: bool = False  # those have the state of the script's own, which an offload must then keep
    late_failures: tuple[LateFailure, ...] = ()
    only: dict[str, tuple[Value, ...]] | None = None  # in a recovery: the values to which some knobs are held

    @property
    def topology(self) -> Topology:
        return self.facts.topology

    @property
    def model(self) -> ModelFacts:
        """An empty one until a launch has seen the model."""
        return self.facts.model or _UNKNOWN_MODEL

    @property
    def trainer(self) -> TrainerFacts:
        """Trainer's defaults, for a job that has none."""
        return self.facts.trainer or _NO_TRAINER

    @property
    def uses_adam(self) -> bool:
        optimizer = self.facts.own_optimizer
        return optimizer.rule in ("adam", "adamw") if optimizer else "adam" in self.trainer.optim

    @property
    def on_cuda(self) -> bool:
        return self.facts.device is not None and self.facts.device.device == "cuda"

    @property
    def global_batch(self) -> int:
        return self.options.global_batch or self.topology.batch_of(self.given)

    @property
    def budget_bytes(self) -> float:
        capacity = self.facts.device.capacity_bytes if self.facts.device else self.options.memory_limit_bytes
        return capacity * (1 - self.options.headroom) if capacity else float("inf")

    @property
    def lengths_differ(self) -> bool:
        data = self.facts.data
        return data is not None and (len(data.lengths) > 1 or not data.whole)

    @property
    def longest_tokens(self) -> int:
        """Of a sample, as far as that is known."""
        data = self.facts.data
        return data.longest if data and data.whole else self.given.cutoff or (data.longest if data else 0)

    @property
    def total_steps(self) -> int | None:
        data = self.facts.data
        if self.trainer.max_steps > 0:
            return self.trainer.max_steps
        if self.facts.trainer and data and data.rows:
            return math.ceil(self.trainer.num_train_epochs * math.ceil(data.rows / self.global_batch))
        return None

    @property
    def has_one_epoch(self) -> bool:
        """At most. False where that is not known."""
        data = self.facts.data
        if not (data and data.rows and self.total_steps) or self.facts.length_is_stale:
            return False
        return self.total_steps <= math.ceil(data.rows / self.global_batch)

    def ring_reweights(self, candidate: Candidate) -> bool:
        """Whether its sequences are split otherwise than the job's, by a ring that changes the training."""
        return self.constraints.has_own_ring and candidate["sequence_split"] != self.given["sequence_split"]

    def split_matters(self) -> str | None:
        """Why the micro-batch is part of what this job learns, if it is known to be."""
        if self.model.batch_norm:
            return "BatchNorm takes its statistics from each micro-batch"
        if "KTOTrainer" in self.trainer.trainer_classes:
            return "KTO estimates its KL term in each micro-batch"
        if any(name in str(self.trainer.loss_type) for name in ("aot", "bnpo")):
            return f"the {self.trainer.loss_type} loss compares the samples of a micro-batch"
        return None
