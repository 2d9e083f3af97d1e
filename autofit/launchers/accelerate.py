"""`accelerate launch`. Its flags beat its YAML, and without --config_file the user's default YAML applies."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autofit.config.argv import canonical
from autofit.config.diagnostics import Diagnostic
from autofit.config.document import Document
from autofit.config.editor import JobEditor
from autofit.config.refs import FlagRef, KeyRef, SettingRef, where, whole_number
from autofit.config.unknown_keys import unknown_keys, unknown_value
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.launchers import hostfile
from autofit.launchers.base import Launcher
from autofit.launchers.rendezvous import Rendezvous, text

_TYPES = {"deepspeed": "DEEPSPEED", "fsdp": "FSDP"}
_MEETING = ("machine_rank", "main_process_ip", "main_process_port")
_DEEPSPEED_FLAGS = ("deepspeed_", "zero_stage", "zero3_", "offload_", "gradient_")


def default_config(environment: Mapping[str, str]) -> str:
    cache = os.path.join(environment.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return os.path.expanduser(os.path.join(environment.get("HF_HOME", cache), "accelerate/default_config.yaml"))


class _TextFlagRef(FlagRef):
    """accelerate's engine flags take "true" and "false" as values."""

    def set(self, value: Any) -> None:
        super().set(str(value).lower() if isinstance(value, bool) else value)


