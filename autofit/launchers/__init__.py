"""The programs that start a job's ranks, a file each, and DeepSpeed's `hostfile`. `base.Launcher` is the interface.

A framework's own command, such as `axolotl train`, starts one of them, and stands with its framework.
"""

from autofit.core.errors import UsageError
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.base import Command, Launcher
from autofit.launchers.deepspeed import DeepSpeed
from autofit.launchers.python import Python
from autofit.launchers.torchrun import Torchrun

# Python comes last, since the others can also be started as `python -m`.
LAUNCHERS: tuple[type[Launcher], ...] = (Accelerate, Torchrun, DeepSpeed, Python)


def named_by(words: list[str]) -> type[Launcher] | None:
    return next((launcher for launcher in LAUNCHERS if launcher.name_length(words)), None)


def is_bare_python(words: list[str]) -> bool:
    return named_by(words) is Python


def read_command(words: list[str]) -> Command | None:
    launcher = named_by(words)
    if launcher is None:
        return None
    start = launcher.name_length(words)
    end = start + launcher.script_index(words[start:])
    if end >= len(words):
        raise UsageError("the command names no script", "put the training script after the launcher's options.")
    return Command(launcher, words[:start], words[start:end], words[end], words[end + 1 :])
