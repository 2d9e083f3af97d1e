"""LLaMA-Factory: a YAML with `key=value` overrides after it, or flags alone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autofit.analysis.code import Code
from autofit.config.diagnostics import Diagnostic, unknown_keys, unknown_value
from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.config.refs import NOWHERE, FlagRef, KeyRef, SettingRef, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.core.candidate import Candidate, Values
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.problem import Constraint, JobConstraints, Obstacle, Problem
from autofit.core.workload import Workload
from autofit.engines.deepspeed import DEEPSPEED
from autofit.frameworks.base import Framework, FrameworkCommand
from autofit.frameworks.checkpointing_settings import CheckpointingSettings
from autofit.frameworks.describing import Describer
from autofit.frameworks.own_script import TRAINER_SOURCES
from autofit.knobs import KNOBS
from autofit.knobs.optimizer import EIGHT_BIT_DEFAULT
from autofit.knobs.spelling import SWITCH, Spelling
from autofit.launchers import allocation
from autofit.launchers.base import Command, Launcher, NodeSettings, Placement, Rendezvous, Shape
from autofit.launchers.torchrun import node_count

_REFERENCE = re.compile(r"\$\{(oc\.env:)?([^${}]+)\}")
# The shardings that its argument check refuses beside each of these settings.
_REFUSES = {
    **dict.fromkeys(("pure_bf16", "use_unsloth", "predict_with_generate", "pissa_init"), DEEPSPEED.weight_shardings),
    **dict.fromkeys(("use_galore", "use_apollo"), DEEPSPEED.shardings),
}


def _is_enabled(environment: Mapping[str, str], name: str, default: str = "0") -> bool:
    return environment.get(name, default).lower() in ("true", "y", "1")


class _ByVariables(Launcher):
    """The torchrun that `llamafactory-cli train` starts for several GPUs, which is set up by variables."""

    def world_size(self, gpus: int | None) -> int | None:
        if _is_enabled(self.environment, "FORCE_TORCHRUN") or (gpus or 0) > 1:
            per_node = whole_number(self.environment.get("NPROC_PER_NODE")) or gpus
            return per_node * self.rendezvous().launchers if per_node else None
        return None if gpus is None else 1

    def rendezvous(self) -> Rendezvous:
        run_id = self.environment.get("RDZV_ID") or None
        bounds = [self.environment.get(name, "") for name in ("MIN_NNODES", "MAX_NNODES")]
        nodes = ":".join(bounds) if run_id and all(bounds) else self.environment.get("NNODES", "1")
        if node_count(nodes) == 1:
            return Rendezvous()
        if "MASTER_PORT" not in self.environment:
            raise UsageError("without MASTER_PORT, LLaMA-Factory picks another port on each node", "export one.")
        return Rendezvous(
            launchers=node_count(nodes),
            rank=self.environment.get("NODE_RANK", "0"),
            address=self.environment.get("MASTER_ADDR", "127.0.0.1"),
            port=self.environment["MASTER_PORT"],
            run_id=run_id,
            ranks_itself=run_id is not None,
        )

    def apply(self, placement: Placement) -> None:
        if placement.process_group_ranks == 1 and not _is_enabled(self.environment, "FORCE_TORCHRUN"):
            self.environment.update(FORCE_TORCHRUN="1", OPTIM_TORCH="0")  # the allocator stays as it was
        if placement.ranks:
            self.environment.setdefault("NPROC_PER_NODE", str(placement.ranks // self.rendezvous().launchers))
        rendezvous = placement.rendezvous
        if rendezvous and rendezvous.launchers > 1:
            self.editor.export(NNODES=str(rendezvous.launchers), NODE_RANK=rendezvous.rank)
            self.editor.export(MASTER_ADDR=rendezvous.address, MASTER_PORT=rendezvous.port, RDZV_ID=rendezvous.run_id)
        if placement.port:
            self.environment["MASTER_PORT"] = str(placement.port)

    def stated_shape(self) -> Shape:
        nodes, per_node = (whole_number(self.environment.get(name)) or None for name in ("NNODES", "NPROC_PER_NODE"))
        return Shape(nodes=nodes, gpus_per_node=per_node)

    def node_settings(self, shape: Shape) -> NodeSettings:
        if shape.nodes == 1 and self.stated_shape() == Shape():
            return NodeSettings()  # it takes every GPU by itself
        elastic = dict.fromkeys(sorted(self.environment.keys() & {"MIN_NNODES", "MAX_NNODES"}), allocation.NODES)
        # Unless it is forced, it starts no torchrun on a node with one GPU, whatever NNODES says.
        return NodeSettings(variables={"FORCE_TORCHRUN": "1", **allocation.NODE_VARIABLES, **elastic})


class _Command(FrameworkCommand):
    names = ("llamafactory-cli", "lmf")
    modules = ("llamafactory.cli",)

    @classmethod
    def read(cls, program: list[str], words: list[str], installed: Installed) -> Command:
        if words[:1] != ["train"]:
            raise OutOfScopeError("of LLaMA-Factory's commands, only train can be tuned")
        return cls(_ByVariables, program, [], "train", words[1:])

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        # It joins its arguments with spaces, and splits them again for torchrun.
        if spaced := next((word for word in arguments if word not in self.arguments and word.split() != [word]), None):
            hint = "give --out a folder inside the working folder, or one without spaces."
            raise UsageError(f"llamafactory-cli would split {spaced!r} at its spaces", hint)
        return super().join(options, arguments)

    def claim_allocator(self, editor: JobEditor, ranks: int) -> None:
        starts_torchrun = ranks > 1 or _is_enabled(editor.environment, "FORCE_TORCHRUN")
        if starts_torchrun and _is_enabled(editor.environment, "OPTIM_TORCH", "1"):  # it overwrites the user's own
            editor.environment.update(
                OPTIM_TORCH="0", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", TORCH_NCCL_AVOID_RECORD_STREAMS="1"
            )


@dataclass
class _Interpolated(KeyRef):
    """A key in whose value OmegaConf fills in ${other_key} and ${oc.env:NAME}."""

    script: ScriptSettings

    def get(self) -> Any:
        value = super().get()
        return _REFERENCE.sub(self._filled, value) if isinstance(value, str) else value

    def _filled(self, reference: re.Match[str]) -> str:
        name, _, default = reference[2].partition(",")
        if reference[1]:
            return self.script.editor.environment.get(name, default or reference[0])
        value = self.script.top_level().get(name, NOWHERE).get()
        return reference[0] if value is None else str(value)


class _Settings(ScriptSettings):
    def find_all(self, name: str) -> Iterator[SettingRef]:
        for ref in super().find_all(name):
            yield _Interpolated(ref.document, ref.keys, self) if isinstance(ref, KeyRef) else ref


class _Checkpointing(CheckpointingSettings):
    offload_key = "use_unsloth_gc"

    def every(self) -> SettingRef:
        """It replaces the model's method with one that checkpoints every layer."""
        return NOWHERE


