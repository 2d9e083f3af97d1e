"""Reads and writes any knob in a script's settings, by the knob's spellings."""

import re
from collections.abc import Mapping
from dataclasses import replace

from autofit.config.refs import SettingRef, VariableRef, truth, whole_number
from autofit.config.script_settings import ScriptSettings
from autofit.config.setting_roles import Setting
from autofit.core.candidate import Candidate, Value, Values
from autofit.core.errors import UsageError
from autofit.core.problem import Constraint, JobConstraints, Obstacle
from autofit.engines import engine_of
from autofit.frameworks.checkpointing_settings import CheckpointingSettings
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.domains import Numbers
from autofit.knobs.optimizer import EIGHT_BIT, FULL_WIDTH
from autofit.knobs.spelling import NOT_TRAINING, SWITCH, Spelling

Spellings = Mapping[str, tuple[Spelling, ...]]  # by knob
SPELLINGS = {knob.name: knob.spellings for knob in KNOBS.values() if knob.spellings}
LIKELY = {knob.name: re.compile(knob.likely_names) for knob in KNOBS.values() if knob.likely_names}
# The samples of an update, from which a script may work out its accumulation.
UPDATE = re.compile(NOT_TRAINING + r".*batch(_size)?$")
# The fields of TrainingArguments that hold a knob's number.
TRAINER_NUMBERS = {knob: SPELLINGS[knob][0].names[0] for knob in (*SPLIT, "eval_batch")}


class KnobSettings:
    """The settings of one job that hold its knobs."""

    def __init__(
        self,
        script: ScriptSettings,
        own_spellings: Spellings,
        checkpointing: CheckpointingSettings,
        mapped: Mapping[str, str],
    ) -> None:
        self.script = script
        self.facts = script.facts
        self.checkpointing = checkpointing
        self._own_spellings = own_spellings
        self._mapped: dict[str, tuple[Spelling, SettingRef]] = {}
        for knob, text in mapped.items():
            if knob not in SPELLINGS:
                raise UsageError(f"{knob} cannot be mapped", "autofit sets it through the launcher; drop this --map.")
            name, ref = script.mapped(knob, text)
            self._mapped[knob] = for_mapped(knob, name), ref

    def spellings(self, knob: str) -> tuple[Spelling, ...]:
        """The framework's own, or the usual ones with only the names that it declares, if any are known."""
        usual = KNOBS[knob].spellings
        if knob in self._own_spellings or not self.script.fields:
            return self._own_spellings.get(knob, usual)
        declared = ((one, tuple(name for name in one.names if name in self.script.fields)) for one in usual)
        return tuple(replace(spelling, names=names) for spelling, names in declared if names)

    def _in_force(self, knob: str) -> Value:
        if self.facts.trainer and knob in TRAINER_NUMBERS:
            return vars(self.facts.trainer)[TRAINER_NUMBERS[knob]] or self.facts.knobs.get(knob)
        return self.facts.knobs.get(knob)

    def _may_hold(self, knob: str, spelling: Spelling, name: str, number: int | None) -> bool:
        """A loose name such as batch_size counts only if it holds the number that is in force."""
        is_loose = spelling.values is None and name != spelling.names[0]
        return not is_loose or self._in_force(knob) in (None, number)

    def _present(self, knob: str) -> list[tuple[Spelling, SettingRef]]:
        """For each spelling that the job uses, where it does."""
        if knob in self._mapped:
            return [self._mapped[knob]]
        found = []
        for spelling in self.spellings(knob):
            named = ((name, ref) for name in spelling.names for ref in self.script.find_all(name))
            refs = [ref for name, ref in named if self._may_hold(knob, spelling, name, whole_number(ref.get()))]
            found += [(spelling, ref) for ref in refs[:1]]
        return found

    def _ref_for(self, knob: str, value: Value) -> tuple[Spelling, SettingRef] | None:
        """Where the job sets the knob in a way that can say this value, or else where it would take it."""
        found = next(((spelling, ref) for spelling, ref in self._present(knob) if spelling.says(value)), None)
        if found or knob in self._mapped:
            return found
        for spelling in self.spellings(knob):
            for name in spelling.names:
                ref = self.script.offer(name)
                if ref and spelling.says(value) and self._may_hold(knob, spelling, name, self.script.default(name)):
                    return spelling, ref
        return None

    def _quantized_storage(self) -> SettingRef:
        return self.script.ref("bnb_4bit_quant_storage") or self.script.ref("bnb_4bit_quant_storage_dtype")

    def in_variables(self) -> list[Setting]:
        """Knobs that the script takes from the environment, which belong to the job as flags do."""
        refs = (ref for knob in SPELLINGS for _, ref in self._present(knob))
        return [Setting(ref.name, ref.get(), ref) for ref in refs if isinstance(ref, VariableRef) and ref.present()]

    def read(self) -> Values:
        values: Values = {}
        for knob in SPELLINGS:
            for spelling, ref in self._present(knob):
                value = decode(knob, spelling, ref.get())
                if value is not None and is_unsaid(knob, values.get(knob)):
                    values[knob] = value
            if knob not in values and not KNOBS[knob].choices:
                names = (name for spelling in self.spellings(knob)[:1] for name in spelling.names)
                defaults = (number_for(knob, self.script.default(name)) for name in names)
                values[knob] = next((default for default in defaults if default is not None), None)
        values["checkpointing"] = self.checkpointing.read(values.get("checkpointing"))
        named = [ref.get() for _, ref in self._present("optimizer")]
        optimizer = self.facts.trainer.optim if self.facts.trainer else str(named)
        if "8bit" in optimizer:
            values["optimizer"] = "8bit"
        return {knob: value for knob, value in values.items() if value is not None}

    def can_write(self, knob: str, value: Value) -> bool:
        if knob == "checkpointing" and value not in SWITCH:
            is_on = (
                value == "offload" and self.facts.knobs.get(knob) == "on" and bool(self.checkpointing.engine_offload)
            )
            return (is_on or self.can_write(knob, "on")) and bool(self.checkpointing.setting(value))
        return self._ref_for(knob, value) is not None

    def constraints(self, given: Candidate, framework_name: str) -> JobConstraints:
        """The knobs and the values that have no setting."""
        fixed = {}
        forbidden = []
        for knob in SPELLINGS:
            # Any number stands for all of them.
            others: list[Value] = [value for value in KNOBS[knob].choices if value != given[knob]] or [1]
            missing = [value for value in others if not self.can_write(knob, value)]
            if missing == others:
                next_step = f"if it has, name its place with --map {knob}=PLACE"
                fixed[knob] = Obstacle(f"the installed {framework_name} has no setting for it", next_step)
            elif missing:
                reason = f"{framework_name} has no setting for this value"
                forbidden.append(Constraint({knob: tuple(map(str, missing))}, reason))
        has_storage = bool(self._quantized_storage())
        pads = bool(self.script.ref("pad_to_multiple_of"))
        return JobConstraints(
            fixed=fixed, forbidden=tuple(forbidden), sets_quantized_storage=has_storage, pads_on_request=pads
        )

    def write(self, changes: Values, candidate: Candidate) -> None:
        engine = engine_of(candidate)
        if candidate.optimizer == "own" and not (engine.offload_replaces_optimizer and candidate.offload != "none"):
            # An offload had replaced the 8-bit optimizer that the job names, so it has trained with a full one.
            for _, ref in self._present("optimizer"):
                if re.fullmatch(r"\w*adamw\w*8bit", str(ref.get())):
                    ref.set(FULL_WIDTH)
        for knob, value in changes.items():
            if knob == "checkpointing":
                self.checkpointing.write(value)
                value = "off" if value == "off" else "on"
            if value is not None:
                self._write_knob(knob, value)
        if candidate.quantization == "4bit" and engine.flattens_weights and {"quantization", "sharding"} & set(changes):
            dtype = "float16" if self.facts.trainer and self.facts.trainer.fp16 else "bfloat16"
            if self.facts.model and self.facts.model.frozen_bits == 32:
                dtype = "float32"
            self._quantized_storage().set(dtype)

    def _write_knob(self, knob: str, value: int | str) -> None:
        chosen = self._ref_for(knob, value)
        if chosen is None:
            return
        for spelling, ref in self._present(knob):
            if spelling.has_other_values and decode(knob, spelling, ref.get()) is None:
                continue
            if not spelling.says(value) and spelling.otherwise is not None:
                ref.set(spelling.otherwise)
            elif value in ("none", "off", "usual") and spelling.values and spelling.says(value):  # two may both be on
                ref.set(spelling.values[str(value)])
        spelling, ref = chosen
        spelled = value if spelling.values is None else spelling.values[str(value)]
        if knob == "optimizer":  # one that is paged stays so
            spelled = EIGHT_BIT.get(str(ref.get()), spelled)
        ref.set(spelled)


