"""Liger's loss, which never holds the logits of all tokens at once."""

from autofit.knobs.base import Cost, Effect, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import SWITCH, Spelling

KNOB = Knob(
    name="fused_loss",
    domain=Choices("off", "on"),
    effect=Effect.NUMERICS,
    cost=Cost(speed_doubt=0.04),
    packages={"on": "liger-kernel"},
    needs_gpu=("off", "on"),
    rules=(
        Rule(
            ("fused_loss",), lambda c, p: c.fused_loss == "on" and not p.model.logits, "the model has no token logits"
        ),
        Rule(
            ("fused_loss",),
            lambda c, p: c.fused_loss == "off",
            "it is neither faster nor leaner than the job's own",
            advisory=True,
        ),
    ),
    spellings=(Spelling(("use_liger_kernel", "use_liger", "enable_liger_kernel"), SWITCH),),
    variable="USE_LIGER_KERNEL",
)
