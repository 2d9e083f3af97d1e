"""The batch size in evaluation. It is lowered only after evaluation has run out of memory."""

from autofit.knobs.base import Cost, Knob, Scope
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import NOT_A_SIZE, Spelling

KNOB = Knob(
    name="eval_batch",
    domain=Numbers(),
    scope=Scope.LOADED_MODEL,
    cost=Cost(speed_doubt=0),
    spellings=(Spelling(("per_device_eval_batch_size", "eval_batch_size", "val_batch_size")),),
    likely_names=NOT_A_SIZE + r"(?!.*gen).*((eval|val|valid|dev)_.*(batch|bsz?$)|(batch.*|bsz?)_(eval|val)$)",
    variable="EVAL_BATCH_SIZE",
)
