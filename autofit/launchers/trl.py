"""`trl sft` and its siblings. What their parser does not know goes to torchrun, or else to `accelerate launch`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from autofit.config.argv import Argv, canonical
from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.config.reading import parse, read_text
from autofit.config.refs import FlagRef, KeyRef, SettingRef, whole_number
from autofit.core.errors import OutOfScopeError
from autofit.launchers.accelerate import Accelerate, default_config
from autofit.launchers.command import Command, program_length, take_out
from autofit.launchers.torchrun import Torchrun

_TRAINERS = ("sft", "dpo", "kto", "reward")
_TORCHRUNS = (*Torchrun.telltale, "node_rank", "master_addr", "master_port", "max_restarts", "local_addr")
_ACCELERATES = (
    *Accelerate.telltale,
    *("accelerate_config", "config_file", "main_process_ip", "mixed_precision", "dynamo_backend", "use_deepspeed"),
    *("deepspeed_config_file", "zero_stage", "zero3_init_flag", "zero3_save_16bit_model", "offload_param_device"),
    *("offload_optimizer_device", "fsdp_version", "fsdp_sharding_strategy", "fsdp_reshard_after_forward"),
    *("fsdp_offload_params", "fsdp_auto_wrap_policy", "fsdp_state_dict_type"),
)


class _Accelerate(Accelerate):
    def _config_flag(self, editor: JobEditor) -> SettingRef:
        named = FlagRef(editor.options, "--accelerate_config")
        flag = named if named.present() else super()._config_flag(editor)
        name = str(flag.get())
        if name.isidentifier() and not os.path.isfile(name):  # one that TRL ships, such as zero3
            for path in editor.installed.files(f"trl/accelerate_configs/{name}.yaml"):
                flag.set(str(path))
        return flag


class _Torchrun(Torchrun):
    """With no options, it takes every GPU, and on one GPU no launcher at all."""

    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        if editor.options.find("--nproc_per_node"):
            return super().world_size(editor, gpus)
        return None if gpus is None else max(gpus, 1) * self.rendezvous(editor).launchers

    def hold_world_size(self, editor: JobEditor, ranks: int) -> None:
        if (ranks > 1 or editor.options.words) and not whole_number(editor.options.get("--nproc_per_node")):
            editor.options.set("--nproc_per_node", str(ranks // self.rendezvous(editor).launchers))

    def bind(self, editor: JobEditor, port: int) -> None:
        if editor.options.words:
            super().bind(editor, port)
        else:
            editor.environment["PET_MASTER_PORT"] = str(port)

    def provide_process_group(self, editor: JobEditor, ranks: int) -> None:
        if self.rendezvous(editor).launchers == 1:
            editor.options.set("--nproc_per_node", str(ranks))


def _in_config(arguments: Argv) -> set[str]:
    path = Path(arguments.get("--config") or "")
    document = parse(path, read_text(path))[0] if os.path.isfile(path) else None
    return set(document.data if document else ())


class TrlCommand(Command):
    framework = "trl"

    @classmethod
    def read(cls, words: list[str], environment: Mapping[str, str], installed: Installed) -> Command | None:
        named = program_length(words, ("trl",), "trl.cli")
        if not named:
            return None
        target = "".join(words[named : named + 1])
        if target not in _TRAINERS:
            raise OutOfScopeError(f"trl {target} generates or does not train; {', '.join(_TRAINERS)} can be tuned")
        arguments = Argv(words[named + 1 :], (*Torchrun.valueless, *Accelerate.valueless))
        options = take_out(arguments, (*_TORCHRUNS, *_ACCELERATES))
        used = {canonical(use.name) for use in Argv(options).uses()} | _in_config(arguments)
        has_torchrun = "torch.distributed.run" in installed.source("trl/cli/commands/training.py")
        by_default = not used & set(_TORCHRUNS) and os.path.isfile(default_config(environment))
        accelerates = not has_torchrun or used & set(_ACCELERATES) or by_default
        return cls(_Accelerate() if accelerates else _Torchrun(), words[:named], options, target, arguments.words)

    def open(self, editor: JobEditor) -> None:
        """The launcher's options may stand in the config as well. They move to the command, which wins in any case."""
        flag = FlagRef(editor.arguments, "--config")
        config = editor.follow(flag) if flag.present() else None
        for name in (*_TORCHRUNS, *_ACCELERATES):
            key = config and KeyRef(config, (name,))
            if key and key.present():
                # TRL resolves only the first --accelerate_config, and the job as given still has that in its file.
                option = FlagRef(editor.options, "--config_file" if name == "accelerate_config" else f"--{name}")
                if not option.present():
                    option.set(str(key.get()))
                key.clear()
        super().open(editor)

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        return [*self.program, self.target, *arguments, *options]
