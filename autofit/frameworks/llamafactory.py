"""LLaMA-Factory: a YAML with `key=value` overrides after it, or flags alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.analysis.code import Code
from autofit.config.diagnostics import Diagnostic
from autofit.config.refs import FlagRef, KeyRef, SettingRef, truth
from autofit.config.script_settings import ScriptSettings
from autofit.config.settings import Setting
from autofit.config.unknown_keys import unknown_keys, unknown_value
from autofit.core.candidate import Candidate, Values
from autofit.core.problem import Constraint, JobConstraints, Problem
from autofit.frameworks.base import Framework
from autofit.frameworks.describing import Describer
from autofit.frameworks.own_script import TRAINER_SOURCES
from autofit.frameworks.spellings import SPELLINGS
from autofit.knobs.optimizer import EIGHT_BIT_DEFAULT
from autofit.knobs.spelling import SWITCH, Spelling
from autofit.launchers.llamafactory import is_enabled

_SCHEMAS = ("llamafactory/hparams/*_args.py", *TRAINER_SOURCES)
_CONSTANTS = "llamafactory/extras/constants.py"
_REFERENCE = re.compile(r"\$\{(oc\.env:)?([^${}]+)\}")
_ZERO = ("zero1", "zero2", "zero3")
# Settings that its argument check refuses beside these engines.
_REFUSES = {
    **dict.fromkeys(("pure_bf16", "use_unsloth", "predict_with_generate", "pissa_init"), ("zero3",)),
    **dict.fromkeys(("use_galore", "use_apollo"), _ZERO),
}


@dataclass
class _Interpolated(KeyRef):
    """OmegaConf fills in ${other_key} and ${oc.env:NAME}."""

    script: ScriptSettings

    def get(self) -> Any:
        def filled(match: re.Match[str]) -> str:
            name, _, default = match[2].partition(",")
            other = None if match[1] else self.script.top_level().get(name)
            value = self.script.editor.environment.get(name, default or None) if match[1] else other and other.get()
            return match[0] if value is None else str(value)

        value = super().get()
        return _REFERENCE.sub(filled, value) if isinstance(value, str) else value


class _Settings(ScriptSettings):
    def find_all(self, name: str) -> Iterator[SettingRef]:
        for place in super().find_all(name):
            yield _Interpolated(place.document, place.keys, self) if isinstance(place, KeyRef) else place


class LlamaFactory(Framework):
    script_class = _Settings
    schemas = _SCHEMAS
    name, package, takes_deepspeed = "LLaMA-Factory", "llamafactory", True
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

    @classmethod
    def is_run_by(cls, code: Code) -> bool:
        imports = re.search(r"^\s*from llamafactory\.train\.tuner import run_exp", code.text, re.M)
        return bool(imports) and "run_exp()" in code.text and not re.search(r"argparse|sys\.argv", code.text)

    def out_of_scope(self) -> str | None:
        if self._get("stage") == "ppo":
            return "PPO generates while it trains, which cannot be vetted"
        if "${" in str(self._get("deepspeed")):
            return "its DeepSpeed config is named by an interpolation that autofit cannot follow"
        used = [name for name in ("use_kt", "use_hyper_parallel") if truth(self._get(name))]
        used += [
            name
            for name in ("USE_RAY", "USE_MCA", "USE_KT", "USE_V1")
            if is_enabled(self.script.editor.environment, name)
        ]
        return f"with {used[0]} it does not train data-parallel through Trainer" if used else None

    def implied(self) -> list[Setting]:
        return [
            Setting("dataset_dir", self._get("dataset_dir") or "data"),
            Setting("output_dir", self._get("output_dir")),
        ]

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        places = self.script.top_level()
        kinds = re.search(r"class AttentionFunction.*\n((    .*\n|\n)+)", self._installed.source(_CONSTANTS))
        if kinds:
            yield from unknown_value("flash_attn", self.script.find("flash_attn"), re.findall(r'= "(\w+)"', kinds[1]))
        if self.script.configs:
            for name in [name for name, place in places.items() if isinstance(place, FlagRef)]:
                value = places.pop(name).get()
                yield Diagnostic(
                    f"LLaMA-Factory takes no flag such as --{name} beside a config", f"write {name}={value}."
                )
        if known := self._installed.fields(*_SCHEMAS):
            known |= {f"no_{name}" for name in known if not self.script.configs}
            lenient = is_enabled(self.script.editor.environment, "ALLOW_EXTRA_ARGS")
            # argparse takes any beginning of a flag.
            whole = {n: p for n, p in places.items() if self.script.configs or not any(k.startswith(n) for k in known)}
            yield from unknown_keys(whole, known, self.name, "ignores it" if lenient else None)

    def _refuses_repeats(self, path: Path) -> bool:
        return any(path == config.path and not config.is_json for config in self.script.configs)  # OmegaConf does

    def _offload_place(self) -> SettingRef | None:
        return self.script.place("use_unsloth_gc")

    def stated(self) -> Values:
        values = {"checkpointing": "on", **super().stated()}
        disabled = truth(self._get("disable_gradient_checkpointing"))
        return {**values, "checkpointing": "off"} if disabled else values

    def asked_of_trainer(self, stated: Values) -> Values:
        return {knob: value for knob, value in super().asked_of_trainer(stated).items() if value != "off"}

    def known_names(self) -> set[str]:
        return self._installed.fields(*_SCHEMAS) or {n for own in self.spellings.values() for n in own[0].names}

    def usual_knobs(self) -> Values:
        return {"cutoff": 2048}

    def described(self, describer: Describer) -> dict[str, Any]:
        """It loads in 16 bits, and widens what is trained unless it is told pure_bf16."""
        adapters, pure = self._get("finetuning_type") in (None, "lora"), truth(self._get("pure_bf16"))
        fields = describer.workload(adapters, {**self._usual_workload(), "lora_targets": "all", "reentrant": True})
        return fields | {
            "task": "dpo" if self._get("stage") in ("dpo", "rm") else "sft",
            "weight_bits": 16 if adapters or pure else 32,
            "adapter_bits": 16 if pure else 32,
            "reentrant": fields["reentrant"] and self.fsdp.version() != 2,
        }

    def constraints(self, given: Candidate) -> JobConstraints:
        fixed = {}
        if self._get("tokenized_path"):
            fixed["cutoff"] = "it is ignored once tokenized_path holds the data; remove tokenized_path to bring it in"
        if self._get("stage") not in (None, "sft", "pt"):
            fixed["fused_loss=on"] = "this stage needs the logits"
        blocker = next((name for name in ("pissa_init", "resize_vocab") if truth(self._get(name))), None)
        if blocker or self._get("quantization_method") not in (None, "bnb"):
            name = blocker or "quantization_method"
            fixed["quantization"] = f"{name} stands in the way of bitsandbytes; remove it to bring it in"
        if self._get("finetuning_type") not in (None, "lora", "oft"):
            fixed["quantization"] = (
                "LLaMA-Factory quantizes only under adapters; finetuning_type lora would bring it in"
            )
        forbidden = [
            Constraint({"sharding": shardings}, f"LLaMA-Factory refuses it with {name}")
            for name, shardings in _REFUSES.items()
            if truth(self._get(name))
        ]
        return self._with_own_loading(super().constraints(given), fixed, forbidden)

    def write(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        # A value that refers to a tuned key, such as an output folder named after the batch size, stays what it was.
        spelled = [knob for knob in changes if knob in SPELLINGS]
        tuned = {name for knob in spelled for spelling in self._spellings(knob) for name in spelling.names}
        for name, place in self.script.top_level().items():
            if isinstance(place, KeyRef) and tuned & {m[2] for m in _REFERENCE.finditer(str(place.get()))}:
                place.set(_as_read(self._get(name)))
        super().write(changes, candidate, problem)


def _as_read(value: Any) -> Any:
    """A reference to a number alone gives that number."""
    return int(value) if isinstance(value, str) and value.isdigit() else value
