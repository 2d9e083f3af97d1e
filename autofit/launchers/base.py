"""The `Launcher` interface, and the values that it is given and gives."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from autofit.config.argv import canonical
from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor

MARK = "\0"  # no argument or variable can hold it, so no user's text is ever taken for a reference


def reference(variable: str) -> str:
    """Stands for a variable that run.sh reads when it runs."""
    return f"{MARK}{variable}{MARK}"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Where a job's launchers meet, and which of them this is. What is None is not stated, and is left so."""

    launchers: int = 1  # one for each node, or each rank where the command is a bare interpreter
    rank: str | None = None  # this launcher's
    address: str | None = None
    port: str | None = None
    run_id: str | None = None
    local_rank: str | None = None  # of a bare interpreter
    ranks_itself: bool = False  # the rendezvous or the script deals out the ranks, whatever `rank` says
    hosts: tuple[str, ...] = ()  # on which the command would itself start the other launchers

    def afresh(self, port: int) -> Rendezvous:
        """A rendezvous for one trial, which no other launch can join."""
        run_id = self.run_id and f"{self.run_id}-{port}"
        return replace(self, port=self.port and str(port), run_id=run_id)

    def anywhere(self, local_ranks_differ: bool = False) -> Rendezvous:
        """A rendezvous for any allocation, whose values run.sh takes from variables."""
        return replace(
            self,
            rank=self.rank and reference("NODE_RANK"),
            address=self.address and reference("MASTER_ADDR"),
            port=self.port and reference("MASTER_PORT"),
            run_id=self.run_id and reference("JOB_ID"),
            local_rank=reference("LOCAL_RANK") if local_ranks_differ else self.local_rank,
        )

    @property
    def is_for_anywhere(self) -> bool:
        return MARK in (self.address or "")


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


@dataclass(frozen=True, kw_only=True)
class Shape:
    """How many nodes and GPUs a job has. What is None is not known."""

    nodes: int | None = None
    gpus_per_node: int | None = None


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """What makes a command train on every GPU of an allocation. Its values are references from `allocation`."""

    replaced: tuple[str, ...] = ()  # the user's options that give way
    options: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


class Program:
    """What a command line can begin with: a launcher, or a framework's own command."""

    names: tuple[str, ...] = ()  # as they are typed, each of one word or more
    modules: tuple[str, ...] = ()  # by which `python -m` starts it

    @classmethod
    def name_length(cls, words: list[str]) -> int:
        """How many of a command's first words name this program; 0 if they do not."""
        for name in map(str.split, cls.names):
            if [os.path.basename(words[0]), *words[1 : len(name)]] == name:
                return len(name)
        end = python_options_end(words)
        is_module = any(words[end : end + 2] == ["-m", module] for module in cls.modules)
        return end + 2 if is_python(words[0]) and is_module else 0


class Launcher(Program, ABC):
    """The launcher of one job. Its class's name is part of the job's fingerprint."""

    valueless: tuple[str, ...] = ()  # every other option takes one value
    launcher_only: tuple[str, ...] = ()  # options that a script hardly ever has too
    node_specific: tuple[str, ...] = ()  # options that, on several nodes, differ between allocations of one shape
    starts_ranks = True  # otherwise it is one rank, and a batch script starts it once for each GPU

    def __init__(self, editor: JobEditor) -> None:
        self.editor = editor
        self.options = editor.options
        self.environment = editor.environment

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
            if canonical(use.name) in self.launcher_only:
                message = f"{use.name} comes after {target}, so the script gets it and the launcher does not"
                yield Diagnostic(message, f"if it is meant for the launcher, move it before {target}.", is_fault=False)

    @abstractmethod
    def world_size(self, gpus: int | None) -> int | None:
        """The ranks that it will start on all nodes, if that can be told without starting them."""

    @abstractmethod
    def rendezvous(self) -> Rendezvous: ...

    @abstractmethod
    def apply(self, placement: Placement) -> None: ...

    def stated_shape(self) -> Shape:
        """What its options, files and variables ask for."""
        return Shape()

    def node_settings(self, shape: Shape) -> NodeSettings | None:
        """For `autofit sbatch`, which starts it on each node. None if it is not known how it is told of the others."""
        return None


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


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(word)))


def python_options_end(words: list[str]) -> int:
    """The index of the script or of -m in a command that begins with an interpreter."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-m", "-c"):
        index += 2 if words[index] in ("-W", "-X") else 1
    return index
