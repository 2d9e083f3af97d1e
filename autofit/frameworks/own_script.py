"""The user's own script, with any kind of loop."""

import ast
import functools
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

from autofit.analysis import python_settings
from autofit.analysis.code import Code, text_of
from autofit.config.diagnostics import Diagnostic, installed_name, unknown_keys
from autofit.config.editor import JobEditor
from autofit.config.refs import SettingRef, as_mapped
from autofit.core.candidate import Candidate, Value, Values
from autofit.core.facts import Facts
from autofit.core.problem import JobConstraints, Obstacle, Problem
from autofit.core.topology import Topology
from autofit.engines.base import EngineSettings
from autofit.engines.deepspeed.own_api import OwnApi
from autofit.engines.in_code import InCode
from autofit.engines.lightning import STRATEGY_LOOPS, Strategy
from autofit.frameworks import literals
from autofit.frameworks.base import Framework
from autofit.frameworks.knob_settings import LIKELY, UPDATE, KnobSettings, number_for
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.spelling import Spelling
from autofit.launchers.base import Launcher

TRAINER_SOURCES = ("transformers/training_args*.py",)
_LENIENT = ("return_remaining_strings", "allow_extra_keys", "parse_known_args", "add_argument", "yaml.", "json.load")


class _GuessedKnobs(KnobSettings):
    """The knobs of a script that may have names of its own for them."""

    @functools.cached_property
    def _names(self) -> list[str]:
        return self.script.names()

    def spellings(self, knob: str) -> tuple[Spelling, ...]:
        """The usual names, or if the script has none of them, those of its own that read like one."""
        usual = self._own_spellings.get(knob, KNOBS[knob].spellings)
        if knob not in LIKELY or any(name in self._names for spelling in usual for name in spelling.names):
            return usual
        guesses = [name for name in self._names if LIKELY[knob].match(name) and self._suits(knob, name)]
        return (replace(usual[0], names=(*usual[0].names, *guesses)), *usual[1:])

    def _suits(self, knob: str, name: str) -> bool:
        if KNOBS[knob].choices:
            return str(self.script.get(name)).lower() in ("none", "true", "false", "yes", "no", "0", "1")
        number = number_for(knob, self.script.number(name))
        if number and knob == "cutoff" and self.facts.data:
            return number + 8 >= self.facts.data.longest
        return number is not None

    def update_size(self) -> tuple[SettingRef, Topology] | None:
        """A setting from which the script derives its accumulation, and the ranks whose samples it counts."""
        micro_batch = self._in_force("micro_batch")
        accumulation = self._in_force("accumulation") or self.facts.accelerator_accumulation
        own = self._ref_for("micro_batch", 1)
        if not (isinstance(micro_batch, int) and isinstance(accumulation, int) and own):
            return None
        sizes = {ranks.global_batch(micro_batch * accumulation): ranks for ranks in (self.facts.topology, Topology())}
        for name in filter(UPDATE.match, self._names):
            ref = self.script.ref(name)
            ranks = sizes.get(self.script.number(name) or 0)
            if ref and ranks and as_mapped(ref) != as_mapped(own[1]) and not self._ref_for("accumulation", 1):
                return ref, ranks
        return None

    def _ranks_counted(self, knob: str, number: int | None) -> Topology:
        """A script may divide its batch size or its accumulation among the ranks."""
        in_force = self._in_force(knob)
        ranks = self.facts.topology
        is_divided = knob in SPLIT and isinstance(in_force, int) and number == ranks.global_batch(in_force)
        return ranks if is_divided and self.facts.trainer is None else Topology()

    def _may_hold(self, knob: str, spelling: Spelling, name: str, number: int | None) -> bool:
        own = number and self._ranks_counted(knob, number).samples_per_rank(number)
        return super()._may_hold(knob, spelling, name, own)

    def _write_knob(self, knob: str, value: int | str) -> None:
        if isinstance(value, int) and (chosen := self._ref_for(knob, value)):
            value = self._ranks_counted(knob, self.script.number_at(chosen[1])).global_batch(value)
        super()._write_knob(knob, value)

    def can_write(self, knob: str, value: Value) -> bool:
        return super().can_write(knob, value) or (knob == "accumulation" and self.update_size() is not None)


