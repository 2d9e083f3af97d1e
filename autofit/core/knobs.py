"""The knobs, and a Candidate: one value for each."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autofit.core.errors import UsageError, choices_hint

Value = int | str | None
Values = dict[str, Value]


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[str, ...] = ()  # none for a number
    changes_training: bool = False
    leaner: tuple[tuple[str, ...], ...] = ()  # chains of values from the most memory to the least
    acts_at_load: bool = False  # on the memory that loading and saving take
    changes_numerics: bool = False  # the gradients are computed by other code, and so must be compared
    speed_doubt: float = 0.03  # how far a value's effect on the speed may be from the predicted
    packages: Mapping[str, str] = field(default_factory=dict, hash=False)  # that a value needs

    def parse(self, text: str) -> int | str:
        word = text.strip().lower()
        if self.values:
            if word not in self.values:
                raise UsageError(f"{self.name} has no value {text!r}", choices_hint(word, self.values))
            return word
        if not (word.isascii() and word.isdigit() and len(word) < 10 and int(word) > 0):
            raise UsageError(f"{self.name} cannot be {text!r}", "give a whole number above 0.")
        return int(word)


def _ordered(name: str, *values: str, **more: Any) -> Knob:
    """One whose values go from the most memory to the least."""
    return Knob(name, values, leaner=(values,), **more)


_ZERO = ("zero1", "zero2", "zero3")
_BITSANDBYTES = {"8bit": "bitsandbytes", "4bit": "bitsandbytes"}
KNOBS = {
    knob.name: knob
    for knob in (
        Knob("micro_batch", speed_doubt=0.02),
        Knob("accumulation", speed_doubt=0),
        _ordered("checkpointing", "off", "on", "offload"),
        Knob(
            "sharding",
            ("none", *_ZERO, "fsdp_grad", "fsdp_full", "fsdp_hybrid"),
            leaner=(_ZERO, ("fsdp_grad", "fsdp_full"), ("fsdp_hybrid", "fsdp_full")),
            acts_at_load=True,
            changes_numerics=True,
            speed_doubt=0.015,
            packages=dict.fromkeys(_ZERO, "deepspeed"),
        ),
        _ordered("offload", "none", "optimizer", "full", acts_at_load=True, changes_numerics=True),
        _ordered("attention", "eager", "sdpa", "flash", changes_numerics=True, packages={"flash": "flash-attn"}),
        _ordered("fused_loss", "off", "on", changes_numerics=True, speed_doubt=0.04, packages={"on": "liger-kernel"}),
        _ordered("allocator", "default", "expandable", acts_at_load=True, speed_doubt=0),
        Knob("eval_batch", speed_doubt=0),
        _ordered(
            "quantization",
            *("none", "8bit", "4bit"),
            changes_training=True,
            acts_at_load=True,
            speed_doubt=0.08,
            packages=_BITSANDBYTES,
        ),
        Knob("cutoff", changes_training=True, speed_doubt=0.1),
        _ordered("optimizer", "own", "8bit", changes_training=True, packages=_BITSANDBYTES),
    )
}
SPLIT = ("micro_batch", "accumulation")
# Searched for speed, with the split.
FREE = tuple(knob.name for knob in KNOBS.values() if knob.values and not knob.changes_training)
OPTIONAL_PACKAGES = tuple(dict.fromkeys(name for knob in KNOBS.values() for name in knob.packages.values()))
_TRAINING = operator.attrgetter(*(knob.name for knob in KNOBS.values() if knob.changes_training))
_FIXED_BY_LAUNCH = operator.attrgetter(*(name for name in FREE if name != "checkpointing"))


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

    def replace(self, **changes: Any) -> Candidate:
        return Candidate(**{**vars(self), **changes})

    def as_dict(self) -> Values:
        return dict(vars(self))

    def changes_from(self, other: Candidate) -> Values:
        return {knob: value for knob, value in vars(self).items() if value != other[knob]}

    @property
    def update(self) -> int:
        """Samples in an update, on each rank."""
        return self.micro_batch * self.accumulation

    @property
    def engine(self) -> str:
        return "deepspeed" if self.sharding.startswith("zero") else "fsdp" if self.sharding != "none" else "ddp"

    @property
    def shards_weights(self) -> bool:
        return self.sharding == "zero3" or self.engine == "fsdp"

    @property
    def layout(self) -> tuple[Value, ...]:
        """The part that needs a new process. Candidates with the same layout can be measured in one launch."""
        return *_FIXED_BY_LAUNCH(self), self.checkpointing == "offload", *_TRAINING(self)

    @property
    def training(self) -> tuple[Value, ...]:
        """The part that changes what is learned."""
        return tuple(_TRAINING(self))

    @property
    def packages(self) -> set[str]:
        """The optional ones that it needs."""
        return {name for knob in KNOBS.values() if (name := knob.packages.get(str(self[knob.name])))}