def is_unsaid(knob: str, value: Value) -> bool:
    """Whether one setting's value leaves it to another, as load_in_4bit: false does."""
    return value in (None, KNOBS[knob].default or "none")


def number_for(knob: str, raw: object) -> int | None:
    """None unless it is one of the knob's numbers: a cutoff of 0 or -1 means that there is none."""
    number = whole_number(raw)
    domain = KNOBS[knob].domain
    is_valid = number is not None and isinstance(domain, Numbers) and number >= domain.least
    return number if is_valid else None


def decode(knob: str, spelling: Spelling, raw: object) -> Value:
    if spelling.values is None:
        return number_for(knob, raw)
    for value, spelled in spelling.values.items():
        matches = truth(raw) is spelled if isinstance(spelled, bool) else str(raw) == str(spelled)
        if matches:
            return value
    return None


def is_batch_setting(name: str) -> bool:
    usual = any(name in spelling.names for knob in SPLIT for spelling in SPELLINGS[knob])
    return usual or any(pattern.match(name) for pattern in (UPDATE, *(LIKELY[knob] for knob in SPLIT)))


def for_mapped(knob: str, name: str) -> Spelling:
    """The values to write to a setting that --map has named."""
    known = next((spelling for spelling in SPELLINGS[knob] if name in spelling.names), None)
    if known is None and knob == "quantization":
        bits = next((value for value in ("4bit", "8bit") if value[0] in name), None)
        if bits:
            return Spelling((name,), {bits: True, "none": False})
        return Spelling((name,), {value: value for value in KNOBS[knob].choices})
    return known or SPELLINGS[knob][0]
