"""Whether a confirmed config's engine, kernels and checkpointing give the job's gradients, and which launch would tell.

A reference is another launch that computes the same gradient by other code.
"""

from dataclasses import dataclass, replace

from autofit.core.candidate import Candidate
from autofit.core.facts import Gradient
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.engines import engine_of
from autofit.guards.gradients import disagreement, on_uneven_samples, same_start
from autofit.guards.loop import course_differs, uneven_slack
from autofit.knobs import KNOBS, batches_of, computes_otherwise, numerics_of, training_of
from autofit.knobs.base import Effect
from autofit.knobs.checkpointing import PARTIAL
from autofit.report import left_out
from autofit.search.space import Tier
from autofit.search.state import SearchState

SURE = 0.9  # a chance of fitting
MOST_REFERENCES = 2  # that get a launch of their own


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What the references so far say of the winner."""

    agrees: bool = False
    objection: Outcome | None = None
    is_settled: bool = False  # another reference would not change it


def _is_reference(other: Candidate, winner: Candidate, given: Candidate) -> bool:
    """Whether agreement with `other` would say anything about what the winner changed."""
    if training_of(other) != training_of(winner):
        return False
    if batches_of(winner) != batches_of(given) and batches_of(other) != batches_of(given):
        return False
    if numerics_of(winner) != numerics_of(given) or numerics_of(other) != numerics_of(winner):
        return numerics_of(other) != numerics_of(winner)
    # Only the checkpointing is new. A fault in recomputing a layer is the same however many layers have it.
    recomputes_alike = {other.checkpointing, winner.checkpointing} <= {"on", *PARTIAL}
    return other.checkpointing != winner.checkpointing and (
        other.checkpointing == given.checkpointing or not recomputes_alike
    )


def _comparable_gradients(confirmed: Trial, other: Trial, problem: Problem) -> list[tuple[Gradient, Gradient]]:
    """On distinct samples if both launches have had them under one split, and else on the repeated sample.

    Samples of unequal length come on top, where the split does not weigh them. Under other batches only they count.
    """
    launched = confirmed.request.launched
    same_split = launched.micro_batch == other.request.launched.micro_batch
    uneven = on_uneven_samples(confirmed.loop, other.loop)
    if batches_of(launched) != batches_of(other.request.launched):
        return [uneven] if uneven and (same_split or problem.trainer.sums_tokens) else []
    mine, theirs = confirmed.gradient, other.gradient
    same_samples = confirmed.loop and other.loop and confirmed.loop.samples == other.loop.samples
    distinct = (confirmed.distinct_gradient, other.distinct_gradient)
    if same_samples and all(distinct) and (same_split or not (mine and theirs)):
        mine, theirs = distinct
    found = [(mine, theirs)] if mine and theirs and same_start(mine, theirs) else []
    return [*found, uneven] if uneven and same_split else found


def _other_course(confirmed: Trial, state: SearchState) -> Outcome | None:
    """A ring raises the accumulation, by which a script may scale its learning rate or count its steps."""
    winner = confirmed.request.launched
    own = state.trials[0]
    given = state.problem.given
    is_comparable = winner.has_update_of(given) and own.variant == confirmed.variant
    if winner["sequence_split"] == given["sequence_split"] or not (is_comparable and own.loop and confirmed.loop):
        return None
    objection = course_differs(own.loop, confirmed.loop, left_out.split(winner))
    if objection is None:
        return None
    outcome = confirmed.outcomes[0]
    return replace(outcome, verdict=Verdict.TRAINS_DIFFERENTLY, reason=objection.cause, blame=("sequence_split",))


def _not_finite(confirmed: Trial, state: SearchState) -> Outcome | None:
    """A rank whose part of a batch has no target may divide by zero."""
    winner = confirmed.request.launched
    changed = tuple(knob for knob in winner.changes_from(state.problem.given) if KNOBS[knob].changes_batches)
    own = state.trials[0].loop
    if not (changed and own and own.uneven_gradient and confirmed.loop and confirmed.loop.uneven_samples):
        return None
    if confirmed.loop.uneven_gradient:
        return None
    reason = "on samples of unequal length its loss or its gradient was not finite"
    return replace(confirmed.outcomes[0], verdict=Verdict.TRAINS_DIFFERENTLY, reason=reason, blame=changed)


def check(confirmed: Trial, state: SearchState) -> Finding:
    winner = confirmed.request.launched
    given = state.problem.given
    if objection := _other_course(confirmed, state):
        return Finding(objection=objection, is_settled=True)
    if state.problem.ring_reweights(winner):  # the user has allowed that
        return Finding(is_settled=True)
    if objection := _not_finite(confirmed, state):
        return Finding(objection=objection, is_settled=True)
    if not confirmed.has_gradient or not computes_otherwise(winner, given):
        return Finding(is_settled=True)
    agrees = False
    differences = []
    for trial in state.trials:
        other = trial.request.launched
        pairs = _comparable_gradients(confirmed, trial, state.problem)
        if not (pairs and trial.variant == confirmed.variant and _is_reference(other, winner, given)):
            continue
        same_split = other.micro_batch == winner.micro_batch
        slack = 0.0 if same_split else uneven_slack(confirmed.loop, state.problem)
        terms = max(winner.accumulation, other.accumulation)
        found = (disagreement(*pair, state.problem.facts.compute_bits, terms, slack) for pair in pairs)
        difference = next(filter(None, found), None)
        agrees |= difference is None
        # Only the winner's own split is known to train as the job does.
        may_be_the_split = not same_split and (state.split_objection or winner.micro_batch == given.micro_batch)
        # A loss that is summed, not averaged, differs with the size of the update, which a sweep shortens.
        if difference and other.has_update_of(winner) and not may_be_the_split:
            differences.append((other, difference))
    # The job's own engine and kernels have the last word.
    from_own = [(other, difference) for other, difference in differences if numerics_of(other) == numerics_of(given)]
    if not differences or (agrees and not from_own):
        return Finding(agrees=agrees, is_settled=agrees)
    other, reason = (from_own or differences)[0]
    blame: tuple[str, ...] = ("checkpointing",)
    if numerics_of(other) != numerics_of(winner):
        names = [knob.name for knob in KNOBS.values() if knob.effect is Effect.NUMERICS]
        blame = tuple(sorted(names, key=lambda name: winner[name] == other[name]))  # the first is named to the user
        reason = left_out.under_sharding(reason, other)
    outcome = replace(confirmed.outcomes[0], verdict=Verdict.TRAINS_DIFFERENTLY, reason=reason, blame=blame)
    return Finding(objection=outcome, is_settled=bool(from_own) or len(differences) > 1)


def needs_reference(winner: Candidate, state: SearchState) -> bool:
    """Whether it would take a launch in another layout to check this one's gradients."""
    launched = (trial.request.launched for trial in state.trials if trial.has_gradient)
    seen = {numerics_of(other) for other in launched if training_of(other) == training_of(winner)}
    return numerics_of(winner) != numerics_of(state.problem.given) and seen == {numerics_of(winner)}


