"""Which activations are recomputed in the backward pass, and whether what is kept for that waits on the host.

`every_N` checkpoints one layer in N. `selective` checkpoints all, but keeps attention's output.
"""

from collections.abc import Sequence

from autofit.core.candidate import Value
from autofit.core.problem import Problem
from autofit.knobs.base import Knob, Rule, Scope
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import SWITCH, Spelling

PARTIAL = ("every_8", "every_6", "every_4", "every_3", "every_2")

_NAMES = (
    *("activation_checkpointing", "gradient_checkpointing", "use_gradient_checkpointing"),
    *("grad_checkpointing", "grad_ckpt"),
)


def one_layer_in(value: Value) -> int:
    """1 for any value but a partial one."""
    return int(str(value).removeprefix("every_")) if str(value).startswith("every_") else 1


class _Amounts(Choices):
    def to_search(self, own: Value, problem: Problem) -> Sequence[Value]:
        """A job may checkpoint fewer layers than any value here does."""
        return list(dict.fromkeys([*self.values, own]))


KNOB = Knob(
    name="checkpointing",
    domain=_Amounts(
        *("off", *PARTIAL, "selective", "on", "offload"),
        leaner=(("off", *PARTIAL, "on", "offload"), ("off", "selective", "on", "offload")),
    ),
    scope=Scope.LOADED_MODEL,
    needs_process=("selective", "offload"),
    needs_gpu=("offload",),
    rules=(
        Rule(
            ("checkpointing",),
            lambda c, p: c.checkpointing != "off" and not p.model.can_checkpoint,
            "the model does not support checkpointing",
        ),
        Rule(
            ("checkpointing",),
            lambda c, p: c.checkpointing in PARTIAL and p.model.layers < 2 * one_layer_in(c.checkpointing),
            "the model has too few layers",
        ),
        Rule(
            ("checkpointing",),
            lambda c, p: c.checkpointing == "selective" and not p.constraints.has_own_savings,
            "only TRL and Axolotl have it",
            advisory=True,
        ),
    ),
    spellings=(
        Spelling(_NAMES, SWITCH, advised="gradient_checkpointing"),
        Spelling(("disable_gradient_checkpointing", "no_gradient_checkpointing"), {"off": True, "on": False}),
    ),
    likely_names=r"(?!no_|disable).*((grad|activ).*(ckpt|checkpoint(ing)?)|recompute|remat|(^|_)gc)$",
    variable="GRADIENT_CHECKPOINTING",
)
