"""The launchers. Each says where its options end, how many ranks it starts, and how to give it a port."""

from __future__ import annotations

from autofit.job.launchers.accelerate import Accelerate
from autofit.job.launchers.base import Launcher
from autofit.job.launchers.deepspeed import DeepSpeed
from autofit.job.launchers.python import Python
from autofit.job.launchers.torchrun import Torchrun

# Python comes last, since the others can also be started as `python -m`.
LAUNCHERS: tuple[Launcher, ...] = (Accelerate(), Torchrun(), DeepSpeed(), Python())


def recognise(command: list[str]) -> tuple[Launcher, int] | None:
    """The launcher, and how many words it takes to name it."""
    return next(((launcher, length) for launcher in LAUNCHERS if (length := launcher.named_by(command))), None)