def next_reference(confirmed: Trial, state: SearchState, tier: Tier) -> Request | None:
    """A launch of one update, in the config that is surest to fit and most like the job's own."""
    winner = confirmed.request.launched
    given = state.problem.given
    earlier = [t for t in state.trials if t.request.purpose is Purpose.REFERENCE and t.number > confirmed.number]
    fitted = [trial for trial in earlier if trial.outcomes and trial.outcomes[0].verdict is Verdict.FITS]
    if len(earlier) >= MOST_REFERENCES or not all(trial.has_gradient for trial in fitted):
        return None  # if one gave no gradient, neither would the next
    used = [trial.request.launched for trial in earlier]
    if batches_of(winner) != batches_of(given) and not (confirmed.loop and confirmed.loop.uneven_gradient):
        return None
    usable = [c for c in state.open(tier) if _is_reference(c, winner, given) and c not in used]
    if numerics_of(winner) != numerics_of(given):  # skip engines and kernels that have been a reference
        usable = [c for c in usable if numerics_of(c) not in map(numerics_of, used)]

    def cost(c: Candidate) -> tuple[bool, bool, bool, int, float]:
        unlike_own = numerics_of(c) != numerics_of(given)
        is_risky = c not in state.evidence.fits and state.estimator.chance(c) < SURE
        offloads = (c.offload != "none") + (c.checkpointing == "offload")
        return is_risky, unlike_own, engine_of(c) is engine_of(winner), offloads, state.estimator.device_bytes(c)

    chosen = min((c for c in usable if c in state.evidence.fits or state.estimator.likely(c)), key=cost, default=None)
    if chosen is None and batches_of(winner) != batches_of(given):
        # A launch's first updates have short samples, which fit where only a split sequence does.
        short = (c for c in state.space.candidates(tier) if _is_reference(c, winner, given) and c not in used)
        alike = (c for c in short if (c.micro_batch, c.offload) == (winner.micro_batch, winner.offload))
        chosen = min(alike, key=lambda c: len(c.changes_from(winner)), default=None)
    return Request.alone(Purpose.REFERENCE, chosen) if chosen else None
