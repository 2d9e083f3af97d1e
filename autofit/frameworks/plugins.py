"""Frameworks in other packages, which name them in the entry point group `autofit.frameworks`."""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path
from typing import NamedTuple

from autofit.analysis.code import Code
from autofit.config.diagnostics import Diagnostic
from autofit.frameworks.base import Framework

GROUP = "autofit.frameworks"


class Plugins(NamedTuple):
    frameworks: list[type[Framework]]
    warnings: list[Diagnostic]  # one for each that is broken, which must not stop the jobs that do not need it


def _is_group_in_use() -> bool:
    """importlib.metadata takes ten times as long to tell, which the reuse of a stored result would show."""
    for folder in sys.path:
        for path in Path(folder).glob("*-info/entry_points.txt"):
            with contextlib.suppress(OSError):
                if GROUP.encode() in path.read_bytes():
                    return True
    return False


@functools.cache
def load() -> Plugins:
    plugins = Plugins([], [])
    if not _is_group_in_use():
        return plugins
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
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
