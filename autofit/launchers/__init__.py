"""The launchers. Each says where its options end, how many ranks it starts, and how to give it a port.

A framework's own command, such as `axolotl train`, starts one of them, and differs in where it keeps the options.
Imports the modules of `job`, `hardware` and `core`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from autofit.config.installed import Installed
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.axolotl import AxolotlCommand
from autofit.launchers.base import Launcher
from autofit.launchers.command import Command
from autofit.launchers.deepspeed import DeepSpeed
from autofit.launchers.llamafactory import LlamaFactoryCommand
from autofit.launchers.python import Python
from autofit.launchers.torchrun import Torchrun
from autofit.launchers.trl import TrlCommand

# Python comes last, since the others can also be started as `python -m`.
LAUNCHERS: tuple[Launcher, ...] = (Accelerate(), Torchrun(), DeepSpeed(), Python())
FRONT_ENDS = (LlamaFactoryCommand, AxolotlCommand, TrlCommand)
_PROGRAMS = ("llamafactory-cli", "lmf", "axolotl", "trl")
KNOWN = "accelerate launch, torchrun, deepspeed, python, llamafactory-cli train, axolotl train and trl"


def is_named_by(words: list[str]) -> bool:
    """Whether the words begin a command that `recognise` would read."""
    return os.path.basename(words[0]) in _PROGRAMS or any(launcher.named_by(words) for launcher in LAUNCHERS)


def is_bare_python(words: list[str]) -> bool:
    return isinstance(next((launcher for launcher in LAUNCHERS if launcher.named_by(words)), None), Python)


def recognise(words: list[str], environment: Mapping[str, str], installed: Installed) -> Command | None:
    for front_end in FRONT_ENDS:
        if command := front_end.read(words, environment, installed):
            return command
    named = ((launcher, launcher.named_by(words)) for launcher in LAUNCHERS)
    return next((Command.of(launcher, words, length) for launcher, length in named if length), None)