class Accelerate(Launcher):
    names = (("accelerate", "launch"), ("accelerate-launch",))
    modules = ("accelerate.commands.launch",)
    valueless = (
        *("-h", "--help", "-q", "--quiet", "--cpu", "--multi_gpu", "--tpu", "--enable_cpu_affinity", "--debug"),
        *("--dynamo_use_fullgraph", "--dynamo_use_dynamic", "--dynamo_use_regional_compilation"),
        *("--use_deepspeed", "--use_fsdp", "--use_parallelism_config", "--use_megatron_lm", "--use_xpu", "--ipex"),
        *("--same_network", "-m", "--module", "--no_python", "--tpu_cluster", "--no_tpu_cluster", "--tpu_use_sudo"),
        *("--downcast_bf16", "--fp8_use_autocast_during_eval"),
    )
    telltale = (
        "num_processes",
        "num_machines",
        "machine_rank",
        "main_process_port",
        "multi_gpu",
        "use_fsdp",
        "gpu_ids",
    )
    naming_nodes = ("deepspeed_hostfile", "role")
    has_engine_config = True

    def open(self, editor: JobEditor) -> None:
        config = self._config(editor)
        if config and editor.was_read(config) and "distributed_type" not in config.data:
            message = f"{config.path} has no distributed_type, so it is not one of accelerate's configs"
            editor.diagnostics.append(Diagnostic(message, "the script's own config goes after the script's name."))
        flag = FlagRef(editor.options, "--num_processes")
        count = flag if flag.present() or config is None else KeyRef(config, ("num_processes",))
        if self._type(editor) == "MEGATRON_LM" or editor.options.find("--use_megatron_lm"):
            raise OutOfScopeError("Megatron is not only data-parallel, which cannot be vetted")
        alone = self._type(editor) in ("NO", "FALSE")
        if count.get() is not None and not whole_number(count.get()) and not alone:
            message = f"{where(count)}: num_processes is {count.get()!r}"
            editor.diagnostics.append(Diagnostic(message, "set it to the number of GPUs to train on."))

    def review(self, editor: JobEditor) -> Iterator[Diagnostic]:
        config, schema = self._config(editor), "accelerate/commands/config/config_args.py"
        if config and "distributed_type" in config.data and (fields := editor.installed.fields(schema)):
            known = fields | set(re.findall(r'"(\w+)"', editor.installed.source(schema)))  # old keys that it converts
            places = {str(key): KeyRef(config, (str(key),)) for key in config.data}
            yield from unknown_keys(places, known, "accelerate")
            kinds = re.findall(
                r'^    ([A-Z_]+) = "\1"$', editor.installed.source("accelerate/utils/dataclasses.py"), re.M
            )
            if kinds and config.data["distributed_type"] is not False:  # YAML reads a bare NO as false
                yield from unknown_value("distributed_type", places["distributed_type"], kinds, empty_is_fine=False)

    def _config_flag(self, editor: JobEditor) -> SettingRef:
        return FlagRef(editor.options, "--config_file")

    def _config(self, editor: JobEditor) -> Document | None:
        flag = self._config_flag(editor)
        if flag.present():
            return editor.follow(flag)
        default = default_config(editor.environment)
        if not os.path.isfile(default) or editor.options.find("--cpu"):
            return None
        editor.attach(editor.read(default), flag)  # so that run.sh does not depend on a file in someone's home
        return editor.read(default)

    def _value(self, editor: JobEditor, key: str) -> Any:
        config = self._config(editor)
        return editor.options.get(key) or (config.get((key,)) if config else None)

    def _machines(self, editor: JobEditor) -> int:
        return whole_number(self._value(editor, "num_machines")) or 1

    def _type(self, editor: JobEditor) -> str | None:
        flags = {"--cpu": "NO", "--use_deepspeed": "DEEPSPEED", "--use_fsdp": "FSDP", "--multi_gpu": "MULTI_GPU"}
        config = self._config(editor)
        typed = next((kind for flag, kind in flags.items() if editor.options.find(flag)), None)
        return typed or (str(config.data.get("distributed_type")).upper() if config else None)

    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        kind, count = self._type(editor), whole_number(self._value(editor, "num_processes"))
        if self._machines(editor) > 1:
            return count
        if kind is None:  # it turns on --multi_gpu by itself only if it sees several GPUs
            return None if gpus is None else (count or gpus) if gpus > 1 else 1
        if kind in ("MULTI_GPU", *_TYPES.values()):
            return count or (None if gpus is None else max(gpus, 1))
        return 1 if kind in ("NO", "FALSE") else None  # YAML reads a bare NO as false

    def hold_world_size(self, editor: JobEditor, ranks: int) -> None:
        if self._value(editor, "num_processes") is None:
            editor.options.set("--num_processes", str(ranks))

    def rendezvous(self, editor: JobEditor) -> Rendezvous:
        rank, address, port = (text(self._value(editor, key)) for key in _MEETING)
        if (count := self._machines(editor)) == 1:
            return Rendezvous(address=address, port=port)
        hosts = self._hosts(editor)[:count]
        if not (address or hosts):
            raise UsageError(
                f"accelerate has {count} machines and no main_process_ip", "add --main_process_ip with the first's."
            )
        return Rendezvous(
            launchers=count,
            rank=rank or "0",
            address=address or hosts[0],
            port=port or "29500",
            ranks_itself=editor.options.get("rdzv_backend") not in (None, "static"),  # its default beats the YAML
            hosts=hosts,
        )

    def _hosts(self, editor: JobEditor) -> tuple[str, ...]:
        """Unless it is told "standard" or "nossh", accelerate has DeepSpeed reach the other nodes through pdsh."""
        if self.engine(editor) != "deepspeed":
            return ()
        setting = functools.partial(self.engine_setting, editor)
        if any(setting(f"deepspeed_{kind}_filter").get() for kind in ("inclusion", "exclusion")):
            raise OutOfScopeError("accelerate's filters for DeepSpeed's hosts are not read; list only those to use")
        by_itself = setting("deepspeed_multinode_launcher").get() not in ("standard", "nossh")
        return tuple(hostfile.read(str(setting("deepspeed_hostfile").get()))) if by_itself else ()

    def join(self, editor: JobEditor, rendezvous: Rendezvous) -> None:
        config = self._config(editor)
        for key, value in zip(_MEETING, (rendezvous.rank, rendezvous.address, rendezvous.port), strict=True):
            if value is not None:
                editor.options.set(f"--{key}", value)
                if config:
                    config.remove((key,))
        if rendezvous.is_for_anywhere:
            editor.options.remove("--role")  # people put the host's name there
        if rendezvous.launchers > 1 and self.engine(editor) == "deepspeed":
            hostfile.carry_variables(editor)
            # Any other way appends the whole environment, the probe's too, to ./.deepspeed_env.
            way = self.engine_setting(editor, "deepspeed_multinode_launcher")
            if way.get() != "standard":
                (way if editor.folder else FlagRef(editor.options, "--deepspeed_multinode_launcher")).set("standard")
            if (hosts := self.engine_setting(editor, "deepspeed_hostfile")).present():
                hosts.clear()

    def bind(self, editor: JobEditor, port: int) -> None:
        editor.options.set("--main_process_port", str(port))

    def mixed_precision(self, editor: JobEditor) -> str | None:
        return text(self._value(editor, "mixed_precision") or None)  # YAML reads a bare no as false

    def engine(self, editor: JobEditor) -> str | None:
        kind = self._type(editor)
        return next((engine for engine, name in _TYPES.items() if name == kind), None)

    def switch_engine(self, editor: JobEditor, engine: str | None, world_size: int) -> None:
        super().switch_engine(editor, None, world_size)
        for use in list(editor.options.uses()):
            name = canonical(use.name)
            if name in ("multi_gpu", "use_deepspeed", "use_fsdp") or name.startswith(("fsdp_", *_DEEPSPEED_FLAGS)):
                editor.options.remove(name)
        config = self._config(editor)
        if config is None:
            settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO", "num_processes": world_size}
            config = Document.new("accelerate.yaml", settings)
            editor.attach(config, self._config_flag(editor))
        config.set(("distributed_type",), _TYPES.get(engine or "", "MULTI_GPU" if world_size > 1 else "NO"))
        config.remove(("deepspeed_config",))
        config.remove(("fsdp_config",))
        # accelerate refuses mixed_precision in its YAML beside a DeepSpeed file, but takes it as a flag.
        precision = config.get(("mixed_precision",))
        if engine == "deepspeed" and config.has(("mixed_precision",)):
            config.remove(("mixed_precision",))
            if precision and not editor.options.find("--mixed_precision"):
                editor.options.set("--mixed_precision", str(precision))

    def engine_setting(self, editor: JobEditor, key: str) -> SettingRef:
        flag, config = _TextFlagRef(editor.options, f"--{key}"), self._config(editor)
        if flag.present() or config is None:
            return flag
        block = "fsdp_config" if key.startswith("fsdp_") else "deepspeed_config"
        short = KeyRef(config, (block, key.removeprefix("fsdp_")))  # accelerate adds the prefix where it is missing
        return short if short.present() else KeyRef(config, (block, key))
