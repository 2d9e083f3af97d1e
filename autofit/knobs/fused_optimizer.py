"""Whether AdamW updates all weights in one kernel, which is faster and needs no temporary of their size."""

from autofit.knobs.base import Cost, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import Spelling

NAMES = {"off": "adamw_torch", "on": "adamw_torch_fused"}  # as Trainer has them

KNOB = Knob(
    name="fused_optimizer",
    domain=Choices("off", "on"),
    cost=Cost(speed_doubt=0.005),
    needs_gpu=("off", "on"),
    rules=(
        Rule(
            ("fused_optimizer",),
            lambda c, p: p.facts.trainer is None or p.trainer.optim not in NAMES.values(),
            "the job does not have Trainer make torch's AdamW",
        ),
        Rule(
            ("fused_optimizer",),
            lambda c, p: p.constraints.engine_owns_optimizer,
            "the optimizer comes from the DeepSpeed config",
        ),
        Rule(
            ("fused_optimizer", "offload", "optimizer"),
            lambda c, p: (
                c["fused_optimizer"] != p.given["fused_optimizer"] and (c.offload != "none" or c.optimizer != "own")
            ),
            "it is for torch's AdamW on the GPU",
        ),
        Rule(
            ("fused_optimizer",),
            lambda c, p: c["fused_optimizer"] == "off",
            "it is neither faster nor leaner than the job's own",
            advisory=True,
        ),
    ),
    companions={"offload": "none"},
    may_change_on_resume=False,
    spellings=(Spelling(("optim",), NAMES),),
)
