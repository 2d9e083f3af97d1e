"""A command line, cut into the launcher's part and the script's."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import ClassVar

from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.core.errors import OutOfScopeError
from autofit.launchers.base import Launcher, is_python
from autofit.launchers.python import Python


@dataclass(frozen=True)
class Command:
    """A launcher's command: `PROGRAM OPTIONS TARGET ARGUMENTS`."""

    launcher: type[Launcher]
    program: list[str]
    options: list[str]  # the launcher's
    target: str  # the script, the module, or a framework's subcommand
    arguments: list[str]

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        return [*self.program, *options, self.target, *arguments]

    def claim_allocator(self, editor: JobEditor, ranks: int) -> None:
        """Writes out the allocator's settings that the command would impose, in a way that it then leaves alone."""


class FrameworkCommand(Command):
    """A framework's own command. As it stands, that is `PROGRAM train ARGUMENTS`, which trains in its own process."""

    names: ClassVar[tuple[str, ...]]
    module: ClassVar[str | None] = None  # by which `python -m` starts it

    @classmethod
    def name_length(cls, words: list[str]) -> int:
        """How many of the first words name its program; 0 if they do not."""
        if os.path.basename(words[0]) in cls.names:
            return 1
        return 3 if is_python(words[0]) and words[1:3] == ["-m", cls.module] else 0

    @classmethod
    def read(cls, program: list[str], words: list[str], installed: Installed) -> Command:
        if words[:1] != ["train"]:
            raise OutOfScopeError(f"of {cls.names[0]}'s commands, only train can be tuned")
        return cls(Python, program, [], "train", words[1:])
