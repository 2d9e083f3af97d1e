"""What an engine keeps on the host: the optimizer's state, or the weights as well. `engines` has its rules."""

from autofit.knobs.base import Cost, Effect, Knob
from autofit.knobs.domains import Choices

_VALUES = ("none", "optimizer", "full")

KNOB = Knob(
    name="offload",
    domain=Choices(*_VALUES),
    effect=Effect.NUMERICS,
    cost=Cost(acts_at_load=True),
    needs_gpu=_VALUES,
)
