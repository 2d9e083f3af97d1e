"""The candidates that may be tried, for `tune` and `plan` alike. It follows from the knobs' own declarations."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from autofit.core.candidate import Candidate, Value
from autofit.core.errors import UsageError
from autofit.core.problem import Problem
from autofit.core.result import LeftOut
from autofit.engines.cost import OFFLOAD_SHARDING
from autofit.engines.sequence import SIZES
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.base import Knob
from autofit.search import rules


@dataclass(frozen=True)
class Tier:
    """The candidates that change the training in one way, or not at all. Speeds are compared only within a tier."""

    values: Mapping[str, Value]  # of the knobs that change the training
    competing: Mapping[str, Sequence[Value]]  # instead, for those that the user has allowed to change for speed
    permitted: bool  # if not, a candidate of it can only be proposed

    def __hash__(self) -> int:
        return hash(tuple(self.values.values()))

    def holds(self, candidate: Candidate) -> bool:
        has_values = all(candidate[knob] == value for knob, value in self.values.items())
        return has_values and all(candidate[knob] in values for knob, values in self.competing.items())


def searched_knobs() -> list[str]:
    """The knobs whose values are listed. The split and the evaluation batch have code of their own."""
    return [name for name, knob in KNOBS.items() if knob.domain.is_searched or knob.changes_training]


def _combinations(base: Candidate, values: Mapping[str, Sequence[Value]]) -> Iterator[Candidate]:
    for combination in itertools.product(*values.values()):
        yield base.replace(**dict(zip(values, combination, strict=True)))


def _count_heavier(knob: Knob, value: Value, values: Sequence[Value]) -> int:
    return sum(knob.domain.takes_more_memory(other, value) for other in values)


class Space:
    """All candidates of one problem, in `tiers` from the least harmful to the most."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._pins = problem.options.pins
        self._values = {name: self._values_of(KNOBS[name]) for name in searched_knobs()}
        self._free = {name: values for name, values in self._values.items() if not KNOBS[name].changes_training}
        self._candidates = functools.cache(self._enumerate)
        self._splits: dict[tuple[int, int], list[tuple[int, int]]] = {}
        self.tiers = self._tiers()

    def _values_of(self, knob: Knob) -> Sequence[Value]:
        values = knob.values_to_search(self.problem)
        if self.problem.given[knob.name] is None and not (knob.changes_training or knob.name in self._pins):
            return [None]
        if knob.changes_training and not knob.choices:  # the number that gives up the least comes first
            return sorted(values, key=lambda value: _count_heavier(knob, value, values))
        return values

    def _tiers(self) -> list[Tier]:
        given = self.problem.given
        permits = self.problem.options.permits
        harms = {knob.name: knob.harm for knob in KNOBS.values() if knob.harm}
        competing = {name: self._values[name] for name in harms if harms[name].competes_on_speed and permits(name)}
        # A product varies its last factor first, so that is the knob that does the least harm.
        names = sorted((name for name in harms if name not in competing), key=lambda name: -harms[name].rank)
        tiers = []
        for combination in itertools.product(*(self._values[name] for name in names)):
            values = dict(zip(names, combination, strict=True))
            permitted = all(permits(name) or values[name] == given[name] for name in names)
            tiers.append(Tier(values, competing, permitted))
        return sorted(tiers, key=lambda tier: not tier.permitted)

    def splits(self, layout: Candidate) -> list[tuple[int, int]]:
        """Each (micro-batch, accumulation) that keeps the global batch and suits the pins. The job may still bar it."""
        key = (layout.sequence_ranks, layout.number("ulysses_split", 1))
        if key not in self._splits:
            self._splits[key] = []
            with contextlib.suppress(UsageError, ValueError):
                # Under Ulysses, a rank goes through the batches of its whole group before it fetches another.
                self._splits[key] = [split for split in self._splits_or_error(layout) if split[1] % key[1] == 0]
        return self._splits[key]

    def _splits_or_error(self, layout: Candidate) -> list[tuple[int, int]]:
        return self.problem.topology.under(layout).splits(self.problem.global_batch, self._pins)

    def check_pins(self) -> None:
        """Raises if no split suits them, with the sequences split as the job has them or as they are pinned."""
        pinned = {name: self._pins[name] for name in SIZES if name in self._pins}
        layouts = list(_combinations(self.problem.given, pinned))
        if not any(map(self.splits, layouts)) and self.problem.topology.ranks % layouts[0].sequence_ranks == 0:
            self._splits_or_error(layouts[0])

    def bases(self, tier: Tier) -> list[Candidate]:
        """The job's own config, with its training changed as the tier says: one for each value that competes."""
        eval_batch = max(self._pins.get("eval_batch", ()), default=self.problem.given.eval_batch)
        return list(_combinations(self.problem.given.replace(eval_batch=eval_batch, **tier.values), tier.competing))

    def layouts(self, base: Candidate) -> Iterator[Candidate]:
        """`base` with each usable combination of the knobs that keep the training. Its split stays."""
        return (layout for layout in self._usable(base) if not rules.barred_by_job(layout, self.problem))

    def _usable(self, base: Candidate) -> list[Candidate]:
        """One knob is chosen after the other, since all combinations would be too many to go through."""
        problem = self.problem
        undecided = {*self._free, *SPLIT}
        layouts = [base]
        for name in sorted(self._free, key=lambda name: name != "sharding"):  # the engine brings its own rules
            undecided.remove(name)
            chosen = (layout.replace(**{name: value}) for layout in layouts for value in self._free[name])
            writable = (layout for layout in chosen if not rules.cannot_be_written(layout, problem, undecided))
            layouts = [layout for layout in writable if not rules.dead_end(layout, problem, undecided)]
        # In the order of the knobs and their values, so that a tie always falls the same way.
        return sorted(layouts, key=lambda layout: [values.index(layout[name]) for name, values in self._free.items()])

    def _enumerate(self, tier: Tier) -> list[Candidate]:
        candidates = (
            layout.replace(micro_batch=size, accumulation=count)
            for base in self.bases(tier)
            for layout in self._usable(base)
            for size, count in self.splits(layout)
        )
        self.check_pins()
        return [candidate for candidate in candidates if not rules.barred_by_job(candidate, self.problem)]

    @functools.cached_property
    def templates(self) -> dict[Tier, Tier]:
        """For each tier, the first that has the same candidates but for its numbers.

        A dozen cutoffs make dozens of tiers, and it would take seconds to apply the rules to each.
        """
        numbers = [name for name in self.tiers[0].values if not KNOBS[name].choices]
        interchangeable = [name for name in numbers if not rules.are_about(name) and self.problem.only is None]
        given = self.problem.given
        resumed = self.problem.resumed or given
        first: dict[tuple[object, ...], Tier] = {}
        templates = {}
        for tier in self.tiers:
            key = dict(tier.values)
            for name in interchangeable:
                if key[name] not in (given[name], resumed[name]):
                    key[name] = "changed"
            templates[tier] = first.setdefault(tuple(key.values()), tier)
        return templates

    def candidates(self, tier: Tier) -> list[Candidate]:
        template = self.templates[tier]
        if template is tier:
            return self._candidates(tier)
        return [candidate.replace(**tier.values) for candidate in self._candidates(template)]

    def savings(self, candidate: Candidate) -> int:
        """How many steps towards less memory it has taken, by what the knobs say of their values."""
        return sum(_count_heavier(KNOBS[name], candidate[name], values) for name, values in self._free.items())

    def left_out(self) -> dict[LeftOut, str]:
        """The reason for each value that no candidate has, and for each number that must stay as it is."""
        given = self.problem.given
        fixed = self.problem.constraints.fixed
        candidates = [candidate for tier in set(self.templates.values()) for candidate in self.candidates(tier)]
        reasons: dict[LeftOut, str | None] = {}
        for name, knob in KNOBS.items():
            offered = {given[name], *(candidate[name] for candidate in candidates)}
            for value in self._values_to_explain(knob):
                if value not in offered:
                    reasons[LeftOut(name, str(value))] = self._why_not(name, value)
        for size, count in self.splits(given):
            if (size, count) != (given.micro_batch, given.accumulation):
                other_split = given.replace(micro_batch=size, accumulation=count)
                reasons[LeftOut("micro_batch")] = rules.objection(other_split, self.problem)
                break
        for name in self._values:
            if not KNOBS[name].choices and self._job_has(name):
                reasons[LeftOut(name)] = str(fixed.get(name, ""))
        return {name: reason for name, reason in reasons.items() if reason}

    def _job_has(self, knob: str) -> bool:
        if knob == "cutoff":  # any text could be cut, also where the job sets no limit
            data = self.problem.facts.data
            return bool(data and data.longest)
        return self.problem.given[knob] is not None

    def _values_to_explain(self, knob: Knob) -> Sequence[Value]:
        if knob.name in self._pins:
            return self._pins[knob.name]
        if knob.choices:
            return knob.choices if self._job_has(knob.name) else ()
        return () if knob.name in self.problem.constraints.fixed else self._free.get(knob.name, ())

    def _why_not(self, knob: str, value: Value) -> str | None:
        candidate = self.problem.given.replace(**{knob: value})
        if knob not in self.problem.constraints.fixed:
            usual = {name: other for name, other in KNOBS[knob].companions.items() if name not in self._pins}
            candidate = candidate.replace(
                **{name: other for name, other in usual.items() if candidate[name] is not None}
            )
        # Judge an offload under a sharding that has every kind, and a sharding without the job's own offload.
        if knob == "offload" and value != "none" and "sharding" not in self._pins:
            candidate = candidate.replace(sharding=OFFLOAD_SHARDING)
        elif knob == "sharding" and "offload" not in self._pins:
            candidate = candidate.replace(offload="none")
        pinned = {name: values[0] for name, values in self._pins.items() if name != knob}
        return rules.objection(candidate, self.problem) or rules.objection(candidate.replace(**pinned), self.problem)
