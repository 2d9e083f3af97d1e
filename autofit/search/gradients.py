"""Holds a confirmed candidate's engine, kernels and checkpointing against other launches' first updates."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.facts import Gradient, LoopFacts
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Trial, Verdict
from autofit.guards.gradients import disagreement, same_start
from autofit.knobs import KNOBS, numerics_of, training_of
from autofit.knobs.base import Effect

_NUMERICS = tuple(knob.name for knob in KNOBS.values() if knob.effect is Effect.NUMERICS)
_MOST_UNEVENNESS = 0.1


def is_witness(other: Candidate, winner: Candidate, given: Candidate) -> bool:
    """Whether agreement with `other` would say anything about what the winner changed."""
    if training_of(other) != training_of(winner):
        return False
    if numerics_of(winner) != numerics_of(given):
        return numerics_of(other) != numerics_of(winner)
    return other.checkpointing != winner.checkpointing or numerics_of(other) != numerics_of(winner)


def needs_witness(winner: Candidate, given: Candidate) -> bool:
    """The split has a check of its own."""
    return numerics_of(winner) != numerics_of(given) or winner.checkpointing != given.checkpointing


def _pair(confirmed: Trial, other: Trial) -> tuple[Gradient, Gradient] | None:
    """On distinct samples if both launches have had them under one split, and else on the repeated sample."""
    mine, theirs = confirmed.loop, other.loop
    pair = confirmed.gradient, other.gradient
    same_split = confirmed.request.launched.micro_batch == other.request.launched.micro_batch
    if mine and theirs and mine.samples == theirs.samples and (same_split or None in pair):
        distinct = [loop.gradient if loop.gradient and loop.gradient.norm else None for loop in (mine, theirs)]
        pair = (distinct[0], distinct[1]) if all(distinct) else pair
    return (pair[0], pair[1]) if pair[0] and pair[1] and same_start(pair[0], pair[1]) else None


def uneven_slack(loop: LoopFacts | None, problem: Problem) -> float:
    """By how much two splits may differ only because a mean over each micro-batch weighs uneven samples otherwise."""
    if loop is None or (problem.facts.trainer and problem.facts.trainer.sums_tokens):
        return 0.0
    return min(loop.unevenness, _MOST_UNEVENNESS)


def has_gradient(trial: Trial) -> bool:
    return bool(trial.gradient or (trial.loop and trial.loop.gradient and trial.loop.gradient.norm))


@dataclass(frozen=True)
class Comparison:
    agrees: bool = False
    objection: Outcome | None = None
    settled: bool = False  # another witness would not change it


def compare(confirmed: Trial, trials: Sequence[Trial], problem: Problem, split_matters: bool = False) -> Comparison:
    winner, given = confirmed.request.launched, problem.given
    if not has_gradient(confirmed) or not needs_witness(winner, given):
        return Comparison(settled=True)
    agrees, objections = False, []
    for trial in trials:
        other = trial.request.launched
        if trial.variant != confirmed.variant or not is_witness(other, winner, given):
            continue
        if (pair := _pair(confirmed, trial)) is None:
            continue
        terms = max(winner.accumulation, other.accumulation)
        slack = uneven_slack(confirmed.loop, problem) if other.micro_batch != winner.micro_batch else 0.0
        difference = disagreement(*pair, problem.facts.compute_bits, terms, slack)
        agrees |= difference is None
        # A loss that is summed, not averaged, differs with the size of the update, which a sweep shortens.
        same_update = other.samples_per_rank == winner.samples_per_rank
        # Only the winner's own split is known to train as the job does.
        splits_fault = other.micro_batch != winner.micro_batch and (
            split_matters or winner.micro_batch == given.micro_batch
        )
        if difference and same_update and not splits_fault:
            objections.append((numerics_of(other) == numerics_of(given), other, difference))
    if not objections:
        return Comparison(agrees, settled=agrees)
    by_own_layout, other, difference = max(objections, key=lambda objection: objection[0])
    if agrees and not by_own_layout:
        return Comparison(True, settled=True)
    if numerics_of(other) == numerics_of(winner):
        blame: tuple[str, ...] = ("checkpointing",)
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
        numerics_of(t.request.launched)
        for t in trials
        if has_gradient(t) and training_of(t.request.launched) == training_of(winner)
    }
    return numerics_of(winner) != numerics_of(given) and told == {numerics_of(winner)}
