"""Whether torch's CUDA allocator has expandable segments, and the variable that configures it."""

import re
from collections.abc import Mapping

from autofit.knobs.base import Cost, Knob, Rule
from autofit.knobs.domains import Choices

KNOB = Knob(
    name="allocator",
    domain=Choices("default", "expandable"),
    cost=Cost(acts_at_load=True, speed_doubt=0),
    needs_gpu=("default", "expandable"),
    rules=(
        Rule(
            ("allocator",),
            lambda c, p: p.facts.device and not p.facts.device.native_allocator,
            "the job's backend:cudaMallocAsync has no segments to expand",
        ),
        Rule(
            ("allocator",),
            lambda c, p: c.allocator == "default",
            "it is no faster than the job's own expandable segments, and fragments more",
            advisory=True,
        ),
    ),
)
# torch reads only the first of these that is set, and old versions know only the first.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _variable(environment: Mapping[str, str]) -> str:
    return next((name for name in VARIABLES if environment.get(name)), VARIABLES[0])


def read(environment: Mapping[str, str]) -> str:
    expandable = re.search(r"expandable_segments\s*:\s*True", environment.get(_variable(environment), ""))
    return "expandable" if expandable else "default"


def set_option(environment: dict[str, str], option: str, value: str) -> None:
    """Adds to the user's own options."""
    name = _variable(environment)
    text, count = re.subn(rf"\b{option}\s*:[^,]*", f"{option}:{value}", environment.get(name, ""))
    environment[name] = text if count else ",".join(filter(None, [text.rstrip(", "), f"{option}:{value}"]))


def cap(environment: dict[str, str], fraction: float) -> None:
    set_option(environment, "per_process_memory_fraction", f"{fraction:.4f}")
