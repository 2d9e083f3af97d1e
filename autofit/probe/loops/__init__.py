"""The kinds of training loop that the probe can drive. Only these files know their libraries' loop objects.

A new kind is one file with a subclass of `base.TrainingLoop`, and its name in `LOOPS`. tests/unit/test_loops.py has the
contract that each must pass. `plain` is torch's own loop. It hears of the job through `torch_hooks` and `model_calls`,
and uses `finding`, `steps` and `thinning`. The loops after it in the list only add what their library knows.
"""

from __future__ import annotations

import importlib

from ..session import Session

LOOPS = (
    "accelerate.AccelerateLoop",
    "trainer.TrainerLoop",
    "plain.TorchLoop",
    "deepspeed.DeepSpeedLoop",
    "lightning.LightningLoop",
    "fabric.FabricLoop",
)


def install(session: Session) -> None:
    for entry in LOOPS:
        module, name = entry.split(".")
        loop_class = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        loop_class(session).install()
