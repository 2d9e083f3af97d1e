"""`accelerate launch`. Its flags beat its YAML, and without --config_file the user's default YAML applies."""

import os
import re
from collections.abc import Iterator, Mapping

from autofit.config.argv import canonical
from autofit.config.diagnostics import Diagnostic, unknown_keys, unknown_value
from autofit.config.document import Document
from autofit.config.editor import JobEditor
from autofit.config.refs import NOWHERE, FlagRef, KeyRef, SettingRef, where, whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.launchers import allocation, hostfile
from autofit.launchers.base import Launcher, NodeSettings, Placement, Rendezvous, Shape

_TYPE_BY_FLAG = {"--cpu": "NO", "--use_deepspeed": "DEEPSPEED", "--use_fsdp": "FSDP", "--multi_gpu": "MULTI_GPU"}
_ALONE = ("NO", "FALSE")  # YAML reads a bare NO as false
_RENDEZVOUS = ("machine_rank", "main_process_ip", "main_process_port")
NODE_OPTIONS = (
    *("num_machines", "num_processes", *_RENDEZVOUS, "rdzv_backend", "gpu_ids", hostfile.ACCELERATE_KEY),
    *("deepspeed_multinode_launcher", "deepspeed_inclusion_filter", "deepspeed_exclusion_filter"),
)
_OTHER_OPTIONS = re.compile(
    r"config_file|mixed_precision|num_cpu_threads_per_process|tee|log_dir|role|rdzv_conf|max_restarts|monitor_interval|"
    r"vm|env|main_training_function|gradient_(accumulation_steps|clipping)|zero_stage|"
    r"(dynamo|deepspeed|offload|zero3|fsdp|megatron_lm|fp8|aws|mpirun|parallelism_config)_\w+"
)
_SCHEMA = "accelerate/commands/config/config_args.py"


