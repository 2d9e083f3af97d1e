"""A job's model, method and precision, from its settings and its code, by their usual names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from autofit.analysis.declared import Declared
from autofit.config.refs import truth, whole_number
from autofit.core.candidate import Values
from autofit.frameworks.spellings import SPELLINGS, number_for

_MODEL = (
    "model_name_or_path",
    "base_model",
    "model_name",
    "model_id",
    "model_path",
    "pretrained_model_name_or_path",
    "model",
)
_RANK = ("lora_rank", "lora_r", "r")
_TARGETS = ("lora_target", "lora_targets", "lora_target_modules", "target_modules")
_SWITCHES = ("use_peft", "use_peft_lora", "use_lora", "lora", "peft")
_NOTHING = (None, "", "None", "none", "null")


class Describer:
    """A setting beats the default in the script's parser, and that beats a literal in its calls."""

    def __init__(self, setting: Callable[[str], Any], declared: Declared, code: str) -> None:
        self._setting, self._declared, self._code = setting, declared, code

    def value(self, *names: str) -> Any:
        sources = (self._setting, self._declared.defaults.get, self._declared.literals.get)
        found = (source(name) for source in sources for name in names)
        return next((value for value in found if value not in _NOTHING and not isinstance(value, dict)), None)

    def knobs_in_code(self) -> Values:
        knobs: Values = {"checkpointing": "on"} if re.search(r"checkpointing_enable\(", self._code) else {}
        for knob, spellings in SPELLINGS.items():
            for spelling in spellings:
                value = self.value(*spelling.names)
                named = [name for name, own in (spelling.values or {}).items() if own == value and value is not None]
                found = number_for(knob, value) if spelling.values is None else next(iter(named), None)
                if found is not None and knobs.get(knob) in (None, "none"):
                    knobs[knob] = found
        return knobs

    def _adapters(self, has_them: bool | None, usual: Mapping[str, Any]) -> dict[str, Any]:
        rank, switch = self.value(*_RANK), self.value(*_SWITCHES)
        if has_them is None:
            has_them = (
                truth(switch)
                if switch is not None
                else bool(whole_number(rank)) or (rank is None and "LoraConfig(" in self._code)
            )
        if not has_them:
            return {"lora_rank": 0}
        targets = self.value(*_TARGETS) or usual.get("lora_targets", ("q_proj", "v_proj"))
        names = re.split(r"[,\s]+", targets.strip()) if isinstance(targets, str) else list(map(str, targets))
        every = truth(self.value("lora_target_linear")) or names in (["all"], ["all-linear"], ["all_linear"])
        dropout = str(self.value("lora_dropout"))
        return {
            "lora_rank": whole_number(rank) or usual.get("lora_rank", 8),
            "lora_targets": () if every else tuple(names),
            "lora_dropout": float(dropout) if re.fullmatch(r"0?\.\d+|0", dropout) else usual.get("lora_dropout", 0.0),
        }

    def workload(self, has_adapters: bool | None, usual: Mapping[str, Any]) -> dict[str, Any]:
        """Fields of a Workload. `usual` has the framework's values for what the job does not say."""
        model, dtype = self.value(*_MODEL), str(self.value("dtype", "torch_dtype"))
        switched = next((name for name in ("fp16", "bf16") if truth(self.value(name))), None)
        neither = self.value("bf16") is not None and not switched
        fused = self._declared.literals.get("fused") and "adamw_torch_fused"
        reentrant = self.value("use_reentrant", "use_reentrant_gc")
        said = {
            "model": model if isinstance(model, str) else None,
            "task": "dpo" if re.search(r"\b(DPO|CPO|ORPO)Trainer\(", self._code) else None,
            "weight_bits": 16 if "16" in dtype else 32 if "32" in dtype else None,
            "mixed_precision": switched or self.value("mixed_precision") or ("no" if neither else None),
            "optimizer": self.value("optim", "optimizer") or fused,
            "padded": not truth(self.value("packing")),
            "reentrant": None if reentrant is None else truth(reentrant),
            "widens_unquantized": "prepare_model_for_kbit_training(" in self._code,
            "adapter_bits": 16 if "autocast_adapter_dtype=False" in self._code else None,
        }
        stated = {name: value for name, value in said.items() if value is not None}
        return {**usual, **stated, **self._adapters(has_adapters, usual)}
