"""What a launcher must tell. The defaults suit one that leaves DeepSpeed and FSDP to accelerate's variables."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

from autofit.config.argv import canonical
from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor
from autofit.config.refs import SettingRef, VariableRef, truth
from autofit.launchers.rendezvous import Rendezvous

_SWITCHES = {"deepspeed": "ACCELERATE_USE_DEEPSPEED", "fsdp": "ACCELERATE_USE_FSDP"}
_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
}


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(word)))


def python_options_end(command: list[str]) -> int:
    """The index of the script or of -m in a command that begins with an interpreter."""
    index = 1
    while index < len(command) and command[index].startswith("-") and command[index] not in ("-m", "-c"):
        index += 2 if command[index] in ("-W", "-X") else 1
    return index


def join_by_variables(editor: JobEditor, stated: dict[str, str | None]) -> None:
    for name, value in stated.items():
        if value is not None:
            editor.environment[name] = value
            editor.variables.append(name)


class Launcher(ABC):
    names: tuple[tuple[str, ...], ...] = ()
    modules: tuple[str, ...] = ()
    valueless: tuple[str, ...] = ()  # every other option takes one value
    telltale: tuple[str, ...] = ()  # options that a script hardly ever has too
    naming_nodes: tuple[str, ...] = ()  # options that, on several nodes, differ between allocations of one shape
    has_engine_config = False  # a file of its own says which engine to use

    def named_by(self, command: list[str]) -> int:
        """How many of the command's first words name this launcher; 0 if they do not."""
        for name in self.names:
            if (os.path.basename(command[0]), *command[1 : len(name)]) == name:
                return len(name)
        end = python_options_end(command)
        by_module = command[end : end + 1] == ["-m"] and command[end + 1 : end + 2] in ([m] for m in self.modules)
        return end + 2 if is_python(command[0]) and by_module else 0

    @classmethod
    def script_index(cls, words: list[str]) -> int:
        index, valueless = 0, set(map(canonical, cls.valueless))
        while index < len(words) and words[index].startswith("-"):
            index += 1 if "=" in words[index] or canonical(words[index]) in valueless else 2
        return index

    def runs_file(self, editor: JobEditor) -> bool:
        return not any(editor.options.find(name) for name in ("-m", "--module", "--no_python"))

    def open(self, editor: JobEditor) -> None:  # noqa: B027
        """Reads the launcher's own files."""

    def review(self, editor: JobEditor) -> Iterator[Diagnostic]:
        """Faults and slips in how it is called."""
        return iter(())

    @abstractmethod
    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        """The ranks that it will start on all nodes, if that can be told without starting them."""

    def hold_world_size(self, editor: JobEditor, ranks: int) -> None:  # noqa: B027
        """States a count that was left to the machine: on one with more GPUs, the global batch would grow."""

    @abstractmethod
    def rendezvous(self, editor: JobEditor) -> Rendezvous: ...

    @abstractmethod
    def join(self, editor: JobEditor, rendezvous: Rendezvous) -> None:
        """Makes it this node's launcher alone. No file keeps any of the rendezvous, so all nodes share the files."""

    @abstractmethod
    def bind(self, editor: JobEditor, port: int) -> None:
        """Gives one trial on one node a rendezvous of its own."""

    def mixed_precision(self, editor: JobEditor) -> str | None:
        return editor.environment.get("ACCELERATE_MIXED_PRECISION")

    def engine(self, editor: JobEditor) -> str | None:
        return next((engine for engine, name in _SWITCHES.items() if truth(editor.environment.get(name))), None)

    def switch_engine(self, editor: JobEditor, engine: str | None, world_size: int) -> None:
        """Drops the settings of the engine in use, and turns on another."""
        for name in list(editor.environment):
            if name.startswith(("FSDP_", "ACCELERATE_DEEPSPEED_")) or name in _SWITCHES.values():
                del editor.environment[name]
        if engine:
            editor.environment[_SWITCHES[engine]] = "true"

    def engine_setting(self, editor: JobEditor, key: str) -> SettingRef:
        """By the name that it has in accelerate's YAML."""
        return VariableRef(editor.environment, _VARIABLES.get(key, key.upper()))

    def provide_process_group(self, editor: JobEditor, ranks: int) -> None:  # noqa: B027
        """DeepSpeed wants the variables of a distributed launch even for one rank."""
