"""Which tier to look in. An estimate alone never gives up the training as it is, nor shows that nothing fits."""

from collections.abc import Iterator

from autofit.core.candidate import Candidate
from autofit.knobs import KNOBS, layout_of
from autofit.search.estimator import as_run
from autofit.search.evidence import is_no_leaner
from autofit.search.space import Tier
from autofit.search.state import SearchState

AS_LEAN = 0.05  # of the budget, above the least that is predicted for any config
MOST_MISSES = 2


def misses(state: SearchState) -> list[Candidate]:
    """A miss is a launch of the search's in which all ran out of memory. This is what each was launched with."""
    missed = (trial for trial in state.trials[1:] if all(o.verdict.lacks_memory for o in trial.outcomes))
    return [trial.request.launched for trial in missed if trial.outcomes]


def tier_to_try(state: SearchState, reached: Tier | None) -> Tier | None:
    """A tier that may fit, and does less harm than the one reached."""
    tiers = state.space.tiers
    if reached is tiers[0]:
        return None
    missed = misses(state)
    own_misses = sum(map(tiers[0].holds, missed))
    last = None  # the most harmful that is left, for when the estimate has no hope for any
    if lean := leanest(state, tiers[0]):
        if own_misses <= MOST_MISSES:
            last = tiers[0]
        if (last and state.estimator.possible(lean)) or not _leanest_has_failed(state, tiers[0]):
            return tiers[0]
    # After each miss it aims further down, so that a poor estimate does not make it crawl.
    to_skip = 0 if reached else 2 ** (len(missed) - own_misses) - 1
    likely: list[Tier] = []
    possible: list[Tier] = []
    for tier in tiers[1 : tiers.index(reached) if reached else None]:
        lean = leanest(state, tier)
        if lean is None or (any(map(tier.holds, missed)) and _near_leanest_ran_out(state, tier)):
            continue
        if state.estimator.likely(lean):
            likely.append(tier)
        if state.estimator.possible(lean):
            possible.append(tier)
        last = tier
        if len(likely) > to_skip:
            break
    if likely or possible:
        return (likely or possible)[-1]
    return last if last and not reached and not _near_leanest_ran_out(state, last) else None


def leanest(state: SearchState, tier: Tier) -> Candidate | None:
    return next(filter(state.is_open, _lean_first(state, tier)), None)


def _peak_bytes(state: SearchState, candidate: Candidate) -> float:
    """As predicted before any trial: corrected by failures, just the lean configs would look heavier."""
    peak_bytes = max(map(sum, state.estimator.prior.moments(candidate)))
    return 0.99 * peak_bytes if candidate.allocator == "expandable" else peak_bytes


def _lean_first(state: SearchState, tier: Tier) -> Iterator[Candidate]:
    """The tier's candidates whose weights could fit at all, from the least memory to the most."""
    space = state.space
    template = space.templates[tier]
    if template not in state.lean_first:
        conceivable = filter(state.estimator.conceivable, space.candidates(template))
        state.lean_first[template] = sorted(conceivable, key=lambda c: (_peak_bytes(state, c), -space.savings(c)))
    return (candidate.replace(**tier.values) for candidate in state.lean_first[template])


def _leanest_has_failed(state: SearchState, tier: Tier) -> bool:
    """Whether the very leanest config that runs is known to lack memory, or none runs."""
    for candidate in filter(state.is_permitted, _lean_first(state, tier)):
        failure = state.ruled_out(candidate)
        if failure is None:
            return False
        if failure.verdict.lacks_device_memory:
            return failure.phase != "step" or _near_leanest_ran_out(state, tier)
    return True


def _near_leanest_ran_out(state: SearchState, tier: Tier) -> bool:
    """Whether a config that is about as lean as any has really run out of memory, here or with a leaner training."""
    floor_bytes = state.estimator.prior.floor_bytes
    candidates = list(_lean_first(state, tier))
    slack_bytes = AS_LEAN * state.problem.budget_bytes
    lean_peak_bytes = min((_peak_bytes(state, candidate) for candidate in candidates), default=0) + slack_bytes
    lean_floor_bytes = min(map(floor_bytes, candidates), default=0) + slack_bytes
    for failure in state.evidence.outcomes:
        if failure.verdict.lacks_device_memory and failure.phase == "step":
            failed = as_run(failure)
            in_tier = failed.replace(**tier.values)
            counts = tier.holds(in_tier) and is_no_leaner(in_tier, failed, tier.values)
            is_lean = _peak_bytes(state, failed) <= lean_peak_bytes and floor_bytes(failed) <= lean_floor_bytes
            if counts and is_lean and not any(_saves_more(state, other, in_tier) for other in state.open(tier)):
                return True
    return False


def _saves_more(state: SearchState, candidate: Candidate, failed: Candidate) -> bool:
    """A prediction may be far out, or not know a knob at all. So what is sure to save memory must have been tried."""
    changed = candidate.changes_from(failed)
    if not any(KNOBS[knob].domain.takes_more_memory(failed[knob], candidate[knob]) for knob in changed):
        return False
    moments = state.estimator.prior.moments
    looks_alike = candidate.allocator == failed.allocator and moments(candidate) == moments(failed)
    return looks_alike or layout_of(candidate) == layout_of(failed)
