"""How a kind of training program spells its knobs. `base.Framework` is the contract, and most of the work.

Imports the rest of `job`, and `core`.
"""

from __future__ import annotations

from autofit.job.code import Code
from autofit.job.frameworks.axolotl import Axolotl
from autofit.job.frameworks.base import Framework
from autofit.job.frameworks.llamafactory import LlamaFactory
from autofit.job.frameworks.own_script import OwnScript
from autofit.job.frameworks.trl import Trl
from autofit.job.launchers.command import Command

FRAMEWORKS: tuple[type[Framework], ...] = (LlamaFactory, Axolotl, Trl)


def recognise(command: Command, code: Code) -> type[Framework]:
    package = command.framework or (None if code.sources else command.target.partition(".")[0])
    return next((kind for kind in FRAMEWORKS if kind.package == package or kind.is_run_by(code)), OwnScript)
