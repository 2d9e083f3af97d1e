"""Holds a confirmed candidate's first update against those of other launches."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from autofit.core import guards
from autofit.core.knobs import KNOBS, Candidate, Value
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Trial, Verdict

_NUMERICS = tuple(knob.name for knob in KNOBS.values() if knob.changes_numerics)


def numerics(candidate: Candidate) -> tuple[Value, ...]:
    """The knobs that compute the gradients by other code."""
    return tuple(candidate[knob] for knob in _NUMERICS)


def is_witness(other: Candidate, winner: Candidate, given: Candidate) -> bool:
    """Whether agreement with `other` would say anything about what the winner changed."""
    if other.training != winner.training:
        return False
    if numerics(winner) != numerics(given):
        return numerics(other) != numerics(winner)
    if winner.micro_batch != given.micro_batch:
        return other.micro_batch != winner.micro_batch
    return (numerics(other), other.micro_batch, other.checkpointing) != (
        numerics(winner),
        winner.micro_batch,
        winner.checkpointing,
    )


@dataclass(frozen=True)
class Comparison:
    agrees: bool = False
    objection: Outcome | None = None
    settled: bool = False  # another witness would not change it


def compare(confirmed: Trial, trials: Sequence[Trial], problem: Problem) -> Comparison:
    winner, given, mine = confirmed.request.launched, problem.given, confirmed.gradient
    if mine is None:
        return Comparison(settled=True)
    agrees, objections = False, []
    for trial in trials:
        other = trial.request.launched
        if not (trial.gradient and trial.variant == confirmed.variant and is_witness(other, winner, given)):
            continue
        if not guards.comparable(mine, trial.gradient):
            continue
        terms = max(winner.accumulation, other.accumulation)
        difference = guards.disagreement(mine, trial.gradient, problem.facts.compute_bits, terms)
        agrees |= difference is None
        # A loss that is summed, not averaged, differs with the size of the update, which a sweep shortens.
        same_update = other.micro_batch * other.accumulation == winner.micro_batch * winner.accumulation
        # Where the winner has the job's own split, it is the other split that would be wrong.
        others_fault = (
            numerics(other) == numerics(winner) and other.micro_batch != winner.micro_batch == given.micro_batch
        )
        if difference and same_update and not others_fault:
            objections.append((numerics(other) == numerics(given), other, difference))
    if not objections:
        return Comparison(agrees, settled=agrees)
    by_own_layout, other, difference = max(objections, key=lambda objection: objection[0])
    if agrees and not by_own_layout:
        return Comparison(True, settled=True)
    if numerics(other) == numerics(winner) and other.micro_batch != winner.micro_batch:
        blame: tuple[str, ...] = ("micro_batch",)
        difference += f" at micro-batch {other.micro_batch}, so the loss depends on the split"
    elif numerics(other) == numerics(winner):
        blame = ("checkpointing",)
    else:
        blame = _NUMERICS
        difference += f" under {other.sharding if other.sharding != 'none' else 'no sharding'}"
    outcome = dataclasses.replace(
        confirmed.outcomes[0], verdict=Verdict.TRAINS_DIFFERENTLY, reason=difference, blame=blame
    )
    return Comparison(objection=outcome, settled=by_own_layout or len(objections) > 1)


def lacks_witness(winner: Candidate, trials: Sequence[Trial], given: Candidate) -> bool:
    """Whether it would take a launch in another layout to vouch for this one's gradients."""
    told = {
        numerics(t.request.launched) for t in trials if t.gradient and t.request.launched.training == winner.training
    }
    return numerics(winner) != numerics(given) and told == {numerics(winner)}
