"""The user's own script, on Trainer or on a plain Accelerate loop."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
import shlex
from collections.abc import Iterator

from autofit.analysis.code import text_of
from autofit.config.diagnostics import Diagnostic
from autofit.config.refs import SettingRef, VariableRef, as_mapped, whole_number
from autofit.config.settings import Setting
from autofit.config.unknown_keys import name_here, unknown_keys
from autofit.core.candidate import Candidate, Value, Values
from autofit.core.problem import FixedKnob, JobConstraints, Problem
from autofit.frameworks import literals
from autofit.frameworks.base import Framework
from autofit.frameworks.spellings import LIKELY, SPELLINGS, UPDATE, number_for
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.spelling import Spelling

TRAINER_SOURCES = ("transformers/training_args*.py",)
_LENIENT = ("return_remaining_strings", "allow_extra_keys", "parse_known_args", "add_argument", "yaml.", "json.load")


class OwnScript(Framework):
    _schemas: tuple[str, ...] = TRAINER_SOURCES
    _libraries: tuple[str, ...] = ("transformers",)

    @functools.cached_property
    def _names(self) -> list[str]:
        return self.script.names()

    def _spellings(self, knob: str) -> tuple[Spelling, ...]:
        """The usual names, or if the script has none of them, those of its own that read like one."""
        usual = SPELLINGS[knob]
        if knob not in LIKELY or any(name in self._names for spelling in usual for name in spelling.names):
            return usual
        guesses = [name for name in self._names if LIKELY[knob].match(name) and self._suits(knob, name)]
        return (dataclasses.replace(usual[0], names=(*usual[0].names, *guesses)), *usual[1:])

    def _number(self, name: str) -> int | None:
        place = self.script.find(name)
        return whole_number(place.get()) if place else self.script.default(name)

    def _suits(self, knob: str, name: str) -> bool:
        number, data = self._number(name), self._facts.data
        if KNOBS[knob].choices:
            place = self.script.find(name)
            return str(place.get() if place else None).lower() in ("none", "true", "false", "yes", "no", "0", "1")
        too_short = knob == "cutoff" and data is not None and (number or 0) + 8 < data.longest
        return number_for(knob, number) is not None and not too_short

    def _update_place(self) -> tuple[SettingRef, int] | None:
        """A setting from which the script derives its accumulation, and how many ranks' samples it counts."""
        size, count = (
            self._in_force("micro_batch"),
            self._in_force("accumulation") or self._facts.accelerator_accumulation,
        )
        own = self._place_for("micro_batch", 1)
        if not (isinstance(size, int) and isinstance(count, int) and own) or self._place_for("accumulation", 1):
            return None
        ranks = self._facts.device.world_size if self._facts.device else 1
        for name in filter(UPDATE.match, self._names):
            place, share = self.script.place(name), (self._number(name) or 0) / (size * count)
            if place and as_mapped(place) != as_mapped(own[1]) and share in (1, ranks):
                return place, int(share)
        return None

    def _can_write(self, knob: str, value: Value) -> bool:
        return super()._can_write(knob, value) or (knob == "accumulation" and self._update_place() is not None)

    def write(self, changes: Values, candidate: Candidate, problem: Problem) -> None:
        if set(changes) & set(SPLIT) and (update := self._update_place()):
            samples = candidate.micro_batch * candidate.accumulation
            if samples != problem.given.micro_batch * problem.given.accumulation:
                update[0].set(samples * update[1])
        super().write(changes, candidate, problem)

    def constraints(self, given: Candidate) -> JobConstraints:
        constraints = super().constraints(given)
        return dataclasses.replace(
            constraints, in_code=tuple(filter(None, (self._in_code(k, given) for k in constraints.fixed)))
        )

    def _in_code(self, knob: str, given: Candidate) -> FixedKnob | None:
        return literals.freeing(self._code, knob, given[knob]) if knob in KNOBS else None

    def _why_fixed(self, knob: str, given: Candidate) -> str:
        if fixed := self._in_code(knob, given):
            return f"it is fixed in code at {fixed.where}; {fixed.change}"
        # A setting of any name that holds the number in force may be the one.
        alike = [name for name in self._names if isinstance(given[knob], int) and self._number(name) == given[knob]]
        places = [as_mapped(place) for place in map(self.script.place, alike[:3]) if place and given[knob] != 1]
        lines = " or ".join(f"--map {shlex.quote(f'{knob}={place}')}" for place in places or ["--FLAG"])
        return f"the script has no setting for it that autofit knows; if it has one, name it: {lines}"

    def implied(self) -> list[Setting]:
        """Knobs that the script takes from the environment, which belong to the job as flags do."""
        places = (place for knob in SPELLINGS for _, place in self._present(knob))
        return [Setting(p.name, p.get(), p) for p in places if isinstance(p, VariableRef) and p.present()]

    def review(self) -> Iterator[Diagnostic]:
        yield from super().review()
        if not self._parses_into_trainer_arguments() or not (known := self._installed.fields(*self._schemas)):
            return
        known |= set(re.findall(r"^[ \t]+(\w+) ?:", self._code.text, re.M))  # its own dataclasses' fields
        places = {name: place for name, place in self.script.top_level().items() if name_here(name, known)}
        fate = None if self._is_only_reader() else "the script may not either"
        yield from unknown_keys(places, known, self._libraries[-1], fate)

    def uses_trainer(self) -> bool:
        return self._parses_into_trainer_arguments() or not self._code.sources or "Trainer" in self._code.text

    def known_names(self) -> set[str]:
        parses = self._parses_into_trainer_arguments() or not self._code.sources
        return self._installed.fields(*self._schemas) if parses else set()

    def _parses_into_trainer_arguments(self) -> bool:
        return "HfArgumentParser" in self._code.text

    def _is_only_reader(self) -> bool:
        """Whether its parser knows only classes of the libraries and of the script, and takes nothing else."""
        nodes = [node for source in self._code.sources for node in ast.walk(source.tree)]
        imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and str(n.module).startswith(self._libraries)]
        seen = {*self._libraries, *(alias.asname or alias.name for node in imports for alias in node.names)}
        for node in nodes:
            if isinstance(node, ast.ClassDef) and all(_names_in(base) <= seen for base in node.bases):
                seen.add(node.name)
        calls = (node for node in nodes if isinstance(node, ast.Call))
        parsers = [call for call in calls if text_of(call.func).endswith(("HfArgumentParser", "TrlParser"))]
        is_lenient = any(word in self._code.text for word in _LENIENT)
        return bool(parsers) and not is_lenient and all(_names_in(call) <= seen for call in parsers)


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
