"""How a kind of training program spells its knobs. `base.Framework` is the contract, and most of the work.

Imports the rest of `job`, and `core`.
"""

from __future__ import annotations

from autofit import launchers
from autofit.analysis.code import Code
from autofit.frameworks.axolotl import Axolotl
from autofit.frameworks.base import Framework
from autofit.frameworks.llamafactory import LlamaFactory
from autofit.frameworks.own_script import OwnScript
from autofit.frameworks.trl import Trl
from autofit.launchers.command import Command

FRAMEWORKS: tuple[type[Framework], ...] = (LlamaFactory, Axolotl, Trl)


def begins_command(words: list[str]) -> bool:
    """Whether the words begin a launcher's command or a framework's own."""
    return launchers.is_named_by(words)


def recognise(command: Command, code: Code) -> type[Framework]:
    package = command.framework or (None if code.sources else command.target.partition(".")[0])
    return next((kind for kind in FRAMEWORKS if kind.package == package or kind.is_run_by(code)), OwnScript)
