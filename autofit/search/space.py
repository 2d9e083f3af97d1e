"""The candidates that may be tried, in tiers from the least harmful to the most."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from autofit.core.candidate import Candidate, Value
from autofit.core.problem import Problem
from autofit.core.splits import splits
from autofit.knobs import FREE, KNOBS
from autofit.search import rules


@dataclass(frozen=True)
class Tier:
    """One way of changing the training, or none. Speeds are compared only within a tier."""

    cutoff: int | None
    quantizations: tuple[str, ...]  # several once they are allowed to compete on speed
    optimizer: str
    permitted: bool

    def holds(self, candidate: Candidate) -> bool:
        same = (candidate.cutoff, candidate.optimizer) == (self.cutoff, self.optimizer)
        return same and candidate.quantization in self.quantizations


class Space:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._splits = splits(problem.global_batch, problem.topology, problem.options)
        self._candidates = functools.cache(self._enumerate)
        self.tiers = self._tiers()

    def _values(self, knob: str) -> Sequence[Value]:
        return KNOBS[knob].values_to_search(self.problem)

    def _tiers(self) -> list[Tier]:
        given, options = self.problem.given, self.problem.options
        cutoffs = [None if value is None else int(value) for value in KNOBS["cutoff"].values_to_search(self.problem)]
        if "cutoff" in options.pins:
            cutoffs = [*sorted(map(int, options.pins["cutoff"]), reverse=True)]
        smaller = KNOBS["quantization"].choices[KNOBS["quantization"].choices.index(given.quantization) :]
        competing = tuple(map(str, options.pins.get("quantization", smaller)))
        quantizations = [competing] if options.permits("quantization") else [(value,) for value in smaller]
        optimizers = map(str, options.pins.get("optimizer") or dict.fromkeys([given.optimizer, "8bit"]))
        tiers = []
        for cutoff, quantization, optimizer in itertools.product(cutoffs, quantizations, list(optimizers)):
            values = {"cutoff": cutoff, "quantization": quantization[0], "optimizer": optimizer}
            permitted = all(options.permits(knob) or value == given[knob] for knob, value in values.items())
            tiers.append(Tier(cutoff, quantization, optimizer, permitted))
        return sorted(tiers, key=lambda tier: not tier.permitted)

    def _enumerate(self, quantizations: tuple[str, ...], optimizer: str, cutoff: int | None) -> list[Candidate]:
        given = self.problem.given
        eval_batch = max(self.problem.options.pins.get("eval_batch") or [0]) or given.eval_batch
        base = given.replace(optimizer=optimizer, cutoff=cutoff, eval_batch=eval_batch)
        every = itertools.product(quantizations, *map(self._values, FREE))
        layouts = (base.replace(**dict(zip(("quantization", *FREE), values, strict=True))) for values in every)
        usable = (layout for layout in layouts if rules.dead_end(layout, self.problem) is None)
        candidates = (layout.replace(micro_batch=a, accumulation=b) for layout in usable for a, b in self._splits)
        return [candidate for candidate in candidates if rules.barred_by_job(candidate, self.problem) is None]

    def family(self, tier: Tier) -> list[Candidate]:
        """The tier's candidates at the highest cutoff: no rule tells one lowered cutoff from another."""
        own = tier.cutoff == self.problem.given.cutoff
        lowered = next(other.cutoff for other in self.tiers if (other.cutoff == self.problem.given.cutoff) == own)
        return self._candidates(tier.quantizations, tier.optimizer, lowered)

    def candidates(self, tier: Tier) -> list[Candidate]:
        return [c if c.cutoff == tier.cutoff else c.replace(cutoff=tier.cutoff) for c in self.family(tier)]

    def left_out(self) -> dict[str, str]:
        """For each value that no candidate has, the reason."""
        problem, reasons = self.problem, {}
        everything = list({id(family): family for family in map(self.family, self.tiers)}.values())
        for knob in KNOBS.values():
            seen = {candidate[knob.name] for family in everything for candidate in family}
            if knob.name == "attention" and problem.given.attention is None:
                continue
            for value in problem.options.pins.get(knob.name) or knob.choices:
                if (
                    value not in seen
                    and value != problem.given[knob.name]
                    and (reason := self._why_not(knob.name, value))
                ):
                    reasons[f"{knob.name}={value}"] = reason
        others = [pair for pair in self._splits if pair != (problem.given.micro_batch, problem.given.accumulation)]
        if others and (
            why := rules.objection(problem.given.replace(micro_batch=others[0][0], accumulation=others[0][1]), problem)
        ):
            reasons["micro_batch"] = why
        if "cutoff" in problem.constraints.fixed and problem.facts.data and problem.facts.data.longest:
            reasons["cutoff"] = problem.constraints.fixed["cutoff"]
        return reasons

    def _why_not(self, knob: str, value: Value) -> str | None:
        candidate = self.problem.given.replace(**{knob: value})
        if knob == "offload" and value != "none" and "sharding" not in self.problem.options.pins:
            candidate = candidate.replace(sharding="zero3")
        elif knob == "sharding" and "offload" not in self.problem.options.pins:
            candidate = candidate.replace(offload="none")
        pinned = {name: values[0] for name, values in self.problem.options.pins.items() if name != knob}
        return rules.objection(candidate, self.problem) or rules.objection(candidate.replace(**pinned), self.problem)
