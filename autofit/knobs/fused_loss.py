"""A loss that never holds the 32-bit logits of all tokens at once: Liger's, or the framework's own `chunked` one."""

from autofit.knobs.base import Cost, Effect, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import SWITCH, Spelling

KNOB = Knob(
    name="fused_loss",
    domain=Choices("off", "chunked", "on", leaner=(("off", "chunked"), ("off", "on"))),
    default="off",
    effect=Effect.NUMERICS,
    cost=Cost(speed_doubt=0.04),
    packages={"on": "liger-kernel"},
    needs_gpu=("off", "on"),
    rules=(
        Rule(
            ("fused_loss",), lambda c, p: c.fused_loss != "off" and not p.model.logits, "the model has no token logits"
        ),
        Rule(
            ("fused_loss",),
            lambda c, p: c.fused_loss == "off",
            "it is neither faster nor leaner than the job's own",
            advisory=True,
        ),
        Rule(
            ("fused_loss",),
            lambda c, p: c.fused_loss == "chunked" and not p.constraints.has_own_savings,
            "only TRL and Axolotl have it",
            advisory=True,
        ),
    ),
    spellings=(Spelling(("use_liger_kernel", "use_liger", "enable_liger_kernel"), SWITCH),),
    variable="USE_LIGER_KERNEL",
)
