"""A program that takes its knobs as named settings. A framework adds its own names, and what it refuses."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autofit.analysis.code import Code
from autofit.analysis.declared import Declared
from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor
from autofit.config.installed import at_least
from autofit.config.refs import KeyRef, SettingRef, inside, truth, where, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.config.settings import Setting
from autofit.core.candidate import Candidate, Value, Values
from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.problem import Constraint, JobConstraints, Problem
from autofit.engines import engine_of
from autofit.engines.deepspeed.settings import DeepSpeed
from autofit.engines.fsdp.settings import Fsdp
from autofit.frameworks.describing import Describer
from autofit.frameworks.spellings import SPELLINGS, among, for_mapped, number_for
from autofit.knobs import KNOBS
from autofit.knobs.optimizer import EIGHT_BIT, FULL_WIDTH
from autofit.knobs.spelling import Spelling
from autofit.launchers.base import Launcher

_STORAGE = ("bnb_4bit_quant_storage", "bnb_4bit_quant_storage_dtype")


class Framework:
    name = "the script"
    package: str | None = None  # whose modules it is started as
    spellings: Mapping[str, tuple[Spelling, ...]] = {}  # where they differ from the knobs' usual ones
    schemas: tuple[str, ...] = ()  # the source files that declare all of its settings
    script_class: type[ScriptSettings] = ScriptSettings
    fsdp_class: type[Fsdp] = Fsdp
    takes_deepspeed = False  # it must be told of DeepSpeed itself, whatever the launcher

    def __init__(
        self, editor: JobEditor, launcher: Launcher, code: Code, facts: Facts, mapped: Mapping[str, str]
    ) -> None:
        self.script = self.script_class(editor, facts, code.text)
        self._facts, self._code, self._installed = facts, code, editor.installed
        self.deepspeed = DeepSpeed(self.script, launcher, by_script=self.takes_deepspeed)
        self.fsdp = self.fsdp_class(self.script, launcher)
        self._mapped: dict[str, tuple[Spelling, SettingRef]] = {}
        for knob, text in mapped.items():
            if knob not in SPELLINGS:
                raise UsageError(f"{knob} cannot be mapped", "autofit sets it through the launcher; drop this --map.")
            name, place = self.script.mapped(knob, text)
            self._mapped[knob] = for_mapped(knob, name), place
        self.deepspeed.open()
        self.fsdp.open()

    @classmethod
    def is_run_by(cls, code: Code) -> bool:
        """Whether this script is the framework's own entry point, or a copy of it."""
        return False

    def out_of_scope(self) -> str | None:
        """Why the job cannot be vetted, where its settings already tell."""
        return None

    def implied(self) -> list[Setting]:
        """Paths that it uses although the job does not name them."""
        return []

    def claim_allocator(self) -> None:
        """Moves the allocator's settings out of its own config, which would overwrite the variable."""

    def review(self) -> Iterator[Diagnostic]:
        """What is wrong with the settings, as far as it shows without a launch."""
        yield from self.deepspeed.review()
        for document in self.script.editor.documents:
            for key, first, again in document.repeated_keys():
                message = f"{document.path}, line {again}: {key} is already set on line {first}"
                fatal = self._refuses_repeats(document.path)
                yield Diagnostic(message, "remove one of them" + ("." if fatal else "; the last one counts."), fatal)
        for name in ("save_strategy", "eval_strategy", "evaluation_strategy", "logging_strategy"):
            place = self.script.find(name)
            if isinstance(place, KeyRef) and place.get() is False:
                message = f"{where(place)}: YAML reads a bare no as false, which is not one of {name}'s values"
                yield Diagnostic(message, f'write {name}: "no".', is_fault=self._is_only_reader())

    def _refuses_repeats(self, path: Path) -> bool:
        return False

    def _is_only_reader(self) -> bool:
        """Whether the settings go straight to the framework, with no code of the user's in between."""
        return self.package is not None

    def _get(self, name: str) -> Any:
        place = self.script.find(name)
        return place.get() if place else None

    def _put(self, name: str, value: Any) -> None:
        if place := self.script.place(name):
            place.set(value)

    def _spellings(self, knob: str) -> tuple[Spelling, ...]:
        if knob in self.spellings:
            return self.spellings[knob]
        return among(SPELLINGS[knob], self._installed.fields(*self.schemas))

    def _in_force(self, knob: str) -> Value:
        trainer = self._facts.trainer
        asked = {
            "micro_batch": trainer and trainer.per_device_train_batch_size,
            "accumulation": trainer and trainer.gradient_accumulation_steps,
            "eval_batch": trainer and trainer.per_device_eval_batch_size,
        }
        return asked.get(knob) or self._facts.knobs.get(knob)

    def _may_hold(self, knob: str, number: int | None) -> bool:
        return self._in_force(knob) in (None, number)

    def _present(self, knob: str) -> Iterator[tuple[Spelling, SettingRef]]:
        if knob in self._mapped:
            yield self._mapped[knob]
            return
        for spelling in self._spellings(knob):
            for name in spelling.names:
                # A loose name such as batch_size counts only if it holds the number that is in force.
                loose = spelling.values is None and name != spelling.names[0]
                places = self.script.find_all(name)
                if place := next((p for p in places if not loose or self._may_hold(knob, whole_number(p.get()))), None):
                    yield spelling, place
                    break

    def _place_for(self, knob: str, value: Value) -> tuple[Spelling, SettingRef] | None:
        found = next((pair for pair in self._present(knob) if pair[0].says(value)), None)
        if found or knob in self._mapped:
            return found
        offers = (
            (spelling, self.script.offer(name), name)
            for spelling in self._spellings(knob)
            if spelling.says(value)
            for name in spelling.names
        )
        for spelling, place, name in offers:
            loose = spelling.values is None and name != spelling.names[0]
            if place and not (loose and not self._may_hold(knob, self.script.default(name))):
                return spelling, place
        return None

    def _offload_place(self) -> SettingRef | None:
        """TRL's switch, or the key that transformers reads from the checkpointing options."""
        if place := self.script.place("activation_offloading"):
            return place
        if not (self._facts.model and self._facts.model.can_offload_checkpoints):
            return None
        new, old = "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"
        options = self.script.find(new) or self.script.find(old) or self.script.offer(new)
        return inside(options, "offload") if options else None

    def _offload_value(self) -> Any:
        return True

    def stated(self) -> Values:
        """The knobs that the job's flags and files state."""
        values: Values = {}
        for knob in SPELLINGS:
            for spelling, place in self._present(knob):
                if (value := _decode(knob, spelling, place)) is not None and values.get(knob) in (None, "none"):
                    values[knob] = value
            if knob not in values and not KNOBS[knob].choices:
                names = (name for spelling in self._spellings(knob)[:1] for name in spelling.names)
                defaults = (number_for(knob, self.script.default(name)) for name in names)
                values[knob] = next((default for default in defaults if default is not None), None)
        offload = self._offload_place()
        if offload and truth(offload.get()):
            values["checkpointing"] = "offload"
        optimizers = [place.get() for _, place in self._present("optimizer")]
        if "8bit" in str(self._facts.trainer.optim if self._facts.trainer else optimizers):
            values["optimizer"] = "8bit"
        return {knob: value for knob, value in values.items() if value is not None}

    def asked_of_trainer(self, stated: Values) -> Values:
        """What the TrainingArguments show of knobs that the job left at a default. A framework may bypass them."""
        trainer = self._facts.trainer
        assert trainer
        checkpointing = "offload" if stated.get("checkpointing") == "offload" else "on"
        return {
            "fused_loss": "on" if trainer.use_liger_kernel else "off",
            "checkpointing": checkpointing if trainer.gradient_checkpointing else "off",
        }

    # For a prediction, which has no launch to learn from.

    def uses_trainer(self) -> bool:
        return True

    def known_names(self) -> set[str]:
        """The settings that the installed libraries give it."""
        return set()

    def usual_knobs(self) -> Values:
        return {}

    def describer(self, declared: Declared) -> Describer:
        return Describer(self._get, declared, self._code.text)

    def described(self, describer: Describer) -> dict[str, Any]:
        """Fields of a Workload."""
        return describer.workload(None, self._usual_workload())

    def _usual_workload(self) -> dict[str, Any]:
        """What the installed transformers does unless it is told otherwise."""
        version, trainer = self._installed.versions.get("transformers"), self.uses_trainer()
        fused = trainer and at_least(version, 4, 55) and at_least(self._installed.versions.get("torch"), 2, 8)
        fifth = at_least(version, 5)
        return {
            "weight_bits": None if fifth else 32,
            "optimizer": "adamw_torch_fused" if fused else "adamw_torch",
            "reentrant": not fifth,
            "quantizes_experts": False,  # bitsandbytes knows only linear layers
            "keeps_logits": not (trainer and fifth),
        }

    def constraints(self, given: Candidate) -> JobConstraints:
        """Which values cannot be written, and why."""
        fixed = self.deepspeed.fixed(self._facts)
        for knob in SPELLINGS:
            values: list[Value] = [value for value in KNOBS[knob].choices or [1] if value != given[knob]] or [1]
            unwritable = [value for value in values if not self._can_write(knob, value)]
            if unwritable == values:
                fixed[knob] = self._why_fixed(knob, given)
            else:
                fixed.update({f"{knob}={value}": f"{self.name} has no setting for this value" for value in unwritable})
        return JobConstraints(
            fixed=fixed,
            sets_quantized_storage=any(map(self.script.place, _STORAGE)),
            bucket_elements=self.deepspeed.buffered_elements(),
            engine_owns_optimizer=self.deepspeed.owns_optimizer(),
        )

    def _why_fixed(self, knob: str, given: Candidate) -> str:
        """The cause, "; " and the next step."""
        return f"the installed {self.name} has no setting for it; if it has, name its place with --map {knob}=PLACE"

    def _with_own_loading(
        self, constraints: JobConstraints, fixed: dict[str, str], forbidden: list[Constraint]
    ) -> JobConstraints:
        """For a framework that loads the model itself, in the way that each engine needs."""
        fixed = {**constraints.fixed, **fixed}
        return dataclasses.replace(
            constraints, fixed=fixed, forbidden=tuple(forbidden), sets_quantized_storage=True, places_by_engine=True
        )

    def _can_write(self, knob: str, value: Value) -> bool:
        if (knob, value) == ("checkpointing", "offload"):
            return self._can_write(knob, "on") and self._offload_place() is not None
        return self._place_for(knob, value) is not None

    def write(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        if candidate.optimizer == "own" and not (
            engine_of(candidate).name == "deepspeed" and candidate.offload != "none"
        ):
            # ZeRO's offload had replaced the 8-bit optimizer that the job names, so it has trained with a full one.
            for _, place in list(self._present("optimizer")):
                if re.fullmatch(r"\w*adamw\w*8bit", str(place.get())):
                    place.set(FULL_WIDTH)
        for knob, value in changes.items():
            if knob == "checkpointing":
                offload = self._offload_place()
                if offload and (value == "offload") != truth(offload.get()):
                    offload.set(value == "offload" and self._offload_value())
                value = "on" if value == "offload" else value
            if knob in SPELLINGS and value is not None and (chosen := self._place_for(knob, value)):
                for spelling, place in list(self._present(knob)):
                    if not spelling.says(value) and spelling.otherwise is not None:
                        place.set(spelling.otherwise)
                    elif value in ("none", "off") and spelling.says(value):  # either of two switches may be on
                        place.set((spelling.values or {})[str(value)])
                self._set(*chosen, value)
        if (
            candidate.quantization == "4bit"
            and engine_of(candidate).name == "fsdp"
            and {"quantization", "sharding"} & set(changes)
        ):
            # FSDP flattens only floating-point tensors, all of one type.
            half = "float16" if self._facts.trainer and self._facts.trainer.fp16 else "bfloat16"
            wide = self._facts.model is not None and self._facts.model.frozen_bits == 32
            if place_of_storage := next(filter(None, map(self.script.place, _STORAGE)), None):
                place_of_storage.set("float32" if wide else half)

    def _set(self, spelling: Spelling, place: SettingRef, value: Value) -> None:
        written = value if spelling.values is None else spelling.values[str(value)]
        if value == "8bit" and isinstance(place.get(), str):
            written = EIGHT_BIT.get(place.get(), written)
        place.set(written)


def _decode(knob: str, spelling: Spelling, place: SettingRef) -> Value:
    raw = place.get()
    if spelling.values is None:
        return number_for(knob, raw)
    for value, written in spelling.values.items():
        if truth(raw) is written if isinstance(written, bool) else str(raw) == str(written):
            return value
    return None
