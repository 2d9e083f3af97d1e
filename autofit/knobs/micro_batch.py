"""The samples that one rank takes through the model at once."""

from autofit.knobs.base import Cost, Knob, Scope
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import NOT_A_SIZE, NOT_TRAINING, Spelling

_NAMES = (
    *("per_device_train_batch_size", "per_device_batch_size", "per_gpu_train_batch_size"),
    *("micro_batch_size", "micro_batch", "train_batch_size", "batch_size", "bs"),
)

KNOB = Knob(
    name="micro_batch",
    domain=Numbers(memory=1),
    scope=Scope.LOADED_MODEL,
    cost=Cost(speed_doubt=0.02),
    spellings=(Spelling(_NAMES),),
    likely_names=NOT_TRAINING + NOT_A_SIZE + r".*(batch|(^|_)m?bsz?(_|$))",
    variable="MICRO_BATCH",
)
