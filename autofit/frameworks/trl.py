"""TRL: `trl sft`, `trl dpo`, and scripts built on its parser, by flags or with --config."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from autofit.analysis.code import Code
from autofit.config.diagnostics import Diagnostic
from autofit.config.refs import FlagRef, KeyRef, SettingRef, truth
from autofit.config.script_settings import ScriptSettings
from autofit.config.unknown_keys import name_here, unknown_keys
from autofit.core.candidate import Candidate, Values
from autofit.core.problem import JobConstraints
from autofit.frameworks.describing import Describer
from autofit.frameworks.own_script import TRAINER_SOURCES, OwnScript
from autofit.knobs import allocator

_GENERATING = re.compile(r"\b(GRPO|RLOO|PPO|OnlineDPO|GKD|NashMD|XPO|Distillation)Trainer\(")


class _Settings(ScriptSettings):
    def offer(self, name: str) -> SettingRef | None:
        """Each of its flags is a key of the config too, and that is where a job with a config keeps its settings."""
        offered = super().offer(name)
        config = FlagRef(self.editor.arguments, "--config")
        return (
            KeyRef(self.editor.follow(config), (name,))
            if isinstance(offered, FlagRef) and config.present()
            else offered
        )


class Trl(OwnScript):
    name, package, script_class = "TRL", "trl", _Settings
    _schemas = (*TRAINER_SOURCES, "trl/scripts/utils.py", "trl/trainer/[bmsdkr]*_config.py")
    _libraries = ("transformers", "trl")

    @classmethod
    def is_run_by(cls, code: Code) -> bool:
        return "TrlParser" in code.text

    def out_of_scope(self) -> str | None:
        trainer = _GENERATING.search(self._code.text)
        only = trainer and not re.search(r"\b(SFT|DPO|KTO|Reward)Trainer\(", self._code.text)
        return f"{trainer[0][:-1]} generates while it trains, which cannot be vetted" if trainer and only else None

    def claim_allocator(self) -> None:
        for place in (KeyRef(config, ("env", name)) for config in self.script.configs for name in allocator.VARIABLES):
            if place.present():
                self.script.editor.environment[place.keys[1]] = str(place.get())
                place.clear()

    def _parses_into_trainer_arguments(self) -> bool:
        return bool(self._code.sources)

    def _is_only_reader(self) -> bool:
        # Its own scripts pass over unknown keys of a config.
        return not self._code.sources or ("fail_with_unknown_args" not in self._code.text and super()._is_only_reader())

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if self._code.sources or not (known := self._installed.fields(*self._schemas)):
            return
        # The command hands what is unknown to its launcher, which refuses it unless it is one of its own options.
        known |= {"config", "env"}
        places = self.script.top_level()
        renamed = {name: places.pop(name) for name in list(places) if name not in known and name_here(name, known)}
        yield from unknown_keys(renamed, known, self.name)
        yield from unknown_keys(places, known, self.name, "hands it to its launcher")

    def _chunks_loss(self) -> bool:
        return '"fused_linear_cross_entropy": False' in self._installed.source("trl/trainer/sft_trainer.py")

    def usual_knobs(self) -> Values:
        return {"checkpointing": "on", "cutoff": 1024}

    def described(self, describer: Describer) -> dict[str, Any]:
        wide = re.search(
            r'dtype: [^=]*= field\(\s*default="float32"', self._installed.source("trl/trainer/model_config.py")
        )
        usual = {**self._usual_workload(), "mixed_precision": "bf16", "lora_rank": 16, "lora_dropout": 0.05}
        fields = describer.workload(truth(self._get("use_peft")), usual | ({"weight_bits": 32} if wide else {}))
        pairs = fields.get("task") == "dpo" or "dpo" in self.script.editor.target
        return fields | {
            "task": "dpo" if pairs else "sft",
            "chunks_loss": self._chunks_loss() and not pairs,
            "keeps_logits": True,
        }

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = super().constraints(given)
        fixed, trainer = dict(constraints.fixed), self._facts.trainer
        if self._chunks_loss() and trainer and "SFTTrainer" in trainer.trainer_classes:
            fixed.setdefault("fused_loss=on", "this TRL computes its loss in chunks already, and turns Liger's off")
        # Its trainers and scripts give a device_map only to quantized models, and none under ZeRO-3 or FSDP.
        return dataclasses.replace(constraints, fixed=fixed, places_by_engine=not self._code.sources)
