"""The knobs, and a Candidate: one value for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from autofit.core.errors import UsageError, choices_hint

Value = int | str | None
Values = dict[str, Value]


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[str, ...] = ()  # none for a number
    changes_training: bool = False

    def parse(self, text: str) -> int | str:
        word = text.strip().lower()
        if self.values:
            if word not in self.values:
                raise UsageError(f"{self.name} has no value {text!r}", choices_hint(word, self.values))
            return word
        if not (word.isascii() and word.isdigit() and len(word) < 10 and int(word) > 0):
            raise UsageError(f"{self.name} cannot be {text!r}", "give a whole number above 0.")
        return int(word)


KNOBS = {
    knob.name: knob
    for knob in (
        Knob("micro_batch"),
        Knob("accumulation"),
        Knob("checkpointing", ("off", "on", "offload")),
        Knob("sharding", ("none", "zero1", "zero2", "zero3", "fsdp_grad", "fsdp_full", "fsdp_hybrid")),
        Knob("offload", ("none", "optimizer", "full")),
        Knob("attention", ("eager", "sdpa", "flash")),
        Knob("fused_loss", ("off", "on")),
        Knob("allocator", ("default", "expandable")),
        Knob("eval_batch"),
        Knob("quantization", ("none", "8bit", "4bit"), changes_training=True),
        Knob("cutoff", changes_training=True),
        Knob("optimizer", ("own", "8bit"), changes_training=True),
    )
}
SPLIT = ("micro_batch", "accumulation")


def knob_named(text: str) -> Knob:
    name = text.strip().lower().replace("-", "_")
    if name not in KNOBS:
        raise UsageError(f"there is no knob named {text!r}", choices_hint(name, KNOBS))
    return KNOBS[name]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """None stands for a knob that the job does not have, such as the cutoff of an image classifier."""

    micro_batch: int
    accumulation: int
    checkpointing: str = "off"
    sharding: str = "none"
    offload: str = "none"
    attention: str | None = None
    fused_loss: str = "off"
    allocator: str = "default"
    eval_batch: int | None = None
    quantization: str = "none"
    cutoff: int | None = None
    optimizer: str = "own"

    def __getitem__(self, knob: str) -> Value:
        value: Value = getattr(self, knob)
        return value

    def but(self, **changes: Any) -> Candidate:
        return Candidate(**{**vars(self), **changes})

    def as_dict(self) -> Values:
        return dict(vars(self))

    def changes_from(self, other: Candidate) -> Values:
        return {knob: value for knob, value in vars(self).items() if value != other[knob]}

    @property
    def engine(self) -> str:
        return "deepspeed" if self.sharding.startswith("zero") else "fsdp" if self.sharding != "none" else "ddp"

    @property
    def shards_weights(self) -> bool:
        return self.sharding == "zero3" or self.engine == "fsdp"

    @property
    def layout(self) -> tuple[Value, ...]:
        """The part that needs a new process. Candidates with the same layout can be measured in one launch."""
        return (
            self.sharding,
            self.offload,
            self.attention,
            self.fused_loss,
            self.allocator,
            self.checkpointing == "offload",
            *self.training,
        )

    @property
    def training(self) -> tuple[Value, ...]:
        """The part that changes what is learned."""
        return self.optimizer, self.quantization, self.cutoff