class OwnScript(Framework):
    knobs_class = _GuessedKnobs
    knobs: _GuessedKnobs
    _libraries: tuple[str, ...] = ("transformers",)

    def __init__(self, editor: JobEditor, code: Code, facts: Facts, mapped: Mapping[str, str]) -> None:
        own_flags = python_settings.flags(code, editor.arguments.words)
        super().__init__(editor, code, replace(facts, flags=(*own_flags, *facts.flags)), mapped)

    def engine_setup(self, launcher: Launcher) -> EngineSettings | None:
        script = self.script.facts.script
        kind = script.loop if script else ""
        # Before any launch, the JSON must be found and checked all the same.
        if (
            not kind
            and "deepspeed.initialize(" in self.code.text
            and not re.search("Trainer|Accelerator", self.code.text)
        ):
            kind = "deepspeed"
        setups = {"torch": InCode, "deepspeed": OwnApi, **dict.fromkeys(STRATEGY_LOOPS, Strategy)}
        return setups[kind](self.script, launcher, self.code) if kind in setups else None

    @property
    def schemas(self) -> tuple[str, ...]:  # type: ignore[override]
        """A module's code is not read, so it is taken to parse TrainingArguments."""
        return TRAINER_SOURCES if "HfArgumentParser" in self.code.text or not self.code.sources else ()

    @property
    def uses_trainer(self) -> bool:  # type: ignore[override]
        return bool(self.schemas) or "Trainer" in self.code.text

    @property
    def is_only_reader(self) -> bool:  # type: ignore[override]
        """Whether its parser knows only classes of the libraries and of the script, and takes nothing else."""
        seen = set(self._libraries)
        for node in self.code.nodes(ast.ImportFrom):
            if str(node.module).startswith(self._libraries):
                seen |= {alias.asname or alias.name for alias in node.names}
        for definition in self.code.nodes(ast.ClassDef):
            if all(_names_in(base) <= seen for base in definition.bases):
                seen.add(definition.name)
        calls = self.code.nodes(ast.Call)
        parsers = [call for call in calls if text_of(call.func).endswith(("HfArgumentParser", "TrlParser"))]
        is_lenient = any(word in self.code.text for word in _LENIENT)
        return bool(parsers) and not is_lenient and all(_names_in(call) <= seen for call in parsers)

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if self.code.sources and self.script.fields:
            known = self.script.fields | set(re.findall(r"^[ \t]+(\w+) ?:", self.code.text, re.M))  # its own fields too
            renamed = {name: ref for name, ref in self.script.top_level().items() if installed_name(name, known)}
            fate = None if self.is_only_reader else "the script may not either"
            yield from unknown_keys(renamed, known, self._libraries[-1], fate)

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = super().constraints(given)
        model = self.script.facts.model
        has_switch = model is None or model.switches_checkpointing
        found = (literals.freeing(self.code, knob, given[knob], has_switch) for knob in constraints.fixed)
        in_code = tuple(literal for literal in found if literal)
        fixed = {knob: self._how_to_map(knob, given[knob]) for knob in constraints.fixed}
        for literal in in_code:
            fixed[literal.knob] = Obstacle(f"it is fixed in code at {literal.where}", literal.change)
        return replace(constraints, fixed=fixed, in_code=in_code)

    def _how_to_map(self, knob: str, value: Value) -> Obstacle:
        """A setting of any name that holds the number in force may be the one."""
        alike = []
        if isinstance(value, int) and value > 1:
            alike = [name for name in self.script.names() if self.script.number(name) == value]
        targets = [as_mapped(ref) for ref in map(self.script.ref, alike[:3]) if ref] or ["--FLAG"]
        lines = " or ".join(f"--map {shlex.quote(f'{knob}={target}')}" for target in targets)
        return Obstacle("the script has no setting for it that autofit knows", f"if it has one, name it: {lines}")

    def apply(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        samples = candidate.samples_per_rank
        if samples != problem.given.samples_per_rank and (size := self.knobs.update_size()):
            ref, ranks = size
            ref.set(ranks.global_batch(samples))
        super().apply(changes, candidate, problem)


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
