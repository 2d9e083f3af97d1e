"""The micro-batches in one update. It follows the micro-batch, so that the global batch stays."""

from autofit.knobs.base import Cost, Knob, Scope
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import NOT_TRAINING, Spelling

_NAMES = (
    *("gradient_accumulation_steps", "gradient_accumulation", "gradient_accumulate_every", "grad_accum"),
    *("grad_accum_steps", "grad_accumulation_steps", "accumulation_steps", "accum_steps", "accumulation"),
    "accumulate_grad_batches",
)

KNOB = Knob(
    name="accumulation",
    domain=Numbers(),
    scope=Scope.LOADED_MODEL,
    cost=Cost(speed_doubt=0),
    spellings=(Spelling(_NAMES),),
    likely_names=NOT_TRAINING + r".*(accum|(^|_)(gas|ga|acc_steps|grad_acc)$)",
    variable="ACCUMULATION",
)
