"""What one launch can measure together, and what that is worth. A sweep times several candidates of one layout."""

import collections
from collections.abc import Mapping

from autofit.core.candidate import Candidate
from autofit.core.trial import Purpose, Request
from autofit.engines import engine_of
from autofit.knobs import layout_of
from autofit.search.space import Tier
from autofit.search.state import SearchState

SWEEP_WINDOW = 3  # a first, a middle and a last micro-batch
_ALSO_SWEPT = 0.002  # a chance of fitting: one more setting costs little, and the probe stops at the edge
_HOPELESS = 0.7  # of a sure setting's speed


def _must_not_accumulate(candidate: Candidate, state: SearchState) -> bool:
    """In a sweep it would have to, and FSDP, for one, needs far more memory for that."""
    takes_memory = engine_of(candidate).accumulation_takes_memory
    return candidate.accumulation == 1 and (takes_memory or state.evidence.fails_accumulating(candidate))


def launch_of(candidate: Candidate, state: SearchState) -> tuple[object, ...]:
    """What the candidates of one sweep have in common."""
    problem = state.problem
    micro_batch = candidate.micro_batch if problem.facts.feeds_itself else None
    checkpointing = None if problem.model.switches_checkpointing else candidate.checkpointing
    return layout_of(candidate), micro_batch, checkpointing, _must_not_accumulate(candidate, state)


def expected_gains(gains: Mapping[Candidate, float], state: SearchState) -> dict[Candidate, float]:
    """From what each candidate would gain if it fitted, what each launch is expected to, by its best candidate."""
    chance = state.estimator.chance
    launches = collections.defaultdict(list)
    for candidate in gains:
        launches[launch_of(candidate, state)].append(candidate)
    expected = {}
    for candidates in launches.values():
        # They share one error of prediction, so a slower one counts only for the cases in which no faster fits.
        covered = total = 0.0
        for candidate in sorted(candidates, key=gains.__getitem__, reverse=True):
            total += max(chance(candidate) - covered, 0) * gains[candidate]
            covered = max(covered, chance(candidate))
        expected[max(candidates, key=lambda c: chance(c) * gains[c])] = total
    return expected


def request_for(chosen: Candidate, state: SearchState, tier: Tier) -> Request:
    """A sweep of all that is worth measuring together with the chosen one. If nothing is, its confirmation."""
    suspects = state.evidence.count_suspects
    same = [c for c in state.open(tier) if layout_of(c) == layout_of(chosen) and suspects(c) <= suspects(chosen)]
    group = [c for c in same if launch_of(c, state) == launch_of(chosen, state)]
    group = [c for c in group if c == chosen or _is_worth_timing(c, chosen, same, state)]
    window = min(max(c.accumulation for c in group), SWEEP_WINDOW)
    is_split_fixed = all(c.accumulation == state.problem.given.accumulation for c in same)
    if is_split_fixed or not state.evidence.may_shorten:
        window = chosen.accumulation
        group = [c for c in group if c.accumulation == window]
    if len(group) == 1:
        return state.confirmation_request(chosen, tier)
    device_bytes = state.estimator.device_bytes
    group.sort(key=lambda c: (device_bytes(c.replace(accumulation=2)), c.micro_batch, c.checkpointing == "off"))
    # The probe can switch checkpointing off and on again only if the job has set it up.
    first = min(group, key=lambda c: c.checkpointing == "off")
    group.remove(first)
    return Request(purpose=Purpose.SWEEP, candidates=(first, *group), window=window)


def _is_worth_timing(candidate: Candidate, chosen: Candidate, same: list[Candidate], state: SearchState) -> bool:
    fits = state.evidence.fits
    estimator = state.estimator
    if layout_of(candidate) in state.evidence.swept and candidate in fits:
        return candidate == max((c for c in same if c in fits), key=state.evidence.rate)  # only to compare with

    def is_sure(other: Candidate) -> bool:
        return other in fits or estimator.chance(other) > 1 - _ALSO_SWEPT

    plain = candidate.replace(checkpointing="off")
    recomputes_in_vain = candidate.checkpointing == "on" and plain in same and is_sure(plain)
    is_hopeless = is_sure(chosen) and estimator.speed(candidate) < _HOPELESS * estimator.speed(chosen)
    is_out_of_reach = candidate not in fits and estimator.chance(candidate) < _ALSO_SWEPT
    return not (recomputes_in_vain or is_out_of_reach or (is_hopeless and estimator.prior.doubt == 1))
