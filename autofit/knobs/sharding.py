"""How weights, gradients and optimizer state are divided among the ranks. Each value belongs to one of `engines`."""

from autofit.knobs.base import Cost, Effect, Knob
from autofit.knobs.domains import Choices

_ZERO = ("zero1", "zero2", "zero3")
_VALUES = ("none", *_ZERO, "fsdp_grad", "fsdp_full", "fsdp_hybrid")

KNOB = Knob(
    name="sharding",
    domain=Choices(*_VALUES, leaner=(_ZERO, ("fsdp_grad", "fsdp_full"), ("fsdp_hybrid", "fsdp_full"))),
    effect=Effect.NUMERICS,
    cost=Cost(acts_at_load=True, speed_doubt=0.015),
    packages=dict.fromkeys(_ZERO, "deepspeed"),
    needs_gpu=_VALUES,
)
