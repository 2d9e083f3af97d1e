"""Axolotl: one flat YAML, which flags may override. It drops keys that it does not know without a word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from autofit.analysis.code import Code
from autofit.config.argv import Argv
from autofit.config.diagnostics import Diagnostic, unknown_keys
from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.config.refs import NOWHERE, KeyRef, SettingRef, where, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.core.candidate import Candidate, Value, Values
from autofit.core.errors import OutOfScopeError, UsageError, choices_hint
from autofit.core.problem import Constraint, JobConstraints, Obstacle, Problem
from autofit.core.workload import Workload
from autofit.engines.base import EngineConfig
from autofit.engines.deepspeed.settings import DeepSpeedSettings
from autofit.engines.fsdp import FSDP
from autofit.engines.fsdp.settings import STRATEGIES, FsdpSettings, generated, reshards, version_for
from autofit.engines.sequence import SequenceSettings
from autofit.frameworks.base import Framework, FrameworkCommand
from autofit.frameworks.checkpointing_settings import CheckpointingSettings
from autofit.frameworks.describing import Describer
from autofit.knobs import SPLIT, fused_optimizer
from autofit.knobs.attention import IMPLEMENTATIONS
from autofit.knobs.optimizer import EIGHT_BIT_DEFAULT
from autofit.knobs.spelling import SWITCH, Spelling
from autofit.launchers import accelerate, torchrun
from autofit.launchers.accelerate import Accelerate
from autofit.launchers.base import Command, Launcher
from autofit.launchers.python import Python
from autofit.launchers.torchrun import Torchrun

_LAUNCHERS: dict[str, type[Launcher]] = {"accelerate": Accelerate, "torchrun": Torchrun, "python": Python}
_NODE_OPTIONS = {"accelerate": accelerate.NODE_OPTIONS, "torchrun": torchrun.NODE_OPTIONS}
_SCHEMA = "axolotl/utils/schemas/*.py"
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_FUSED = "liger_fused_linear_cross_entropy"
_OLD_ATTENTION = {"flash_attention": "flash", "sdp_attention": "sdpa", "eager_attention": "eager"}
_OTHER_ATTENTION = ("xformers_attention", "flex_attention", "sage_attention")
_NESTED_FSDP = re.compile(r"--(no[-_])?fsdp[-_]config(\.|__)")
_PARALLEL = ("tensor_parallel_size", "expert_parallel_size")
_RING = ("context_parallel_size", "sequence_parallel_degree")  # and its older name


class _Command(FrameworkCommand):
    """`axolotl train CONFIG [--launcher NAME] [OVERRIDES] [-- LAUNCHER'S OPTIONS]`."""

    names = ("axolotl",)
    modules = ("axolotl.cli.main",)

    @classmethod
    def read(cls, program: list[str], words: list[str], installed: Installed) -> Command:
        end = words.index("--") if "--" in words else len(words)
        own = Argv(words[1:end])
        if words[:1] != ["train"] or own.find("--cloud"):
            raise OutOfScopeError("of Axolotl's commands, only train can be tuned, and without --cloud")
        name = own.get("--launcher") or "accelerate"
        if name not in _LAUNCHERS:
            raise UsageError(f"Axolotl has no launcher {name!r}", choices_hint(name, _LAUNCHERS))
        # It hands the launcher whatever it does not know, also from before the "--".
        options = own.take_out((*_LAUNCHERS[name].launcher_only, *_NODE_OPTIONS.get(name, ()))) + words[end + 1 :]
        return cls(_LAUNCHERS[name], program, options, "train", own.words)

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        words = [*self.program, self.target, *arguments]
        return [*words, "--", *options] if options else words

    def claim_allocator(self, editor: JobEditor, ranks: int) -> None:
        # It fills in the first of the two variables that is unset, and torch prefers the older one.
        older = ",roundup_power2_divisions:16" if "PYTORCH_ALLOC_CONF" in editor.environment else ""
        editor.environment.setdefault("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:True{older}")


@dataclass
class _Overridden(KeyRef):
    """A key that a flag overrides. It is written to the file, since the two commands spell switches differently."""

    argv: Argv

    def _flags(self) -> list[str]:
        return [negation + separator.join(self.keys) for negation in ("", "no_") for separator in (".", "__")]

    def present(self) -> bool:
        return self.argv.find(*self._flags()) is not None

    def get(self) -> Any:
        if use := self.argv.find(*self._flags()[:2]):  # without the negations
            return True if use.value is None else use.value
        return False

    def set(self, value: object) -> None:
        self.clear()
        super().set(value)

    def clear(self) -> None:
        self.argv.remove(*self._flags())
        if self.document.has(self.keys):
            super().set(None)


class _Settings(ScriptSettings):
    def find_all(self, name: str) -> Iterator[SettingRef]:
        for config in self.configs[:1]:
            refs = (_Overridden(config, (name,), self.editor.arguments), KeyRef(config, (name,)))
            yield from [ref for ref in refs if ref.present()][:1]

    def offer(self, name: str) -> SettingRef:
        is_taken = name in self.fields or name == _FUSED or not self.fields
        return KeyRef(self.configs[0], (name,)) if self.configs and is_taken else NOWHERE

    def default(self, name: str) -> int | None:
        return None


class _Fsdp(FsdpSettings):
    """FSDP in `fsdp_version` and `fsdp_config`, from which Axolotl decides how to load and save."""

    def _in_script(self) -> SettingRef:
        return next((ref for ref in map(self.script.find, ("fsdp_config", "fsdp")) if ref.is_on()), NOWHERE)

    def _script_setting(self, key: str) -> SettingRef:
        flag = _Overridden(self.script.configs[0], ("fsdp_config", key), self.editor.arguments)
        return flag if flag.present() else super()._script_setting(key)

    def clear(self) -> None:
        arguments = self.editor.arguments
        arguments.remove(*(use.name for use in arguments.uses() if _NESTED_FSDP.match(use.name)))
        if self._in_script():
            for name in ("fsdp", "fsdp_config", "fsdp_version"):
                self.script.find(name).clear()

    def apply(self, candidate: Candidate, problem: Problem) -> None:
        if self.in_use() and not self._in_script():
            super().apply(candidate, problem)
            return
        version = version_for(candidate, problem)
        settings = {}
        if not self.in_use():
            if candidate.offload == "full":
                version = 1  # FSDP2 clips offloaded gradients through gloo, which Axolotl's process group lacks
            usual = generated(version, problem, candidate)
            settings = {key: value for key, value in usual.items() if key not in ("version", "backward_prefetch")}
        settings["offload_params"] = candidate.offload == "full"
        if version == 2:
            settings["reshard_after_forward"] = reshards(candidate)
        elif listed := self.script.ref("fsdp"):
            strategy = STRATEGIES[candidate.sharding]
            words = listed.get() if isinstance(listed.get(), list) else ["auto_wrap"]
            listed.set([strategy.lower(), *(word for word in words if "shard" not in word)])
            self.editor.environment["FSDP_SHARDING_STRATEGY"] = strategy  # it beats the list
        for key, value in settings.items():
            self._script_setting(key).set(value)
        if version != problem.facts.fsdp_version:
            self.script.ref("fsdp_version").set(version)
            if version == 2:
                self.drop_older_keys()
        # Axolotl passes on only what is true, and accelerate's defaults for these are true as well.
        for key in ("reshard_after_forward", "sync_module_states"):
            if settings.get(key) is False:
                self.editor.environment[f"FSDP_{key.upper()}"] = "false"


class _Checkpointing(CheckpointingSettings):
    offload_key = "activation_offloading"

    @property
    def offload_value(self) -> object:  # type: ignore[override]
        """A plain true turns recomputation off under adapters, which takes more memory than it frees."""
        return "hidden_states" if '"hidden_states"' in self.script.editor.installed.source(_SCHEMA) else True

    def selective(self) -> SettingRef:
        return self.script.ref("selective_checkpointing")

    def write(self, value: Value) -> None:
        super().write(value)
        if value == "selective":  # with no options it chooses the reentrant kind, which takes no policy
            self.option("use_reentrant").set(False)


class _Sequence(SequenceSettings):
    """Its own ring, which ring-flash-attn computes. It pads the batches itself, and lays out the device mesh."""

    def read(self, found: EngineConfig) -> None:
        found.knobs = {**found.knobs, "sequence_split": max(self.script.number(name) or 1 for name in _RING)}
        found.fixed["ulysses_split"] = Obstacle("Axolotl has no setting for it", "sequence_split does the same")
        if self.script.get("rl"):
            obstacle = Obstacle(
                "a preference loss sums over each whole answer, which its ring is not shown to do",
                "lower sequence_len instead",
            )
        elif not self.script.editor.installed.files("ring_flash_attn/__init__.py"):
            obstacle = Obstacle("Axolotl's ring needs ring-flash-attn", "install it and flash-attn to bring it in")
        else:
            return
        found.fixed["sequence_split"] = obstacle

    def apply(self, candidate: Candidate, problem: Problem) -> None:
        self.script.find(_RING[1]).clear()
        self.script.ref(_RING[0]).set(candidate.sequence_ranks)
        if self.script.get("dp_shard_size"):
            self.script.ref("dp_shard_size").set(problem.topology.under(candidate).data_ranks)


class _DeepSpeed(DeepSpeedSettings):
    shards_before_auto = True


class Axolotl(Framework):
    name = "Axolotl"
    package = "axolotl"
    command = _Command
    spellings = {  # noqa: RUF012
        "micro_batch": (Spelling(("micro_batch_size",)),),
        "accumulation": (Spelling(("gradient_accumulation_steps",)),),
        "checkpointing": (Spelling(("gradient_checkpointing",), SWITCH),),
        "attention": (
            Spelling(("attn_implementation",), IMPLEMENTATIONS),
            *(Spelling((name,), {value: True}, False) for name, value in _OLD_ATTENTION.items()),
            *(Spelling((name,), {}, False) for name in _OTHER_ATTENTION),
        ),
        "padding": (Spelling(("batch_flattening",), {"none": True, "usual": False}),),
        "fused_loss": (
            Spelling((_FUSED,), SWITCH, False),
            Spelling(("chunked_cross_entropy",), {"chunked": True, "off": False}, False),
        ),
        "fused_optimizer": (Spelling(("optimizer",), fused_optimizer.NAMES),),
        "eval_batch": (Spelling(("eval_batch_size",)),),
        "quantization": (
            Spelling(("load_in_4bit",), {"4bit": True, "none": False}, False),
            Spelling(("load_in_8bit",), {"8bit": True, "none": False}, False),
        ),
        "cutoff": (Spelling(("sequence_len",)),),
        "optimizer": (Spelling(("optimizer",), {"8bit": EIGHT_BIT_DEFAULT}),),
    }
    schemas = (_SCHEMA,)
    default_knobs = {"cutoff": 512}  # noqa: RUF012
    default_paths = {"output_dir": "model-out"}  # noqa: RUF012
    trusted_from_trainer = ()
    loads_for_engine = True
    evaluates_as_it_trains = True
    script_class = _Settings
    checkpointing_class = _Checkpointing
    sequence_class = _Sequence
    engine_classes = (_Fsdp, _DeepSpeed)

    @classmethod
    def detect(cls, code: Code) -> bool:
        return "fire.Fire(do_cli)" in code.text and bool(re.search(r"^from axolotl\b", code.text, re.M))

    def out_of_scope(self) -> str | None:
        if self.script.editor.arguments.find("--sweep"):
            return "with --sweep it trains several configs in turn, which cannot be vetted as one"
        if (method := self.script.get("rl")) in ("grpo", "gdpo", "ebft"):
            return f"{method.upper()} generates while it trains, which cannot be vetted"
        for name in _PARALLEL:
            if (self.script.number(name) or 1) > 1:
                return f"with {name} it is not only data-parallel, which cannot be vetted"
        if self.script.is_on("use_ray"):
            return "Ray starts its ranks, out of the probe's reach"
        if not self.script.configs and not self.script.editor.diagnostics:
            return "its config is not a YAML file on this machine"
        return None

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if (method := self.script.find("rl")).get() is True:
            yield Diagnostic(f"{where(method)}: rl is true, and Axolotl wants the method's name", "write rl: dpo.")
        if (update := self.script.find("batch_size")).get() and self.script.get("gradient_accumulation_steps"):
            message = f"{where(update)}: Axolotl takes batch_size or gradient_accumulation_steps, not both"
            yield Diagnostic(message, "remove batch_size.")
        if known := self.installed.fields(_SCHEMA, "axolotl/integrations/*/args.py"):
            known |= set(re.findall(r'alias="(\w+)"', self.installed.source(_SCHEMA)))
            refs = self.script.top_level()
            keys = {name: ref for name, ref in refs.items() if isinstance(ref, KeyRef) and ref.get() is not None}
            yield from unknown_keys(keys, known, self.name, "drops it without a word")

    def _plugins(self) -> list[object]:
        listed = self.script.get("plugins")
        return listed if isinstance(listed, list) else []

    def read(self) -> Values:
        values = super().read()
        micro_batch = values.get("micro_batch", 1)
        samples_per_update = whole_number(self.script.get("batch_size"))
        if samples_per_update and isinstance(micro_batch, int):
            values.setdefault("accumulation", max(samples_per_update // micro_batch, 1))
        if _LIGER not in self._plugins() and values.get("fused_loss") == "on":
            values["fused_loss"] = "chunked" if self.script.is_on("chunked_cross_entropy") else "off"
        return {"micro_batch": micro_batch, "eval_batch": micro_batch, **values}

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = super().constraints(given)
        fixed = dict(constraints.fixed)
        refused = list(constraints.forbidden)
        if self.script.get("adapter") not in ("lora", "qlora") or self.script.is_on("gptq"):
            cause = "Axolotl quantizes only plain weights under LoRA"
            fixed["quantization"] = Obstacle(cause, "adapter lora would bring it in")
        other_losses = ("rl", "cut_cross_entropy", "liger_cross_entropy")
        if name := next(filter(self.script.is_on, other_losses), None):
            reason = f"with {name} the loss is computed in another way"
            refused.append(Constraint({"fused_loss": ("chunked", "on")}, reason))
        if name := next(filter(self.script.is_on, ("rl", "sample_packing", "reward_model")), None):
            refused.append(Constraint({"padding": ("none",)}, f"with {name} its batches are made in another way"))
        reason = "Axolotl flattens batches only for flash attention"
        refused.append(Constraint({"padding": ("none",), "attention": ("eager", "sdpa")}, reason))
        reason = "Axolotl has hybrid sharding only through a device mesh"
        refused.append(Constraint({"sharding": ("fsdp_hybrid",)}, reason))
        if any(self.script.is_on(f"lora_{part}_kernel") for part in ("mlp", "qkv", "o")):
            refused.append(Constraint({"quantization": ("8bit",)}, "Axolotl refuses it with its LoRA kernels"))
        if self.script.get("rl") and self.script.facts.fsdp_version == 2:
            reason = "Axolotl refuses it with FSDP2 and rl"
            refused.append(Constraint({"engine": (FSDP.name,), "quantization": ("4bit",)}, reason))
        return replace(
            constraints,
            fixed=fixed,
            forbidden=tuple(refused),
            pads_on_request=True,
            has_own_ring=True,
            has_own_savings=True,
        )

    def apply(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        changes = dict(changes)
        if set(SPLIT) & set(changes):
            if self.script.get("batch_size"):
                self.script.find("batch_size").clear()
                changes["accumulation"] = candidate.accumulation
            if not self.script.get("eval_batch_size") and candidate.eval_batch:  # it would follow the micro-batch
                changes["eval_batch"] = candidate.eval_batch
        super().apply(changes, candidate, problem)
        if "quantization" in changes:
            self.script.ref("adapter").set("qlora" if candidate.quantization == "4bit" else "lora")
        if changes.get("fused_loss") == "on" and _LIGER not in self._plugins():
            self.script.ref("plugins").set([*self._plugins(), _LIGER])

    def resumes_only_own_split(self) -> bool:
        """A pack holds the tokens of a whole micro-batch."""
        return self.script.is_on("sample_packing")

    def describe(self, describer: Describer) -> Workload:
        has_adapters = self.script.get("adapter") in ("lora", "qlora")
        has_pairs = self.script.get("rl") in ("dpo", "ipo", "orpo", "simpo", "kto")
        workload = describer.workload(has_adapters, mixed_precision="bf16", reentrant=not self.script.get("rl"))
        return replace(
            workload,
            task="dpo" if has_pairs else "sft",
            weight_bits=32 if workload.mixed_precision == "no" else 16,
            keeps_logits=has_pairs,
            chunks_loss=self.script.is_on("cut_cross_entropy"),
            chunks_keep_logits=True,
            fuses_norms=self.script.is_on("liger_rms_norm"),
            quantizes_experts=self.script.is_on("quantize_moe_experts"),
            evaluates=any(map(self.script.is_on, ("val_set_size", "test_datasets"))),
            loads_onto_device=True,
        )
