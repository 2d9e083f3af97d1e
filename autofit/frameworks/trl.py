"""TRL: `trl sft`, `trl dpo`, and scripts built on its parser, by flags or with --config."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autofit.analysis.code import Code
from autofit.config.argv import Argv, canonical
from autofit.config.diagnostics import Diagnostic, installed_name, unknown_keys
from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.config.reading import parse, read_text
from autofit.config.refs import NOWHERE, FlagRef, KeyRef, SettingRef, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.core.candidate import Candidate, Values
from autofit.core.errors import OutOfScopeError
from autofit.core.problem import Constraint, JobConstraints, Problem
from autofit.core.workload import Workload
from autofit.frameworks.base import FrameworkCommand
from autofit.frameworks.checkpointing_settings import CheckpointingSettings
from autofit.frameworks.describing import Describer
from autofit.frameworks.own_script import TRAINER_SOURCES, OwnScript
from autofit.knobs import KNOBS
from autofit.knobs.spelling import Spelling
from autofit.launchers import allocation
from autofit.launchers.accelerate import Accelerate, default_config
from autofit.launchers.base import Command, NodeSettings, Placement, Shape
from autofit.launchers.torchrun import Torchrun

_GENERATING = re.compile(r"\b(GRPO|RLOO|PPO|OnlineDPO|GKD|NashMD|XPO|Distillation)Trainer\(")
_SFT = "trl/trainer/sft_trainer.py"
_TRAINERS = ("sft", "dpo", "kto", "reward")
_GENERATING_COMMANDS = ("grpo", "rloo", "distillation")
_TORCHRUN_OPTIONS = (*Torchrun.launcher_only, "node_rank", "master_addr", "master_port", "max_restarts", "local_addr")
_ACCELERATE_OPTIONS = (
    *Accelerate.launcher_only,
    *("accelerate_config", "config_file", "main_process_ip", "mixed_precision", "dynamo_backend", "use_deepspeed"),
    *("deepspeed_config_file", "zero_stage", "zero3_init_flag", "zero3_save_16bit_model", "offload_param_device"),
    *("offload_optimizer_device", "fsdp_version", "fsdp_sharding_strategy", "fsdp_reshard_after_forward"),
    *("fsdp_offload_params", "fsdp_auto_wrap_policy", "fsdp_state_dict_type", "same_network"),
    *("deepspeed_multinode_launcher", "deepspeed_hostfile", "deepspeed_inclusion_filter", "deepspeed_exclusion_filter"),
)


def _move_options_from_config(editor: JobEditor) -> None:
    """The launcher's options may stand in the config as well. They move to the command, which wins in any case."""
    flag = FlagRef(editor.arguments, "--config")
    if not flag.present():
        return
    config = editor.follow(flag)
    for name in (*_TORCHRUN_OPTIONS, *_ACCELERATE_OPTIONS):
        # TRL resolves only the first --accelerate_config, and the job as given still has that in its file.
        option = "--config_file" if name == "accelerate_config" else f"--{name}"
        if config.has((name,)) and not editor.options.find(option):
            editor.options.set(option, str(config.get((name,))))
        config.remove((name,))


class _Accelerate(Accelerate):
    """`accelerate launch` as `trl` starts it, which also takes the name of a config that TRL ships, such as zero3."""

    def __init__(self, editor: JobEditor) -> None:
        _move_options_from_config(editor)
        flag = "--accelerate_config" if editor.options.find("--accelerate_config") else "--config_file"
        name = str(editor.options.get(flag))
        if name.isidentifier() and not os.path.isfile(name):
            for path in editor.installed.files(f"trl/accelerate_configs/{name}.yaml"):
                editor.options.set(flag, str(path))
        super().__init__(editor, flag)


