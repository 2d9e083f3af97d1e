"""How much of the optimizer ZeRO-3 offloads. The rest stays on the GPU, and is updated there."""

from autofit.knobs.base import Cost, Knob, Rule
from autofit.knobs.domains import Numbers

WHOLE = 100

KNOB = Knob(
    name="offload_percent",
    domain=Numbers(least=0, to_try=lambda problem: [25, 50, 75, WHOLE] if problem.on_cuda else [], memory=-1),
    default=WHOLE,
    cost=Cost(acts_at_load=True, speed_doubt=0.015),
    rules=(Rule(("offload_percent",), lambda c, p: c.number("offload_percent", WHOLE) > WHOLE, "100 is all of it"),),
    companions={"sharding": "zero3", "offload": "optimizer"},
    may_change_on_resume=False,
)
