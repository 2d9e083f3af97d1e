"""Axolotl: one flat YAML, which flags may override. It drops keys that it does not know without a word."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autofit.analysis.code import Code
from autofit.config.argv import Argv
from autofit.config.diagnostics import Diagnostic
from autofit.config.refs import KeyRef, SettingRef, truth, where, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.config.settings import Setting
from autofit.config.unknown_keys import unknown_keys
from autofit.core.candidate import Candidate, Values
from autofit.core.problem import Constraint, JobConstraints, Problem
from autofit.engines.fsdp.settings import Fsdp, generated, version_for
from autofit.frameworks.base import Framework
from autofit.frameworks.describing import Describer
from autofit.knobs.attention import IMPLEMENTATIONS
from autofit.knobs.optimizer import EIGHT_BIT_DEFAULT
from autofit.knobs.spelling import SWITCH, Spelling

_SCHEMA = "axolotl/utils/schemas/*.py"
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_FUSED = "liger_fused_linear_cross_entropy"
_OLD_ATTENTION = {"flash_attention": "flash", "sdp_attention": "sdpa", "eager_attention": "eager"}
_OTHER_ATTENTION = ("xformers_attention", "flex_attention", "sage_attention")
_NESTED_FSDP = re.compile(r"--(no[-_])?fsdp[-_]config(\.|__)")
_PARALLEL = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree", "expert_parallel_size")


@dataclass
class _Overridden(KeyRef):
    """A key that a flag overrides. It is written to the file, since the two commands spell switches differently."""

    words: Argv

    def _flags(self) -> list[str]:
        return [".".join(self.keys), "__".join(self.keys)]

    def present(self) -> bool:
        return any(self.words.find(prefix + flag) for flag in self._flags() for prefix in ("", "no_"))

    def get(self) -> Any:
        use = next(filter(None, map(self.words.find, self._flags())), None)
        return False if use is None else True if use.value is None else use.value

    def set(self, value: Any) -> None:
        self.clear()
        super().set(value)

    def clear(self) -> None:
        for flag in self._flags():
            self.words.remove(flag)
            self.words.remove(f"no_{flag}")
        if self.document.has(self.keys):
            super().set(None)


class _Settings(ScriptSettings):
    def find_all(self, name: str) -> Iterator[SettingRef]:
        for config in self.configs[:1]:
            places = (_Overridden(config, (name,), self.editor.arguments), KeyRef(config, (name,)))
            yield from [place for place in places if place.present()][:1]

    def offer(self, name: str) -> SettingRef | None:
        known = self.editor.installed.fields(_SCHEMA)
        return KeyRef(self.configs[0], (name,)) if self.configs and (name in known | {_FUSED} or not known) else None

    def default(self, name: str) -> int | None:
        return None


class _Fsdp(Fsdp):
    """In `fsdp_version` and `fsdp_config`, from which Axolotl decides how to load and save."""

    def _in_script(self) -> SettingRef | None:
        places = (self._script.find(name) for name in ("fsdp_config", "fsdp"))
        return next((place for place in places if place and truth(place.get())), None)

    def _script_setting(self, key: str) -> SettingRef | None:
        flag = _Overridden(self._script.configs[0], ("fsdp_config", key), self._editor.arguments)
        return flag if flag.present() else super()._script_setting(key)

    def clear(self) -> None:
        for flag in [use.name for use in self._editor.arguments.uses() if _NESTED_FSDP.match(use.name)]:
            self._editor.arguments.remove(flag)
        for name in ("fsdp", "fsdp_config", "fsdp_version") if self._in_script() else ():
            if place := self._script.find(name):
                place.clear()

    def write(self, candidate: Candidate, problem: Problem) -> None:
        if self.in_use() and not self._in_script():
            super().write(candidate, problem)
            return
        version, strategy = version_for(candidate, problem), self._script.place("fsdp")
        if candidate.offload == "full" and not self.in_use():
            version = 1  # FSDP2 clips offloaded gradients through gloo, which Axolotl's process group lacks
        settings = {} if self.in_use() else generated(version, problem)
        settings = {key: value for key, value in settings.items() if key not in ("version", "backward_prefetch")}
        settings["offload_params"] = candidate.offload == "full"
        if version == 2:
            settings["reshard_after_forward"] = candidate.sharding == "fsdp_full"
        elif strategy:
            words = strategy.get() if isinstance(strategy.get(), list) else ["auto_wrap"]
            strategy.set([self.strategy(candidate).lower(), *(word for word in words if "shard" not in word)])
            self._editor.environment["FSDP_SHARDING_STRATEGY"] = self.strategy(candidate)  # it beats the list
        for key, value in settings.items():
            if place := self._script_setting(key):
                place.set(value)
        if version != problem.facts.fsdp_version and (place := self._script.place("fsdp_version")):
            place.set(version)
        # Axolotl passes on only what is true, and accelerate's defaults for these are true as well.
        for key in ("reshard_after_forward", "sync_module_states"):
            if settings.get(key) is False:
                self._editor.environment[f"FSDP_{key.upper()}"] = "false"


class Axolotl(Framework):
    name, package, takes_deepspeed = "Axolotl", "axolotl", True
    script_class, fsdp_class = _Settings, _Fsdp
    schemas = (_SCHEMA,)
    spellings = {  # noqa: RUF012
        "micro_batch": (Spelling(("micro_batch_size",)),),
        "accumulation": (Spelling(("gradient_accumulation_steps",)),),
        "checkpointing": (Spelling(("gradient_checkpointing",), SWITCH),),
        "attention": (
            Spelling(("attn_implementation",), IMPLEMENTATIONS),
            *(Spelling((name,), {value: True}, False) for name, value in _OLD_ATTENTION.items()),
            *(Spelling((name,), {}, False) for name in _OTHER_ATTENTION),
        ),
        "fused_loss": (Spelling((_FUSED,), SWITCH),),
        "eval_batch": (Spelling(("eval_batch_size",)),),
        "quantization": (
            Spelling(("load_in_4bit",), {"4bit": True, "none": False}, False),
            Spelling(("load_in_8bit",), {"8bit": True, "none": False}, False),
        ),
        "cutoff": (Spelling(("sequence_len",)),),
        "optimizer": (Spelling(("optimizer",), {"8bit": EIGHT_BIT_DEFAULT}),),
    }

    @classmethod
    def is_run_by(cls, code: Code) -> bool:
        return "fire.Fire(do_cli)" in code.text and bool(re.search(r"^from axolotl\b", code.text, re.M))

    def out_of_scope(self) -> str | None:
        if (method := self._get("rl")) in ("grpo", "gdpo", "ebft"):
            return f"{method.upper()} generates while it trains, which cannot be vetted"
        if name := next((name for name in _PARALLEL if (whole_number(self._get(name)) or 1) > 1), None):
            return f"with {name} it is not only data-parallel, which cannot be vetted"
        if truth(self._get("use_ray")):
            return "Ray starts its ranks, out of the probe's reach"
        if not self.script.configs and not self.script.editor.diagnostics:
            return "its config is not a YAML file on this machine"
        return None

    def implied(self) -> list[Setting]:
        return [] if self._get("output_dir") else [Setting("output_dir", "model-out")]

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if (place := self.script.find("rl")) and isinstance(place.get(), bool) and place.get():
            yield Diagnostic(f"{where(place)}: rl is true, and Axolotl wants the method's name", "write rl: dpo.")
        if (place := self.script.find("batch_size")) and place.get() and self._get("gradient_accumulation_steps"):
            message = f"{where(place)}: Axolotl takes batch_size or gradient_accumulation_steps, not both"
            yield Diagnostic(message, "remove batch_size.")
        if known := self._installed.fields(_SCHEMA, "axolotl/integrations/*/args.py"):
            known |= set(re.findall(r'alias="(\w+)"', self._installed.source(_SCHEMA)))
            keys = {n: p for n, p in self.script.top_level().items() if isinstance(p, KeyRef) and p.get() is not None}
            yield from unknown_keys(keys, known, self.name, "drops it without a word")

    def _offload_place(self) -> SettingRef | None:
        return self.script.place("activation_offloading")

    def _offload_value(self) -> Any:
        # A plain true turns recomputation off under adapters, which takes more memory than it frees.
        return "hidden_states" if '"hidden_states"' in self._installed.source(_SCHEMA) else True

    def _plugins(self) -> list[Any]:
        listed = self._get("plugins")
        return listed if isinstance(listed, list) else []

    def stated(self) -> Values:
        values = super().stated()
        size, update = values.get("micro_batch", 1), whole_number(self._get("batch_size"))
        if update and isinstance(size, int):
            values.setdefault("accumulation", max(update // size, 1))
        if _LIGER not in self._plugins():
            values.pop("fused_loss", None)
        return {"micro_batch": size, "eval_batch": size, **values}

    def asked_of_trainer(self, stated: Values) -> Values:
        return {}

    def usual_knobs(self) -> Values:
        return {"cutoff": 512}

    def described(self, describer: Describer) -> dict[str, Any]:
        usual = {**self._usual_workload(), "mixed_precision": "bf16", "reentrant": not self._get("rl")}
        fields = describer.workload(self._get("adapter") in ("lora", "qlora"), usual)
        pairs = self._get("rl") in ("dpo", "ipo", "orpo", "simpo")
        return fields | {
            "task": "dpo" if pairs else "sft",
            "weight_bits": 32 if fields["mixed_precision"] == "no" else 16,
            "keeps_logits": pairs,
            "chunks_loss": any(truth(self._get(name)) for name in ("cut_cross_entropy", "chunked_cross_entropy")),
            "fuses_norms": truth(self._get("liger_rms_norm")),
            "quantizes_experts": truth(self._get("quantize_moe_experts")),
        }

    def constraints(self, given: Candidate) -> JobConstraints:
        fixed = {}
        if self._get("adapter") not in ("lora", "qlora") or truth(self._get("gptq")):
            fixed["quantization"] = "Axolotl quantizes only plain weights under LoRA; adapter lora would bring it in"
        others = ("rl", "cut_cross_entropy", "chunked_cross_entropy", "liger_cross_entropy")
        if name := next((name for name in others if truth(self._get(name))), None):
            fixed["fused_loss=on"] = f"with {name} the loss is computed in another way"
        forbidden = [
            Constraint({"sharding": ("fsdp_hybrid",)}, "Axolotl has hybrid sharding only through a device mesh")
        ]
        if any(truth(self._get(f"lora_{part}_kernel")) for part in ("mlp", "qkv", "o")):
            forbidden.append(Constraint({"quantization": ("8bit",)}, "Axolotl refuses it with its LoRA kernels"))
        if self._get("rl") and self._facts.fsdp_version == 2:
            forbidden.append(
                Constraint({"engine": ("fsdp",), "quantization": ("4bit",)}, "Axolotl refuses it with FSDP2 and rl")
            )
        return self._with_own_loading(super().constraints(given), fixed, forbidden)

    def write(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        changes = dict(changes)
        if {"micro_batch", "accumulation"} & set(changes):
            if (update := self.script.find("batch_size")) and update.get():
                update.clear()
                changes["accumulation"] = candidate.accumulation
            if not self._get("eval_batch_size") and candidate.eval_batch:  # it would follow the micro-batch
                changes["eval_batch"] = candidate.eval_batch
        super().write(changes, candidate, problem)
        if "quantization" in changes:
            self._put("adapter", "qlora" if candidate.quantization == "4bit" else "lora")
        if changes.get("fused_loss") == "on" and _LIGER not in self._plugins():
            self._put("plugins", [*self._plugins(), _LIGER])