class _Torchrun(Torchrun):
    """torchrun as `trl` starts it. With no options it takes every GPU, and on one GPU no launcher at all."""

    def __init__(self, editor: JobEditor) -> None:
        _move_options_from_config(editor)
        super().__init__(editor)

    def world_size(self, gpus: int | None) -> int | None:
        if self.options.find("--nproc_per_node"):
            return super().world_size(gpus)
        return None if gpus is None else max(gpus, 1) * self.rendezvous().launchers

    def apply(self, placement: Placement) -> None:
        nodes = self.rendezvous().launchers
        if placement.process_group_ranks and nodes == 1:
            self.options.set("--nproc_per_node", str(placement.process_group_ranks))
        is_open = not whole_number(self.options.get("--nproc_per_node"))
        if placement.ranks and is_open and (placement.ranks > 1 or self.options.words):
            self.options.set("--nproc_per_node", str(placement.ranks // nodes))
        super().apply(placement)

    def _bind(self, port: int) -> None:
        if self.options.words:
            super()._bind(port)
        else:
            self.environment["PET_MASTER_PORT"] = str(port)

    def node_settings(self, shape: Shape) -> NodeSettings:
        if shape.nodes == 1 and not self.options.words:
            return NodeSettings()
        settings = super().node_settings(shape)
        # A flag, since a node_rank in its config would beat the variable.
        return replace(settings, options=(*settings.options, "--node_rank", allocation.NODE_RANK), variables={})


class _Command(FrameworkCommand):
    """`trl sft` and its siblings. What their parser does not know goes to torchrun, or else to `accelerate launch`."""

    names = ("trl",)
    modules = ("trl.cli",)

    @classmethod
    def read(cls, program: list[str], words: list[str], installed: Installed) -> Command:
        target = "".join(words[:1])
        if target not in (*_TRAINERS, *_GENERATING_COMMANDS):
            raise OutOfScopeError(f"trl {target} generates or does not train; {', '.join(_TRAINERS)} can be tuned")
        arguments = Argv(words[1:], (*Torchrun.valueless, *Accelerate.valueless))
        options = arguments.take_out((*_TORCHRUN_OPTIONS, *_ACCELERATE_OPTIONS))
        used = {canonical(use.name) for use in Argv(options).uses()}
        path = Path(arguments.get("--config") or "")
        if os.path.isfile(path) and (config := parse(path, read_text(path))[0]):
            used |= set(config.data)
        if installed.files("trl/__init__.py"):
            has_torchrun = "torch.distributed.run" in installed.source("trl/cli/commands/training.py")
        else:  # it runs elsewhere, as in a container. Old and new releases alike take accelerate's options
            has_torchrun = not used.isdisjoint(_TORCHRUN_OPTIONS)
        by_default = used.isdisjoint(_TORCHRUN_OPTIONS) and os.path.isfile(default_config(installed.environment))
        launcher = _Accelerate if not has_torchrun or used & set(_ACCELERATE_OPTIONS) or by_default else _Torchrun
        return cls(launcher, program, options, target, arguments.words)

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        return [*self.program, self.target, *arguments, *options]


class _Settings(ScriptSettings):
    def offer(self, name: str) -> SettingRef:
        """Each of its flags is a key of the config too, and that is where a job with a config keeps its settings."""
        offered = super().offer(name)
        config = FlagRef(self.editor.arguments, "--config")
        if isinstance(offered, FlagRef) and config.present():
            return KeyRef(self.editor.follow(config), (name,))
        return offered


def _trains_sft(script: ScriptSettings) -> bool:
    trainer = script.facts.trainer
    return trainer is not None and "SFTTrainer" in trainer.trainer_classes


class _Checkpointing(CheckpointingSettings):
    def selective(self) -> SettingRef:
        is_known = '.get("selective")' in self.script.editor.installed.source(_SFT)
        option = self.option("selective")
        is_stated = self.script.facts.trainer is None and option.present()  # read without a launch
        return option if is_known and (is_stated or _trains_sft(self.script)) else NOWHERE


class Trl(OwnScript):
    name = "TRL"
    package = "trl"
    command = _Command
    schemas = (*TRAINER_SOURCES, "trl/scripts/utils.py", "trl/trainer/[bmsdkr]*_config.py")
    default_knobs = {"checkpointing": "on", "cutoff": 1024}  # noqa: RUF012
    variables_key = "env"
    spellings = {  # noqa: RUF012
        "fused_loss": (
            *KNOBS["fused_loss"].spellings,
            Spelling(("loss_type",), {"chunked": "chunked_nll"}, "nll", has_other_values=True),
        )
    }
    script_class = _Settings
    checkpointing_class = _Checkpointing
    _libraries = ("transformers", "trl")

    @property
    def is_only_reader(self) -> bool:  # type: ignore[override]
        # Its own scripts pass over unknown keys of a config.
        return not self.code.sources or ("fail_with_unknown_args" not in self.code.text and super().is_only_reader)

    @classmethod
    def detect(cls, code: Code) -> bool:
        return "TrlParser" in code.text

    def out_of_scope(self) -> str | None:
        if not self.code.sources and self.script.editor.target in _GENERATING_COMMANDS:
            return f"trl {self.script.editor.target} generates while it trains; {', '.join(_TRAINERS)} can be tuned"
        generating = _GENERATING.search(self.code.text)
        if generating and not re.search(r"\b(SFT|DPO|KTO|Reward)Trainer\(", self.code.text):
            return f"{generating[1]}Trainer generates while it trains, which cannot be vetted"
        return None

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if not self.code.sources and self.script.fields:
            # The command hands what is unknown to its launcher, which refuses it unless it is one of its own options.
            known = self.script.fields | {"config", "env"}
            refs = self.script.top_level()
            renamed = {name: refs.pop(name) for name in list(refs) if installed_name(name, known)}
            yield from unknown_keys(renamed, known, self.name)
            yield from unknown_keys(refs, known, self.name, "hands it to its launcher")

    def _chunks_loss(self) -> bool:
        """Whatever it is told."""
        return '"fused_linear_cross_entropy": False' in self.installed.source(_SFT)

    def read(self) -> Values:
        values = super().read()
        if self._chunks_loss() and values.get("fused_loss") == "chunked":  # a name that it still takes for its own loss
            values["fused_loss"] = "off"
        return values

    def _refusals(self, given: Candidate) -> Iterator[Constraint]:
        source = self.installed.source(_SFT)
        if not _trains_sft(self.script):
            yield Constraint({"fused_loss": ("chunked",)}, "only TRL's SFT has it")
            yield Constraint({"padding": ("none",)}, "only TRL's SFT has it")
            return
        if self._chunks_loss():
            reason = "this TRL computes its loss in chunks already, and turns Liger's off"
            yield Constraint({"fused_loss": ("chunked", "on")}, reason)
        elif "chunked_nll" not in source:
            yield Constraint({"fused_loss": ("chunked",)}, f"{self.installed.named('trl')} has no chunked loss")
        elif self.script.get("loss_type") not in (None, "nll", "chunked_nll"):
            yield Constraint({"fused_loss": ("chunked",)}, "the job has another loss_type")
        if self.script.is_on("packing"):
            yield Constraint({"padding": ("usual", "rebalanced", "none")}, "the job packs its samples")
        elif "`max_length` is not enforced" in source and given.cutoff:
            reason = f"{self.installed.named('trl')} refuses it with a max_length; upgrade it to bring it in"
            yield Constraint({"padding": ("none",)}, reason)

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = super().constraints(given)
        return replace(
            constraints,
            forbidden=(*constraints.forbidden, *self._refusals(given)),
            has_own_savings=True,
            adds_positions=_trains_sft(self.script) and "return_position_ids = True" in self.installed.source(_SFT),
            # Its trainers and scripts give a device_map only to quantized models, and none under ZeRO-3 or FSDP.
            places_by_engine=not self.code.sources,
        )

    def apply(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        super().apply(changes, candidate, problem)
        if problem.given.fused_loss == "chunked" and candidate.fused_loss == "off":  # it may be the default
            self.script.ref("loss_type").set("nll")

    def describe(self, describer: Describer) -> Workload:
        defaults = {"mixed_precision": "bf16", "lora_rank": 16, "lora_dropout": 0.05, "keeps_logits": True}
        model_config = self.installed.source("trl/trainer/model_config.py")
        if re.search(r'dtype: [^=]*= field\(\s*default="float32"', model_config):
            defaults["weight_bits"] = 32
        if re.search("dpo|kto|orpo|cpo|reward", self.script.editor.target):  # two sequences for each sample
            defaults["task"] = "dpo"
        workload = describer.workload(self.script.is_on("use_peft"), **defaults)
        return replace(
            workload, is_sft_trainer=workload.task == "sft", chunks_loss=self._chunks_loss() and workload.task == "sft"
        )
