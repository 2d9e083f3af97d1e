"""The kinds of training program, and how each spells its knobs.

`base.Framework` is the interface, and is mostly data. `knob_settings` reads and writes any knob for all of them. Those
that come with autofit are in `BUILT_IN`; any other package adds one through the entry point `autofit.frameworks`.
"""

from __future__ import annotations

import os

from autofit import launchers
from autofit.analysis.code import Code
from autofit.config.installed import Installed
from autofit.core.errors import OutOfScopeError
from autofit.frameworks import plugins
from autofit.frameworks.axolotl import Axolotl
from autofit.frameworks.base import Framework
from autofit.frameworks.llamafactory import LlamaFactory
from autofit.frameworks.own_script import OwnScript
from autofit.frameworks.trl import Trl
from autofit.launchers.base import Command

BUILT_IN: tuple[type[Framework], ...] = (LlamaFactory, Axolotl, Trl)
_KNOWN = "accelerate launch, torchrun, deepspeed, python, llamafactory-cli train, axolotl train and trl"


def registered() -> list[type[Framework]]:
    """Plugins come first, so that one that is built on another framework is not taken for it."""
    return [*plugins.load().frameworks, *BUILT_IN]


def begins_command(words: list[str]) -> bool:
    """Whether the words begin a launcher's command or a framework's own."""
    programs = (name for framework in registered() if framework.command for name in framework.command.names)
    return launchers.named_by(words) is not None or os.path.basename(words[0]) in programs


def read_command(words: list[str], installed: Installed) -> Command:
    for framework in registered():
        if framework.command and (length := framework.command.name_length(words)):
            return framework.command.read(words[:length], words[length:], installed)
    if command := launchers.read_command(words):
        return command
    unknown = f"autofit reads commands of {_KNOWN}, not of {os.path.basename(words[0])}"
    raise OutOfScopeError("; ".join([unknown, *(warning.message for warning in plugins.load().warnings)]))


def recognise(command: Command, code: Code) -> type[Framework]:
    for framework in registered():
        is_its_module = not code.sources and command.target.partition(".")[0] == framework.package
        if type(command) is framework.command or is_its_module or framework.detect(code):
            return framework
    return OwnScript
