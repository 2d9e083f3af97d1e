"""Whether activations are recomputed in the backward pass, and whether what is kept for that waits on the host."""

from autofit.knobs.base import Knob, Rule, Scope
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import SWITCH, Spelling

_NAMES = (
    *("activation_checkpointing", "gradient_checkpointing", "use_gradient_checkpointing"),
    *("grad_checkpointing", "grad_ckpt"),
)

KNOB = Knob(
    name="checkpointing",
    domain=Choices("off", "on", "offload"),
    scope=Scope.LOADED_MODEL,
    needs_process=("offload",),
    needs_gpu=("offload",),
    rules=(
        Rule(
            ("checkpointing",),
            lambda c, p: c.checkpointing != "off" and not p.model.can_checkpoint,
            "the model does not support checkpointing",
        ),
    ),
    spellings=(
        Spelling(_NAMES, SWITCH, advised="gradient_checkpointing"),
        Spelling(("disable_gradient_checkpointing", "no_gradient_checkpointing"), {"off": True, "on": False}),
    ),
    likely_names=r"(?!no_|disable).*((grad|activ).*(ckpt|checkpoint(ing)?)|recompute|remat|(^|_)gc)$",
    variable="GRADIENT_CHECKPOINTING",
)
