"""What one launch can measure together, and what that is worth. A sweep times several candidates of one layout."""

import collections
from collections.abc import Mapping

from autofit.core.candidate import Candidate
from autofit.core.trial import Purpose, Request
from autofit.engines import engine_of
from autofit.knobs import KNOBS, layout_of
from autofit.knobs.checkpointing import PARTIAL
from autofit.search.space import Tier
from autofit.search.state import SearchState

SWEEP_WINDOW = 3  # a first, a middle and a last micro-batch
_ALSO_SWEPT = 0.002  # a chance of fitting: one more setting costs little, and the probe stops at the edge
_MOST_PARTIAL = 3
_WORTH_A_SETTING = 0.003  # the share of the time that one more setting must be expected to save
_HOPELESS = 0.85  # of a sure setting's speed


def recomputing_less(candidate: Candidate) -> list[Candidate]:
    """The same with less checkpointing, which is faster wherever it fits."""
    knob = KNOBS["checkpointing"]
    less = (value for value in knob.choices if knob.domain.takes_more_memory(value, candidate.checkpointing))
    return [candidate.replace(checkpointing=value) for value in less]


def _must_not_accumulate(candidate: Candidate) -> bool:
    """A sweep can fill its window with short batches. But FSDP keeps whole gradients even for those."""
    return candidate.accumulation == 1 and engine_of(candidate).accumulation_takes_memory


def launch_of(candidate: Candidate, state: SearchState) -> tuple[object, ...]:
    """What the candidates of one sweep have in common."""
    problem = state.problem
    # DeepSpeed builds Ulysses' attention for one size of batch.
    is_size_fixed = problem.facts.feeds_itself or candidate.number("ulysses_split", 1) > 1
    micro_batch = candidate.micro_batch if is_size_fixed else None
    checkpointing = None if problem.model.switches_checkpointing else candidate.checkpointing
    return layout_of(candidate), micro_batch, checkpointing, _must_not_accumulate(candidate)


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
    sure = {c for c in same if c in state.evidence.fits or state.estimator.chance(c) > 1 - _ALSO_SWEPT}
    group = [c for c in group if c == chosen or _is_worth_timing(c, same, sure, state)]
    group = _with_few_partial(group, chosen, state)
    window = min(max(c.accumulation for c in group), SWEEP_WINDOW)
    if engine_of(chosen).accumulates_itself and window > min(c.accumulation for c in group):
        window = SWEEP_WINDOW  # its update is part of the last batch, so only a middle one shows what a filler takes
    is_split_fixed = all(c.accumulation == state.problem.given.accumulation for c in same)
    if is_split_fixed or chosen.fetches != chosen.accumulation or not state.evidence.may_shorten:
        window = chosen.accumulation
        group = [c for c in group if c.accumulation == window]
    if len(group) == 1:
        return state.confirmation_request(chosen, tier)
    device_bytes = state.estimator.device_bytes
    group.sort(key=lambda c: (device_bytes(c), c.micro_batch, c.checkpointing == "off"))
    # The probe can switch checkpointing off and on again only if the job has set it up.
    first = min(group, key=lambda c: c.checkpointing == "off")
    # The launch must not end before the lighter ones are measured, and its first update accumulates in full.
    if (first != group[0] and first not in sure) or first.accumulation == 1 < window:
        smallest = min(group, key=lambda c: c.micro_batch)
        first = first.replace(micro_batch=smallest.micro_batch, accumulation=smallest.accumulation)
        if first not in same:
            return state.confirmation_request(chosen, tier)
    group = [c for c in group if c != first]
    return Request(purpose=Purpose.SWEEP, candidates=(first, *group), window=window)


def _with_few_partial(group: list[Candidate], chosen: Candidate, state: SearchState) -> list[Candidate]:
    """Of the many ways to checkpoint some layers, the few that are expected to gain the most over all or none."""
    estimator = state.estimator
    partial = [c for c in group if c.checkpointing in PARTIAL and c != chosen]
    whole = [c for c in group if c not in partial]

    def promise(candidate: Candidate) -> float:
        not_needed = max(map(estimator.chance, set(recomputing_less(candidate)).intersection(group)), default=0)
        # Where it is needed, the heavier settings do not fit. So it has only the leaner ones to beat.
        leaner = [c for c in whole if estimator.device_bytes(c) <= estimator.device_bytes(candidate)]
        gain = estimator.gain(candidate, max(leaner, key=estimator.speed)) if leaner else 1
        return (estimator.chance(candidate) - not_needed) * gain

    kept = [c for c in sorted(partial, key=promise, reverse=True)[:_MOST_PARTIAL] if promise(c) > _WORTH_A_SETTING]
    return [c for c in group if c not in partial or c in kept]


def _is_worth_timing(candidate: Candidate, same: list[Candidate], sure: set[Candidate], state: SearchState) -> bool:
    """`same` are all candidates of its layout, and `sure` those of them that are sure to fit."""
    fits = state.evidence.fits
    estimator = state.estimator
    if layout_of(candidate) in state.evidence.swept and candidate in fits:
        return candidate == max((c for c in same if c in fits), key=state.evidence.rate)  # only to compare with
    recomputes_in_vain = candidate.checkpointing != "offload" and not sure.isdisjoint(recomputing_less(candidate))
    is_hopeless = estimator.speed(candidate) < _HOPELESS * max(map(estimator.speed, sure), default=0)
    is_out_of_reach = candidate not in fits and estimator.chance(candidate) < _ALSO_SWEPT
    return not (recomputes_in_vain or is_out_of_reach or (is_hopeless and estimator.prior.doubt == 1))
