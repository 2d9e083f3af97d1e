"""Whether a confirmed config's engine, kernels and checkpointing give the job's gradients, and which launch would tell.

A reference is another launch that computes the same gradient by other code.
"""

from dataclasses import dataclass, replace

from autofit.core.candidate import Candidate
from autofit.core.facts import Gradient
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.engines import engine_of
from autofit.guards.gradients import disagreement, same_start
from autofit.guards.loop import uneven_slack
from autofit.knobs import KNOBS, computes_otherwise, numerics_of, training_of
from autofit.knobs.base import Effect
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
    only_checkpointing_is_new = numerics_of(winner) == numerics_of(given)
    return computes_otherwise(other, winner) if only_checkpointing_is_new else numerics_of(other) != numerics_of(winner)


def _comparable_gradients(confirmed: Trial, other: Trial) -> tuple[Gradient, Gradient] | None:
    """On distinct samples if both launches have had them under one split, and else on the repeated sample."""
    mine, theirs = confirmed.gradient, other.gradient
    same_split = confirmed.request.launched.micro_batch == other.request.launched.micro_batch
    same_samples = confirmed.loop and other.loop and confirmed.loop.samples == other.loop.samples
    distinct = (confirmed.distinct_gradient, other.distinct_gradient)
    if same_samples and all(distinct) and (same_split or not (mine and theirs)):
        mine, theirs = distinct
    return (mine, theirs) if mine and theirs and same_start(mine, theirs) else None


def check(confirmed: Trial, state: SearchState) -> Finding:
    winner = confirmed.request.launched
    given = state.problem.given
    if not confirmed.has_gradient or not computes_otherwise(winner, given):
        return Finding(is_settled=True)
    agrees = False
    differences = []
    for trial in state.trials:
        other = trial.request.launched
        gradients = _comparable_gradients(confirmed, trial)
        if not (gradients and trial.variant == confirmed.variant and _is_reference(other, winner, given)):
            continue
        same_split = other.micro_batch == winner.micro_batch
        slack = 0.0 if same_split else uneven_slack(confirmed.loop, state.problem)
        terms = max(winner.accumulation, other.accumulation)
        difference = disagreement(*gradients, state.problem.facts.compute_bits, terms, slack)
        agrees |= difference is None
        # A loss that is summed, not averaged, differs with the size of the update, which a sweep shortens.
        same_update = other.samples_per_rank == winner.samples_per_rank
        # Only the winner's own split is known to train as the job does.
        may_be_the_split = not same_split and (state.split_objection or winner.micro_batch == given.micro_batch)
        if difference and same_update and not may_be_the_split:
            differences.append((other, difference))
    # The job's own engine and kernels have the last word.
    from_own = [(other, difference) for other, difference in differences if numerics_of(other) == numerics_of(given)]
    if not differences or (agrees and not from_own):
        return Finding(agrees=agrees, is_settled=agrees)
    other, reason = (from_own or differences)[0]
    blame: tuple[str, ...] = ("checkpointing",)
    if numerics_of(other) != numerics_of(winner):
        blame = tuple(knob.name for knob in KNOBS.values() if knob.effect is Effect.NUMERICS)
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
    usable = [c for c in state.open(tier) if _is_reference(c, winner, given) and c not in used]
    if numerics_of(winner) != numerics_of(given):  # skip engines and kernels that have been a reference
        usable = [c for c in usable if numerics_of(c) not in map(numerics_of, used)]

    def cost(c: Candidate) -> tuple[bool, bool, bool, int, float]:
        unlike_own = numerics_of(c) != numerics_of(given)
        is_risky = c not in state.evidence.fits and state.estimator.chance(c) < SURE
        offloads = (c.offload != "none") + (c.checkpointing == "offload")
        return is_risky, unlike_own, engine_of(c) is engine_of(winner), offloads, state.estimator.device_bytes(c)

    chosen = min((c for c in usable if c in state.evidence.fits or state.estimator.likely(c)), key=cost, default=None)
    return Request.alone(Purpose.REFERENCE, chosen) if chosen else None
