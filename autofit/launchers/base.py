"""What a launcher must tell and do."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from autofit.config.argv import canonical
from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor
from autofit.launchers.rendezvous import Rendezvous


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one launch runs. What is None stays as the command has it."""

    # Stated where the command leaves it to the machine: on one with more GPUs, the global batch would grow.
    ranks: int | None = None
    # These ranks need the variables of a distributed launch, even if there is only one.
    process_group_ranks: int | None = None
    # Makes it this node's launcher alone. No file keeps any of the rendezvous, so all nodes share the files.
    rendezvous: Rendezvous | None = None
    port: int | None = None  # of its own, for one trial on one node


class Launcher(ABC):
    """The launcher of one job. Its class's name is part of the job's fingerprint."""

    names: tuple[tuple[str, ...], ...] = ()
    modules: tuple[str, ...] = ()  # by which `python -m` starts it
    valueless: tuple[str, ...] = ()  # every other option takes one value
    telltale: tuple[str, ...] = ()  # options that a script hardly ever has too
    naming_nodes: tuple[str, ...] = ()  # options that, on several nodes, differ between allocations of one shape

    def __init__(self, editor: JobEditor) -> None:
        self.editor = editor
        self.options = editor.options
        self.environment = editor.environment

    @classmethod
    def name_length(cls, words: list[str]) -> int:
        """How many of a command's first words name this launcher; 0 if they do not."""
        for name in cls.names:
            if (os.path.basename(words[0]), *words[1 : len(name)]) == name:
                return len(name)
        end = python_options_end(words)
        is_module = any(words[end : end + 2] == ["-m", module] for module in cls.modules)
        return end + 2 if is_python(words[0]) and is_module else 0

    @classmethod
    def script_index(cls, words: list[str]) -> int:
        """How many of the words after its name are its own options."""
        valueless = set(map(canonical, cls.valueless))
        index = 0
        while index < len(words) and words[index].startswith("-"):
            index += 1 if "=" in words[index] or canonical(words[index]) in valueless else 2
        return index

    def review(self) -> Iterator[Diagnostic]:
        """Faults and slips in how it is called."""
        target = self.editor.target
        for use in self.editor.arguments.uses():
            if canonical(use.name) in self.telltale:
                message = f"{use.name} comes after {target}, so the script gets it and the launcher does not"
                yield Diagnostic(message, f"if it is meant for the launcher, move it before {target}.", is_fault=False)

    @abstractmethod
    def world_size(self, gpus: int | None) -> int | None:
        """The ranks that it will start on all nodes, if that can be told without starting them."""

    @abstractmethod
    def rendezvous(self) -> Rendezvous: ...

    @abstractmethod
    def apply(self, placement: Placement) -> None: ...


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(word)))


def python_options_end(words: list[str]) -> int:
    """The index of the script or of -m in a command that begins with an interpreter."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-m", "-c"):
        index += 2 if words[index] in ("-W", "-X") else 1
    return index
