"""The job's own optimizer, or Adam with its state in 8 bits."""

import math

from autofit.knobs.base import Effect, Harm, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import Spelling

# As Trainer names them.
EIGHT_BIT = {"paged_adamw_32bit": "paged_adamw_8bit"}
EIGHT_BIT_DEFAULT = "adamw_bnb_8bit"
FULL_WIDTH = "adamw_torch"
_COST = "optimizer 8bit keeps Adam's moments in 8 bits, which makes each update a little less exact"
_SAVED_BYTES = 6  # for each weight at most: each of Adam's two moments shrinks from four bytes to one

KNOB = Knob(
    name="optimizer",
    domain=Choices("own", "8bit"),
    effect=Effect.TRAINING,
    harm=Harm(rank=10, describe=lambda *_: _COST),
    packages={"8bit": "bitsandbytes"},
    rules=(
        Rule(("optimizer",), lambda c, p: c.optimizer == "8bit" and not p.uses_adam, "the job's optimizer is not Adam"),
        Rule(
            ("optimizer",),
            lambda c, p: (
                c.optimizer == "8bit" and 0 < _SAVED_BYTES * p.model.trainable < p.budget_bytes / 100 < math.inf
            ),
            "it would free under 1% of the memory",
            advisory=True,
        ),
        Rule(("optimizer",), lambda c, p: c.optimizer == "own", "the job's own optimizer is 8-bit"),
    ),
    spellings=(
        Spelling(("optim",), {"8bit": EIGHT_BIT_DEFAULT}),
        Spelling(("use_8bit_adam", "use_8bit_optimizer"), {"8bit": True}),
    ),
)
