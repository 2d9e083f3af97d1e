"""How many updates a job makes, as far as that can be told without reading its data."""

import math
from typing import NamedTuple

from autofit.analysis.declared import Declared
from autofit.config.refs import whole_number
from autofit.core.facts import TrainerFacts
from autofit.frameworks.describing import Describer
from autofit.planning.plan_input import PlanInput

_STEPS = ("max_steps", "max_train_steps", "num_train_steps", "max_iters")
_EPOCHS = ("num_train_epochs", "num_epochs", "max_epochs", "epochs")


class Length(NamedTuple):
    updates: int
    source: str  # in words


def _describer(inputs: PlanInput) -> Describer | None:
    if inputs.job is None:
        return None
    opened = inputs.job.opened(inputs.problem.facts)
    return Describer(opened.script, Declared(inputs.job.code), inputs.job.code.text, opened.framework.uses_trainer)


def _epochs(describer: Describer | None) -> float | None:
    try:
        epochs = float(describer.value(*_EPOCHS)) if describer else 0.0
    except (TypeError, ValueError, OverflowError):  # it is not set, or by a reference such as ${epochs}
        return None
    return epochs if 0 < epochs < 1e9 else None


def of_job(inputs: PlanInput, steps: int | None, samples: int | None) -> Length | None:
    """`steps` and `samples` are the user's. As in Trainer, a job's limit on its steps beats its epochs."""
    if steps:
        return Length(steps, "as --steps says")
    describer = _describer(inputs)
    if describer and (own := whole_number(describer.value(*_STEPS))):
        return Length(own, "as the job's limit on its steps says")
    if not samples:
        return None
    stated = _epochs(describer)
    # A framework has its own default, and only a script that calls Trainer itself is sure to have Trainer's.
    calls_trainer = describer and describer.uses_trainer and inputs.job and inputs.job.script
    epochs = stated or (TrainerFacts.num_train_epochs if calls_trainer else 1)
    updates = math.ceil(epochs * math.ceil(samples / inputs.problem.global_batch))
    unsure = "" if stated else ", since no number of epochs was found"
    return Length(updates, f"for {samples:,} samples in {epochs:g} epoch{'s' * (epochs != 1)}{unsure}")
