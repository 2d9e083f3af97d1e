"""The user's own script, on Trainer or on a plain Accelerate loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.knobs import KNOBS, Candidate, Value, Values
from autofit.core.problem import Problem, Traits
from autofit.job.frameworks.spellings import EIGHT_BIT, SPELLINGS, Spelling, for_mapped
from autofit.job.places import Place, inside, truth, whole_number
from autofit.job.script import Script

_STORAGE = ("bnb_4bit_quant_storage", "bnb_4bit_quant_storage_dtype")


class OwnScript:
    def __init__(self, script: Script, facts: Facts, mapped: Mapping[str, str]) -> None:
        self._script, self._facts = script, facts
        self._mapped: dict[str, tuple[Spelling, Place]] = {}
        for knob, text in mapped.items():
            if knob not in SPELLINGS:
                raise UsageError(f"{knob} cannot be mapped", "autofit sets it through the launcher; drop this --map.")
            name, place = script.mapped(knob, text)
            self._mapped[knob] = for_mapped(knob, name), place

    def _in_force(self, knob: str) -> Value:
        trainer = self._facts.trainer
        asked = {
            "micro_batch": trainer and trainer.per_device_train_batch_size,
            "accumulation": trainer and trainer.gradient_accumulation_steps,
            "eval_batch": trainer and trainer.per_device_eval_batch_size,
        }
        return asked.get(knob) or self._facts.knobs.get(knob)

    def _present(self, knob: str) -> Iterator[tuple[Spelling, Place]]:
        if knob in self._mapped:
            yield self._mapped[knob]
            return
        for spelling in SPELLINGS[knob]:
            for name in spelling.names:
                place = self._script.find(name)
                # A loose name such as batch_size counts only if it holds the number that is in force.
                loose = spelling.values is None and name != spelling.names[0]
                if place and not (loose and self._in_force(knob) not in (None, whole_number(place.get()))):
                    yield spelling, place
                    break

    def _place_for(self, knob: str, value: Value) -> tuple[Spelling, Place] | None:
        found = next((pair for pair in self._present(knob) if pair[0].says(value)), None)
        if found or knob in self._mapped:
            return found
        offers = (
            (spelling, self._script.offer(name), name)
            for spelling in SPELLINGS[knob]
            if spelling.says(value)
            for name in spelling.names
        )
        for spelling, place, name in offers:
            loose = spelling.values is None and name != spelling.names[0]
            if place and not (loose and self._in_force(knob) not in (None, self._script.default(name))):
                return spelling, place
        return None

    def _offload_place(self) -> Place | None:
        """TRL's switch, or the key that transformers reads from the checkpointing options."""
        if place := self._script.place("activation_offloading"):
            return place
        if not (self._facts.model and self._facts.model.can_offload_checkpoints):
            return None
        new, old = "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"
        options = self._script.find(new) or self._script.find(old) or self._script.offer(new)
        return inside(options, "offload") if options else None

    def stated(self) -> Values:
        values: Values = {}
        for knob in SPELLINGS:
            for spelling, place in self._present(knob):
                if (value := _decode(spelling, place)) is not None and values.get(knob) in (None, "none"):
                    values[knob] = value
            if knob not in values and not KNOBS[knob].values:
                defaults = (self._script.default(name) for name in SPELLINGS[knob][0].names)
                values[knob] = next((default for default in defaults if default and default > 0), None)
        offload = self._offload_place()
        if offload and truth(offload.get()):
            values["checkpointing"] = "offload"
        if "8bit" in str(self._facts.trainer.optim if self._facts.trainer else ""):
            values["optimizer"] = "8bit"
        return {knob: value for knob, value in values.items() if value is not None}

    def traits(self, given: Candidate) -> Traits:
        fixed = {}
        for knob in SPELLINGS:
            hint = f"take it as an argument or config key, or name its place: --map {knob}=--FLAG"
            values: list[Value] = [value for value in KNOBS[knob].values or [1] if value != given[knob]] or [1]
            unwritable = [value for value in values if not self._can_write(knob, value)]
            if unwritable == values:
                fixed[knob] = f"the script has no setting for it that autofit knows; {hint}"
            else:
                fixed.update({f"{knob}={value}": "the script has no setting for this value" for value in unwritable})
        return Traits(fixed=fixed, sets_quantized_storage=any(map(self._script.place, _STORAGE)))

    def _can_write(self, knob: str, value: Value) -> bool:
        if (knob, value) == ("checkpointing", "offload"):
            return self._can_write(knob, "on") and self._offload_place() is not None
        return self._place_for(knob, value) is not None

    def write(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        for knob, value in changes.items():
            if knob == "checkpointing":
                offload = self._offload_place()
                if offload and (value == "offload") != truth(offload.get()):
                    offload.set(value == "offload")
                value = "on" if value == "offload" else value
            if knob in SPELLINGS and (chosen := self._place_for(knob, value)):
                for spelling, place in list(self._present(knob)):
                    if not spelling.says(value) and spelling.otherwise is not None:
                        place.set(spelling.otherwise)
                    elif value == "none":  # either of two switches may be the one that is on
                        place.set((spelling.values or {})[value])
                self._set(*chosen, value)
        if (
            candidate.quantization == "4bit"
            and candidate.engine == "fsdp"
            and {"quantization", "sharding"} & set(changes)
        ):
            # FSDP flattens only floating-point tensors, all of one type.
            half = "float16" if self._facts.trainer and self._facts.trainer.fp16 else "bfloat16"
            wide = self._facts.model is not None and self._facts.model.frozen_bits == 32
            if place_of_storage := next(filter(None, map(self._script.place, _STORAGE)), None):
                place_of_storage.set("float32" if wide else half)

    def _set(self, spelling: Spelling, place: Place, value: Value) -> None:
        written = value if spelling.values is None else spelling.values[str(value)]
        if value == "8bit" and isinstance(place.get(), str):
            written = EIGHT_BIT.get(place.get(), written)
        place.set(written)


def _decode(spelling: Spelling, place: Place) -> Value:
    raw = place.get()
    if spelling.values is None:
        return whole_number(raw) or None
    for value, written in spelling.values.items():
        if truth(raw) is written if isinstance(written, bool) else str(raw) == str(written):
            return value
    return None