def default_config(environment: Mapping[str, str]) -> str:
    cache = os.path.join(environment.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return os.path.expanduser(os.path.join(environment.get("HF_HOME", cache), "accelerate/default_config.yaml"))


class _TextFlagRef(FlagRef):
    """A flag that takes "true" and "false" as values, as accelerate's flags for engines do."""

    def _switch(self, on: bool) -> None:
        self.set(str(on).lower())


class Accelerate(Launcher):
    names = ("accelerate launch", "accelerate-launch")
    modules = ("accelerate.commands.launch",)
    valueless = (
        *("-h", "--help", "-q", "--quiet", "--cpu", "--multi_gpu", "--tpu", "--enable_cpu_affinity", "--debug"),
        *("--dynamo_use_fullgraph", "--dynamo_use_dynamic", "--dynamo_use_regional_compilation"),
        *("--use_deepspeed", "--use_fsdp", "--use_parallelism_config", "--use_megatron_lm", "--use_xpu", "--ipex"),
        *("--same_network", "-m", "--module", "--no_python", "--tpu_cluster", "--no_tpu_cluster", "--tpu_use_sudo"),
        *("--downcast_bf16", "--fp8_use_autocast_during_eval"),
    )
    launcher_only = (
        *("num_processes", "num_machines", "machine_rank", "main_process_port"),
        *("multi_gpu", "use_fsdp", "gpu_ids"),
    )
    node_specific = (hostfile.ACCELERATE_KEY, "role")

    def __init__(self, editor: JobEditor, config_flag: str = "--config_file") -> None:
        super().__init__(editor)
        self.config_flag = FlagRef(self.options, config_flag)
        self.config: Document | None = None
        default = default_config(self.environment)
        if self.config_flag.present():
            self.config = editor.follow(self.config_flag)
        elif os.path.isfile(default) and not self.options.find("--cpu"):
            self.config = editor.read(default)
            editor.attach(self.config, self.config_flag)  # so that run.sh does not depend on a file in someone's home
        if self.config and self.config not in editor.unreadable and "distributed_type" not in self.config.data:
            message = f"{self.config.path} has no distributed_type, so it is not one of accelerate's configs"
            editor.diagnostics.append(Diagnostic(message, "the script's own config goes after the script's name."))
        count = self.setting("num_processes")
        if count.get() is not None and not whole_number(count.get()) and self.distributed_type() not in _ALONE:
            message = f"{where(count)}: num_processes is {count.get()!r}"
            editor.diagnostics.append(Diagnostic(message, "set it to the number of GPUs to train on."))

    @classmethod
    def has_option(cls, flag: str) -> bool:
        name = canonical(flag)
        return name in (*NODE_OPTIONS, *map(canonical, cls.valueless)) or bool(_OTHER_OPTIONS.fullmatch(name))

    def key(self, *keys: str) -> SettingRef:
        """A key of its YAML, if it has one."""
        return KeyRef(self.config, keys) if self.config else NOWHERE

    def setting(self, *keys: str) -> SettingRef:
        """That key, unless the flag of its last name is given or there is no YAML."""
        flag = _TextFlagRef(self.options, f"--{keys[-1]}")
        return flag if flag.present() or not self.config else self.key(*keys)

    def _value(self, key: str) -> str | None:
        value = self.options.get(key) or self.key(key).get()
        return None if value in (None, "") else str(value)

    def distributed_type(self) -> str | None:
        for flag, kind in _TYPE_BY_FLAG.items():
            if self.options.find(flag):
                return kind
        return str(self.key("distributed_type").get()).upper() if self.config else None

    def review(self) -> Iterator[Diagnostic]:
        if self.distributed_type() == "MEGATRON_LM" or self.options.find("--use_megatron_lm"):
            raise OutOfScopeError("Megatron is not only data-parallel, which cannot be vetted")
        installed = self.editor.installed
        kind = self.key("distributed_type")
        if self.config and kind.present() and (known := installed.fields(_SCHEMA)):
            known |= set(re.findall(r'"(\w+)"', installed.source(_SCHEMA)))  # old keys that it converts
            yield from unknown_keys({key: self.key(key) for key in map(str, self.config.data)}, known, "accelerate")
            kinds = re.findall(r'^    ([A-Z_]+) = "\1"$', installed.source("accelerate/utils/dataclasses.py"), re.M)
            if kinds and kind.get() is not False:  # YAML reads a bare NO as false
                yield from unknown_value("distributed_type", kind, kinds, may_be_empty=False)
        yield from super().review()

    def _machines(self) -> int:
        return whole_number(self._value("num_machines")) or 1

    def world_size(self, gpus: int | None) -> int | None:
        kind = self.distributed_type()
        count = whole_number(self._value("num_processes"))
        if self._machines() > 1:
            return count
        if kind is None and gpus is not None:  # it turns on --multi_gpu by itself only if it sees several GPUs
            kind = "MULTI_GPU" if gpus > 1 else "NO"
        if kind in _ALONE:
            return 1
        if kind not in _TYPE_BY_FLAG.values():
            return None
        return (count or None) if gpus is None else (count or gpus or 1)

    def rendezvous(self) -> Rendezvous:
        rank, address, port = map(self._value, _RENDEZVOUS)
        count = self._machines()
        if count == 1:
            return Rendezvous(address=address, port=port)
        hosts = self._hosts()[:count]
        if not (address or hosts):
            hint = "add --main_process_ip with the first's."
            raise UsageError(f"accelerate has {count} machines and no main_process_ip", hint)
        return Rendezvous(
            launchers=count,
            rank=rank or "0",
            address=address or hosts[0],
            port=port or "29500",
            ranks_itself=self.options.get("rdzv_backend") not in (None, "static"),  # its default beats the YAML
            hosts=hosts,
        )

    def _runner_option(self, key: str) -> SettingRef:
        """A setting for the `deepspeed` launcher, to which it hands a job of that type on several nodes."""
        return self.setting("deepspeed_config", key) if self.distributed_type() == "DEEPSPEED" else NOWHERE

    def _hosts(self) -> tuple[str, ...]:
        """Unless it is told "standard" or "nossh", accelerate has DeepSpeed reach the other nodes through pdsh."""
        if any(self._runner_option(f"deepspeed_{kind}_filter").get() for kind in ("inclusion", "exclusion")):
            raise OutOfScopeError("accelerate's filters for DeepSpeed's hosts are not read; list only those to use")
        way = self._runner_option("deepspeed_multinode_launcher")
        if not way or way.get() in ("standard", "nossh"):
            return ()
        return tuple(hostfile.read(str(self._runner_option(hostfile.ACCELERATE_KEY).get())))

    def apply(self, placement: Placement) -> None:
        if placement.ranks and self._value("num_processes") is None:
            self.options.set("--num_processes", str(placement.ranks))
        if placement.rendezvous:
            self._join(placement.rendezvous)
        if placement.port:
            self.options.set("--main_process_port", str(placement.port))

    def _join(self, rendezvous: Rendezvous) -> None:
        for key, value in zip(_RENDEZVOUS, (rendezvous.rank, rendezvous.address, rendezvous.port), strict=True):
            if value is not None:
                self.options.set(f"--{key}", value)
                self.key(key).clear()
        if rendezvous.is_for_anywhere:
            self.options.remove("--role")  # people put the host's name there
        way = self._runner_option("deepspeed_multinode_launcher")
        if way and rendezvous.launchers > 1:
            hostfile.carry_variables(self.editor)
            # Any other way appends the whole environment, the probe's too, to ./.deepspeed_env.
            if way.get() != "standard":
                if self.editor.folder is None:  # no file is written
                    way = FlagRef(self.options, "--deepspeed_multinode_launcher")
                way.set("standard")
            self._runner_option(hostfile.ACCELERATE_KEY).clear()

    def stated_shape(self) -> Shape:
        ranks = whole_number(self._value("num_processes"))
        per_node = max(ranks // self._machines(), 1) if ranks else None
        return Shape(nodes=whole_number(self._value("num_machines")) or None, gpus_per_node=per_node)

    def node_settings(self, shape: Shape) -> NodeSettings:
        is_one_node = shape.nodes == 1
        if is_one_node and not self.config and not self.options.find(*NODE_OPTIONS, "multi_gpu"):
            return NodeSettings()  # it takes every GPU by itself
        is_unread = self.config in self.editor.unreadable
        kind = self.distributed_type()
        replaced: tuple[str, ...] = NODE_OPTIONS
        options = []
        # Without a config it turns on --multi_gpu only if it sees several GPUs, and would train on each node alone.
        trains_alone = kind in _ALONE or (kind is None and shape.gpus_per_node == 1)
        if is_one_node and shape.gpus_per_node == 1:
            replaced += ("multi_gpu",)  # which it refuses for one process
        elif trains_alone and not is_unread and not self.options.find("--cpu"):
            options.append("--multi_gpu")
        if self.key("gpu_ids").get() not in (None, "all"):
            options += ["--gpu_ids", "all"]
        if not is_one_node and (kind == "DEEPSPEED" or is_unread):  # any other needs ssh or a hostfile
            options += ["--deepspeed_multinode_launcher", "standard"]
        options += ["--num_machines", allocation.NODES, "--num_processes", allocation.GPUS]
        options += ["--machine_rank", allocation.NODE_RANK]
        if not is_one_node:
            options += ["--main_process_ip", allocation.ADDRESS, "--main_process_port", allocation.PORT]
        return NodeSettings(replaced=replaced, options=tuple(options))
