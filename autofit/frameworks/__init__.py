"""The kinds of training program: those in `BUILT_IN`, those of the entry point `autofit.frameworks`, and `own_script`.

`base.Framework` is the interface, and is mostly data. For all of them, `knob_settings` reads and writes any knob, and
`describing` finds the model and the method. `literals` finds the knobs that a script fixes in its code.
"""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from autofit import launchers
from autofit.analysis.code import Code
from autofit.config.diagnostics import Diagnostic
from autofit.config.installed import Installed
from autofit.core.errors import OutOfScopeError
from autofit.frameworks.axolotl import Axolotl
from autofit.frameworks.base import Framework
from autofit.frameworks.llamafactory import LlamaFactory
from autofit.frameworks.own_script import OwnScript
from autofit.frameworks.trl import Trl
from autofit.launchers.base import Command

BUILT_IN: tuple[type[Framework], ...] = (LlamaFactory, Axolotl, Trl)
_KNOWN = "accelerate launch, torchrun, deepspeed, python, llamafactory-cli train, axolotl train and trl"
_ENTRY_POINT_GROUP = "autofit.frameworks"


class Plugins(NamedTuple):
    """The frameworks of other packages."""

    frameworks: list[type[Framework]]
    warnings: list[Diagnostic]  # one for each that is broken, which must not stop the jobs that do not need it


def _any_plugin_is_installed() -> bool:
    """importlib.metadata takes ten times as long to tell, which the reuse of a stored result would show."""
    for folder in sys.path:
        for path in Path(folder).glob("*-info/entry_points.txt"):
            with contextlib.suppress(OSError):
                if _ENTRY_POINT_GROUP.encode() in path.read_bytes():
                    return True
    return False


@functools.cache
def load_plugins() -> Plugins:
    plugins = Plugins([], [])
    if not _any_plugin_is_installed():
        return plugins
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=_ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            framework = entry.load()
            if not (isinstance(framework, type) and issubclass(framework, Framework)):
                raise TypeError("it is not a subclass of autofit.frameworks.Framework")
            framework.detect(Code([]))  # every job calls it
            plugins.frameworks.append(framework)
        except Exception as error:
            message = f"the framework plugin {entry.name} ({entry.value}) is left out: {type(error).__name__}: {error}"
            plugins.warnings.append(Diagnostic(message, "mend or uninstall its package.", is_fault=False))
    return plugins


def registered() -> list[type[Framework]]:
    """Plugins come first, so that one that is built on another framework is not taken for it."""
    return [*load_plugins().frameworks, *BUILT_IN]


def begins_command(words: list[str]) -> bool:
    """Whether the words begin a launcher's command or a framework's own."""
    programs = [*launchers.LAUNCHERS, *(framework.command for framework in registered() if framework.command)]
    return any(program.name_length(words) for program in programs)


def read_command(words: list[str], installed: Installed) -> Command:
    for framework in registered():
        if framework.command and (length := framework.command.name_length(words)):
            return framework.command.read(words[:length], words[length:], installed)
    if command := launchers.read_command(words):
        return command
    unknown = f"autofit reads commands of {_KNOWN}, not of {os.path.basename(words[0])}"
    raise OutOfScopeError("; ".join([unknown, *(warning.message for warning in load_plugins().warnings)]))


def recognise(command: Command, code: Code) -> type[Framework]:
    for framework in registered():
        is_its_command = type(command) is vars(framework).get("command")  # not one that a plugin only inherits
        is_its_module = not code.sources and command.target.partition(".")[0] == framework.package
        if is_its_command or is_its_module or framework.detect(code):
            return framework
    return OwnScript
