"""Prune, rank, measure, pick, confirm."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from optuna.samplers import BaseSampler

from autofit.core.answer import Answer
from autofit.core.problem import Problem
from autofit.core.trial import Request, Trial
from autofit.knobs import computes_otherwise, layout_of, numerics_of
from autofit.predict.prior import Prior
from autofit.report import left_out
from autofit.search import escalation, foregone, numerics_check, split_check, study, sweeps
from autofit.search.estimator import Estimator, WarmStart
from autofit.search.evidence import outside_fault
from autofit.search.policy import PolicySampler
from autofit.search.ranking import Ranking
from autofit.search.space import Space, Tier
from autofit.search.state import SearchState

MOST_LAUNCHES = 30  # after which it only confirms what it has
MOST_TO_CONFIRM = 5

MakePrior = Callable[[Problem, int], Prior]  # also given the number of layouts to choose from
MakeSampler = Callable[[SearchState, Tier], BaseSampler]


def search(
    read_trials: Callable[[], tuple[Problem, Sequence[Trial]]],
    run: Callable[[Request], bool],
    hurried: Callable[[], bool] = lambda: False,
    make_prior: MakePrior = lambda problem, _: Prior(problem),
    warm_starts: Callable[[Problem], Sequence[WarmStart]] = lambda _: (),
    make_sampler: MakeSampler = PolicySampler,
) -> Answer:
    """`run` adds one trial to those that `read_trials` gives, or says False when there is no time for it."""
    asked: list[Request] = []
    space = None
    while True:
        problem, trials = read_trials()
        if space is None or space.problem != problem:
            space = Space(problem)
            layouts = {layout_of(candidate) for candidate in space.candidates(space.tiers[0])}
            prior = make_prior(problem, len(layouts))
            estimate = functools.partial(Estimator, problem, prior, warm_starts=warm_starts(problem))
        make_state = functools.partial(SearchState, space, trials, estimate)
        if len(asked) > 1 and outside_fault(trials[:-1]) and (fault := outside_fault(trials)):
            return replace(_best_confirmed(make_state()), stopped_by=fault)
        step = next_step(make_state(), make_sampler, hurried() or len(asked) >= MOST_LAUNCHES)
        if isinstance(step, Answer):
            return step
        # A launch that has twice taught nothing will not teach anything a third time.
        is_stuck = asked.count(step) > 1 or len(asked) >= MOST_LAUNCHES + MOST_TO_CONFIRM
        if is_stuck or not run(step):
            return replace(_best_confirmed(make_state()), unfinished=not is_stuck)
        asked.append(step)


def next_step(state: SearchState, make_sampler: MakeSampler, hurried: bool) -> Request | Answer:
    """The next launch, or the answer. In a hurry it makes do with the first config that fits."""
    if state.evidence.written_files_fail():
        return _without_winner(state)
    # Prune: is there a tier that may fit, and harms the training less than what fits already?
    tier = next(filter(state.fits_in, state.space.tiers), None)
    hopeful = None if hurried and tier else escalation.tier_to_try(state, tier)
    if hopeful and (request := _measure_next(state, hopeful, make_sampler(state, hopeful))):
        return request
    if tier is None:
        return _without_winner(state)
    # Rank and measure, for as long as the sampler expects something faster.
    sampler = make_sampler(state, tier)
    faster = _measure_next(state, tier, sampler)
    if faster and not hurried:
        return faster
    # Pick.
    request = state.confirmation_request(Ranking(state, tier).winner(), tier)
    # Confirm: alone in a launch, and then against the job's own training. What fails that is pruned.
    confirmed = state.evidence.confirmation(request.launched)
    if confirmed is None:
        return request
    split = split_check.check(confirmed, state.trials, state.problem)
    if split.request and not state.split_objection:
        return split.request
    if state.object_to_split(split.objection):
        return next_step(state, make_sampler, hurried)
    numerics = numerics_check.check(confirmed, state)
    if not (numerics.is_settled or hurried) and (reference := numerics_check.next_reference(confirmed, state, tier)):
        return reference
    if state.reject(numerics.objection) or _keeps_own_numerics(state, tier, confirmed, numerics):
        return next_step(state, make_sampler, hurried)
    answer = _with_winner(state, tier, confirmed, numerics, split)
    not_worth_more = isinstance(sampler, PolicySampler) and sampler.not_worth_more
    return replace(answer, unfinished=bool(faster), not_worth_more=not_worth_more)


def _measure_next(state: SearchState, tier: Tier, sampler: BaseSampler) -> Request | None:
    evidence = state.evidence
    tried = (evidence.key(outcome.candidate) for outcome in evidence.outcomes if tier.holds(outcome.candidate))
    speeds = {candidate: evidence.rate(candidate) if state.is_open(candidate) else 0.0 for candidate in tried}
    untried = [candidate for candidate in state.open(tier) if candidate not in evidence.fits]
    chosen = study.suggest(sampler, untried, speeds)
    return sweeps.request_for(chosen, state, tier) if chosen else None


def _keeps_own_numerics(state: SearchState, tier: Tier, confirmed: Trial, numerics: numerics_check.Finding) -> bool:
    """A job that fits does not get other kernels or another engine on trust."""
    if numerics_of(confirmed.request.launched) == numerics_of(state.problem.given):
        return False
    has_gradients = not (confirmed.loop and confirmed.loop.blank)
    has_gradients = has_gradients and not state.problem.ring_reweights(confirmed.request.launched)
    if has_gradients and not numerics.agrees and Ranking(state, tier).own:
        state.keeps_own_numerics = True
    return state.keeps_own_numerics


def _best_confirmed(state: SearchState) -> Answer:
    """The answer when there will be no more launches."""
    for tier in state.space.tiers:
        ranking = Ranking(state, tier)
        for candidate in sorted(ranking.fits, key=state.evidence.rate, reverse=True):
            confirmed = state.evidence.confirmation(state.evidence.with_eval_batch(candidate))
            if confirmed is None or not ranking.is_worth_changing(candidate):
                continue
            split = split_check.check(confirmed, state.trials, state.problem)
            numerics = numerics_check.check(confirmed, state)
            is_refused = state.object_to_split(split.objection) or numerics.objection
            if not is_refused and not _keeps_own_numerics(state, tier, confirmed, numerics):
                return _with_winner(state, tier, confirmed, numerics, split)
    return _without_winner(state)


def _without_winner(state: SearchState) -> Answer:
    by_rules = state.space.left_out()
    held_by = state.split_objection if state.holds_split() else None
    by_trials = left_out.by_trials(state.evidence.outcomes, held_by, state.keeps_own_numerics)
    return Answer(
        left_out=by_rules | by_trials,
        notable=left_out.notable(by_rules, by_trials, state.problem.options),
        split_objection=state.split_objection,
        split_held=state.holds_split(),
    )


def _with_winner(
    state: SearchState, tier: Tier, confirmed: Trial, numerics: numerics_check.Finding, split: split_check.Finding
) -> Answer:
    ranking = Ranking(state, tier)
    winner = state.evidence.key(confirmed.request.launched)
    agreements = []  # one for each part that was changed
    if computes_otherwise(winner, state.problem.given):
        agreements.append(numerics.agrees)
    if winner.micro_batch != state.problem.given.micro_batch:
        agreements.append(split.gradients_agree)
    return replace(
        _without_winner(state),
        confirmed=confirmed,
        permitted=tier.permitted,
        gradients_agree=bool(agreements) and all(agreements),
        own_stop=split.own_stop,
        speedup=ranking.speedup(confirmed.outcomes[0]),
        unconfirmed_gain=ranking.unconfirmed_gain(winner),
        ties=ranking.ties(winner),
        foregone=foregone.gains(winner, state.problem, state.estimator.prior),
        may_fragment=state.may_fragment(winner),
    )
