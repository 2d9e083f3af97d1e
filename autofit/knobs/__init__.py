"""The settings that autofit tunes, one file each, and the list of them.

A knob's file has all that is known of it without an engine or a framework: see `base.Knob`. The search, `--pin`, the
guards, `plan`, `doctor` and the report work from that. CONTRIBUTING.md shows how to add one.
"""

import functools
import importlib

from autofit.core.candidate import Candidate, Value
from autofit.core.errors import UsageError, choices_hint
from autofit.knobs.base import Effect, Knob

_FILES = (
    "micro_batch",
    "accumulation",
    "checkpointing",
    "sharding",
    "offload",
    "offload_percent",
    "sequence_split",
    "attention",
    "padding",
    "fused_loss",
    "fused_optimizer",
    "workers",
    "allocator",
    "eval_batch",
    "quantization",
    "cutoff",
    "optimizer",
    "ulysses_split",
)
KNOBS: dict[str, Knob] = {name: importlib.import_module(f"autofit.knobs.{name}").KNOB for name in _FILES}

SPLIT = ("micro_batch", "accumulation")  # their product stays as it is
OPTIONAL_PACKAGES = tuple(dict.fromkeys(name for knob in KNOBS.values() for name in knob.packages.values()))


def knob_named(text: str) -> Knob:
    name = text.strip().lower().replace("-", "_")
    if name not in KNOBS:
        raise UsageError(f"there is no knob named {text!r}", choices_hint(name, KNOBS))
    return KNOBS[name]


@functools.cache
def layout_of(candidate: Candidate) -> tuple[Value, ...]:
    """The values that need a new process. Candidates with the same layout can be measured in one launch."""
    return tuple(knob.fixed_by_launch(candidate[knob.name]) for knob in KNOBS.values())


def training_of(candidate: Candidate) -> tuple[Value, ...]:
    """The values that change what is learned."""
    return tuple(candidate[knob.name] for knob in KNOBS.values() if knob.changes_training)


def numerics_of(candidate: Candidate) -> tuple[Value, ...]:
    """The values that choose the code that computes the gradients."""
    return tuple(candidate[knob.name] for knob in KNOBS.values() if knob.effect is Effect.NUMERICS)


def computes_otherwise(candidate: Candidate, other: Candidate) -> bool:
    """Whether other code computes its gradients."""
    return numerics_of(candidate) != numerics_of(other) or candidate.checkpointing != other.checkpointing


def batches_of(candidate: Candidate) -> tuple[Value, ...]:
    """The values that decide what a rank's model is given of the same samples."""
    return tuple(candidate[knob.name] for knob in KNOBS.values() if knob.changes_batches)


def deals_otherwise(candidate: Candidate, other: Candidate) -> bool:
    """Whether an update's samples fall into other batches, which must be checked for the job's length."""
    return candidate.micro_batch != other.micro_batch or batches_of(candidate) != batches_of(other)


def packages_for(candidate: Candidate) -> set[str]:
    """The optional packages that it needs."""
    return {name for knob in KNOBS.values() for value, name in knob.packages.items() if candidate[knob.name] == value}
