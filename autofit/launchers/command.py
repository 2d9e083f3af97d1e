"""A command line, cut into the launcher's part and the script's."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar

from autofit.config.argv import Argv, canonical
from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor
from autofit.core.errors import UsageError
from autofit.launchers.base import Launcher, is_python


@dataclass(frozen=True)
class Command:
    launcher: Launcher
    program: list[str]  # the words that name the launcher
    options: list[str]
    target: str  # the script, the module, or a framework's subcommand
    arguments: list[str]
    framework: ClassVar[str | None] = None

    @staticmethod
    def of(launcher: Launcher, words: list[str], named: int) -> Command:
        at = named + launcher.script_index(words[named:])
        if at >= len(words):
            raise UsageError("the command names no script", "put the training script after the launcher's options.")
        return Command(launcher, words[:named], words[named:at], words[at], words[at + 1 :])

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        return [*self.program, *options, self.target, *arguments]

    def open(self, editor: JobEditor) -> None:
        self.launcher.open(editor)

    def claim_allocator(self, editor: JobEditor, ranks: int) -> None:
        """Writes out the allocator's settings that the command would impose, in a way that it then leaves alone."""

    def review(self, editor: JobEditor) -> Iterator[Diagnostic]:
        yield from self.launcher.review(editor)
        for use in editor.arguments.uses():
            if canonical(use.name) in self.launcher.telltale:
                message = f"{use.name} comes after {self.target}, so the script gets it and the launcher does not"
                yield Diagnostic(
                    message, f"if it is meant for the launcher, move it before {self.target}.", is_fault=False
                )


def program_length(words: list[str], names: Collection[str], module: str) -> int:
    """How many words name a framework's program, by itself or through `python -m`; 0 if they do not."""
    if os.path.basename(words[0]) in names:
        return 1
    return 3 if is_python(words[0]) and words[1:3] == ["-m", module] else 0


def take_out(words: Argv, wanted: Collection[str]) -> list[str]:
    """Removes these flags with their values, and gives them."""
    taken: list[str] = []
    for use in reversed(list(words.uses())):
        if canonical(use.name) in wanted:
            span = slice(use.index, use.index + use.length)
            taken[:0] = words.words[span]
            del words.words[span]
    return taken