class LlamaFactory(Framework):
    name = "LLaMA-Factory"
    package = "llamafactory"
    command = _Command
    spellings = {  # noqa: RUF012
        "micro_batch": (Spelling(("per_device_train_batch_size",)),),
        "accumulation": (Spelling(("gradient_accumulation_steps",)),),
        "checkpointing": (
            Spelling(("disable_gradient_checkpointing",), {"off": True, "on": False}),
            # Trainer's own switch can turn it on as well, but not off.
            Spelling(("gradient_checkpointing", "activation_checkpointing"), {}, False),
        ),
        "attention": (Spelling(("flash_attn",), {"eager": "disabled", "sdpa": "sdpa", "flash": "fa2"}),),
        "fused_loss": (Spelling(("enable_liger_kernel",), SWITCH), Spelling(("use_liger_kernel",), {}, False)),
        "eval_batch": (Spelling(("per_device_eval_batch_size",)),),
        "quantization": (Spelling(("quantization_bit",), {"none": None, "8bit": 8, "4bit": 4}),),
        "cutoff": (Spelling(("cutoff_len",)),),
        "optimizer": (Spelling(("optim",), {"8bit": EIGHT_BIT_DEFAULT}),),
    }
    schemas = ("llamafactory/hparams/*_args.py", *TRAINER_SOURCES)
    default_knobs = {"cutoff": 2048}  # noqa: RUF012
    default_paths = {"dataset_dir": "data", "output_dir": None}  # noqa: RUF012
    trusted_from_trainer = ("on", "offload")
    loads_for_engine = True
    refuses_repeated_keys = True  # OmegaConf does
    may_drop_flash = True
    script_class = _Settings
    checkpointing_class = _Checkpointing

    @classmethod
    def detect(cls, code: Code) -> bool:
        imports = re.search(r"^\s*from llamafactory\.train\.tuner import run_exp", code.text, re.M)
        return bool(imports) and "run_exp()" in code.text and not re.search(r"argparse|sys\.argv", code.text)

    def out_of_scope(self) -> str | None:
        if self.script.get("stage") == "ppo":
            return "PPO generates while it trains, which cannot be vetted"
        if "${" in str(self.script.get("deepspeed")):
            return "its DeepSpeed config is named by an interpolation that autofit cannot follow"
        environment = self.script.editor.environment
        used = [name for name in ("use_kt", "use_hyper_parallel") if self.script.is_on(name)]
        used += [name for name in ("USE_RAY", "USE_MCA", "USE_KT", "USE_V1") if _is_enabled(environment, name)]
        return f"with {used[0]} it does not train data-parallel through Trainer" if used else None

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        constants = self.installed.source("llamafactory/extras/constants.py")
        if kinds := re.search(r"class AttentionFunction.*\n((    .*\n|\n)+)", constants):
            yield from unknown_value("flash_attn", self.script.find("flash_attn"), re.findall(r'= "(\w+)"', kinds[1]))
        yield from unknown_value("stage", self.script.find("stage"), ("pt", "sft", "rm", "ppo", "dpo", "kto"))
        known = set(self.script.fields)
        refs = self.script.top_level()
        if self.script.configs:
            for name in [name for name, ref in refs.items() if isinstance(ref, FlagRef)]:
                hint = f"write {name}={refs.pop(name).get()}."
                yield Diagnostic(f"LLaMA-Factory takes no flag such as --{name} beside a config", hint)
        else:  # argparse takes a negation, and any beginning of a flag
            known |= {f"no_{name}" for name in known}
            refs = {name: ref for name, ref in refs.items() if not any(flag.startswith(name) for flag in known)}
        if known:
            fate = "ignores it" if _is_enabled(self.script.editor.environment, "ALLOW_EXTRA_ARGS") else None
            yield from unknown_keys(refs, known, self.name, fate)

    def read(self) -> Values:
        values = {"checkpointing": "on", **super().read()}
        if self.script.is_on("disable_gradient_checkpointing"):
            values["checkpointing"] = "off"
        return values

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = super().constraints(given)
        fixed = dict(constraints.fixed)
        forbidden = list(constraints.forbidden)
        if self.script.get("tokenized_path"):
            cause = "it is ignored once tokenized_path holds the data"
            fixed["cutoff"] = Obstacle(cause, "remove tokenized_path to bring it in")
        if self.script.get("stage") not in (None, "sft", "pt"):
            forbidden.append(Constraint({"fused_loss": ("on",)}, "this stage needs the logits"))
        blockers = [name for name in ("pissa_init", "resize_vocab") if self.script.is_on(name)]
        if self.script.get("quantization_method") not in (None, "bnb"):
            blockers.append("quantization_method")
        if self.script.get("finetuning_type") not in (None, "lora", "oft"):
            cause = "LLaMA-Factory quantizes only under adapters"
            fixed["quantization"] = Obstacle(cause, "finetuning_type lora would bring it in")
        elif blockers:
            cause = f"{blockers[0]} stands in the way of bitsandbytes"
            fixed["quantization"] = Obstacle(cause, "remove it to bring it in")
        for name in filter(self.script.is_on, _REFUSES):
            forbidden.append(Constraint({"sharding": _REFUSES[name]}, f"LLaMA-Factory refuses it with {name}"))
        if self.script.is_on("use_badam") and self.script.facts.topology.ranks > 1:
            others = tuple(name for name in KNOBS["sharding"].choices if name not in DEEPSPEED.weight_shardings)
            forbidden.append(Constraint({"sharding": others}, "on several GPUs, BAdam needs ZeRO-3"))
        return replace(constraints, fixed=fixed, forbidden=tuple(forbidden))

    def apply(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        # A value that refers to a tuned key, such as an output folder named after the batch size, stays what it was.
        tuned = {name for knob in changes for spelling in self.knobs.spellings(knob) for name in spelling.names}
        for name, ref in self.script.top_level().items():
            if isinstance(ref, KeyRef) and tuned & {key for _, key in _REFERENCE.findall(str(ref.get()))}:
                value = self.script.get(name)
                if isinstance(value, str) and value.isdigit():  # a reference to a number alone gives that number
                    value = int(value)
                ref.set(value)
        super().apply(changes, candidate, problem)

    def describe(self, describer: Describer) -> Workload:
        """It loads in 16 bits, and widens what is trained unless it is told pure_bf16."""
        has_adapters = self.script.get("finetuning_type") in (None, "lora")
        trained_bits = 16 if self.script.is_on("pure_bf16") else 32
        workload = describer.workload(has_adapters, lora_targets=(), reentrant=True, pixels=768 * 768)
        return replace(
            workload,
            task="dpo" if self.script.get("stage") in ("dpo", "rm", "kto") else "sft",
            weight_bits=16 if has_adapters else trained_bits,
            adapter_bits=trained_bits,
            freezes_tower=not self.script.find("freeze_vision_tower") or self.script.is_on("freeze_vision_tower"),
            loads_onto_device=True,
            reentrant=workload.reentrant and self.script.facts.fsdp_version != 2,
        )
