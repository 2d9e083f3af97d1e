"""`accelerate launch`. Its flags beat its YAML, and without --config_file the user's default YAML applies."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autofit.core.errors import OutOfScopeError, UsageError
from autofit.job import hostfile
from autofit.job.document import Document
from autofit.job.draft import Draft
from autofit.job.launchers.base import Launcher
from autofit.job.places import FlagPlace, KeyPlace, Place, where, whole_number
from autofit.job.remarks import Remark
from autofit.job.renamed import unknown_keys, unknown_value
from autofit.job.rendezvous import Rendezvous, text
from autofit.job.words import canonical

_TYPES = {"deepspeed": "DEEPSPEED", "fsdp": "FSDP"}
_MEETING = ("machine_rank", "main_process_ip", "main_process_port")
_DEEPSPEED_FLAGS = ("deepspeed_", "zero_stage", "zero3_", "offload_", "gradient_")


def default_config(environment: Mapping[str, str]) -> str:
    cache = os.path.join(environment.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return os.path.expanduser(os.path.join(environment.get("HF_HOME", cache), "accelerate/default_config.yaml"))


class _TextFlagPlace(FlagPlace):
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

    def open(self, draft: Draft) -> None:
        config = self._config(draft)
        if config and draft.was_read(config) and "distributed_type" not in config.data:
            message = f"{config.path} has no distributed_type, so it is not one of accelerate's configs"
            draft.remarks.append(Remark(message, "the script's own config goes after the script's name."))
        flag = FlagPlace(draft.options, "--num_processes")
        count = flag if flag.present() or config is None else KeyPlace(config, ("num_processes",))
        if self._type(draft) == "MEGATRON_LM" or draft.options.find("--use_megatron_lm"):
            raise OutOfScopeError("Megatron is not only data-parallel, which cannot be vetted")
        alone = self._type(draft) in ("NO", "FALSE")
        if count.get() is not None and not whole_number(count.get()) and not alone:
            message = f"{where(count)}: num_processes is {count.get()!r}"
            draft.remarks.append(Remark(message, "set it to the number of GPUs to train on."))

    def review(self, draft: Draft) -> Iterator[Remark]:
        config, schema = self._config(draft), "accelerate/commands/config/config_args.py"
        if config and "distributed_type" in config.data and (fields := draft.installed.fields(schema)):
            known = fields | set(re.findall(r'"(\w+)"', draft.installed.source(schema)))  # old keys that it converts
            places = {str(key): KeyPlace(config, (str(key),)) for key in config.data}
            yield from unknown_keys(places, known, "accelerate")
            kinds = re.findall(
                r'^    ([A-Z_]+) = "\1"$', draft.installed.source("accelerate/utils/dataclasses.py"), re.M
            )
            if kinds and config.data["distributed_type"] is not False:  # YAML reads a bare NO as false
                yield from unknown_value("distributed_type", places["distributed_type"], kinds, empty_is_fine=False)

    def _config_flag(self, draft: Draft) -> Place:
        return FlagPlace(draft.options, "--config_file")

    def _config(self, draft: Draft) -> Document | None:
        flag = self._config_flag(draft)
        if flag.present():
            return draft.follow(flag)
        default = default_config(draft.environment)
        if not os.path.isfile(default) or draft.options.find("--cpu"):
            return None
        draft.attach(draft.read(default), flag)  # so that run.sh does not depend on a file in someone's home
        return draft.read(default)

    def _value(self, draft: Draft, key: str) -> Any:
        config = self._config(draft)
        return draft.options.get(key) or (config.get((key,)) if config else None)

    def _machines(self, draft: Draft) -> int:
        return whole_number(self._value(draft, "num_machines")) or 1

    def _type(self, draft: Draft) -> str | None:
        flags = {"--cpu": "NO", "--use_deepspeed": "DEEPSPEED", "--use_fsdp": "FSDP", "--multi_gpu": "MULTI_GPU"}
        config = self._config(draft)
        typed = next((kind for flag, kind in flags.items() if draft.options.find(flag)), None)
        return typed or (str(config.data.get("distributed_type")).upper() if config else None)

    def world_size(self, draft: Draft, gpus: int | None) -> int | None:
        kind, count = self._type(draft), whole_number(self._value(draft, "num_processes"))
        if self._machines(draft) > 1:
            return count
        if kind is None:  # it turns on --multi_gpu by itself only if it sees several GPUs
            return None if gpus is None else (count or gpus) if gpus > 1 else 1
        if kind in ("MULTI_GPU", *_TYPES.values()):
            return count or (None if gpus is None else max(gpus, 1))
        return 1 if kind in ("NO", "FALSE") else None  # YAML reads a bare NO as false

    def hold_world_size(self, draft: Draft, ranks: int) -> None:
        if self._value(draft, "num_processes") is None:
            draft.options.set("--num_processes", str(ranks))

    def rendezvous(self, draft: Draft) -> Rendezvous:
        rank, address, port = (text(self._value(draft, key)) for key in _MEETING)
        if (count := self._machines(draft)) == 1:
            return Rendezvous(address=address, port=port)
        hosts = self._hosts(draft)[:count]
        if not (address or hosts):
            raise UsageError(
                f"accelerate has {count} machines and no main_process_ip", "add --main_process_ip with the first's."
            )
        return Rendezvous(
            launchers=count,
            rank=rank or "0",
            address=address or hosts[0],
            port=port or "29500",
            ranks_itself=draft.options.get("rdzv_backend") not in (None, "static"),  # its default beats the YAML
            hosts=hosts,
        )

    def _hosts(self, draft: Draft) -> tuple[str, ...]:
        """Unless it is told "standard" or "nossh", accelerate has DeepSpeed reach the other nodes through pdsh."""
        if self.engine(draft) != "deepspeed":
            return ()
        setting = functools.partial(self.engine_setting, draft)
        if any(setting(f"deepspeed_{kind}_filter").get() for kind in ("inclusion", "exclusion")):
            raise OutOfScopeError("accelerate's filters for DeepSpeed's hosts are not read; list only those to use")
        by_itself = setting("deepspeed_multinode_launcher").get() not in ("standard", "nossh")
        return tuple(hostfile.read(str(setting("deepspeed_hostfile").get()))) if by_itself else ()

    def join(self, draft: Draft, rendezvous: Rendezvous) -> None:
        config = self._config(draft)
        for key, value in zip(_MEETING, (rendezvous.rank, rendezvous.address, rendezvous.port), strict=True):
            if value is not None:
                draft.options.set(f"--{key}", value)
                if config:
                    config.remove((key,))
        if rendezvous.is_for_anywhere:
            draft.options.remove("--role")  # people put the host's name there
        if rendezvous.launchers > 1 and self.engine(draft) == "deepspeed":
            hostfile.carry_variables(draft)
            # Any other way appends the whole environment, the probe's too, to ./.deepspeed_env.
            way = self.engine_setting(draft, "deepspeed_multinode_launcher")
            if way.get() != "standard":
                (way if draft.folder else FlagPlace(draft.options, "--deepspeed_multinode_launcher")).set("standard")
            if (hosts := self.engine_setting(draft, "deepspeed_hostfile")).present():
                hosts.clear()

    def bind(self, draft: Draft, port: int) -> None:
        draft.options.set("--main_process_port", str(port))

    def mixed_precision(self, draft: Draft) -> str | None:
        return text(self._value(draft, "mixed_precision") or None)  # YAML reads a bare no as false

    def engine(self, draft: Draft) -> str | None:
        kind = self._type(draft)
        return next((engine for engine, name in _TYPES.items() if name == kind), None)

    def switch_engine(self, draft: Draft, engine: str | None, world_size: int) -> None:
        super().switch_engine(draft, None, world_size)
        for use in list(draft.options.uses()):
            name = canonical(use.name)
            if name in ("multi_gpu", "use_deepspeed", "use_fsdp") or name.startswith(("fsdp_", *_DEEPSPEED_FLAGS)):
                draft.options.remove(name)
        config = self._config(draft)
        if config is None:
            settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO", "num_processes": world_size}
            config = Document.new("accelerate.yaml", settings)
            draft.attach(config, self._config_flag(draft))
        config.set(("distributed_type",), _TYPES.get(engine or "", "MULTI_GPU" if world_size > 1 else "NO"))
        config.remove(("deepspeed_config",))
        config.remove(("fsdp_config",))
        # accelerate refuses mixed_precision in its YAML beside a DeepSpeed file, but takes it as a flag.
        precision = config.get(("mixed_precision",))
        if engine == "deepspeed" and config.has(("mixed_precision",)):
            config.remove(("mixed_precision",))
            if precision and not draft.options.find("--mixed_precision"):
                draft.options.set("--mixed_precision", str(precision))

    def engine_setting(self, draft: Draft, key: str) -> Place:
        flag, config = _TextFlagPlace(draft.options, f"--{key}"), self._config(draft)
        if flag.present() or config is None:
            return flag
        block = "fsdp_config" if key.startswith("fsdp_") else "deepspeed_config"
        short = KeyPlace(config, (block, key.removeprefix("fsdp_")))  # accelerate adds the prefix where it is missing
        return short if short.present() else KeyPlace(config, (block, key))
