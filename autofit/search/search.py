"""Prune, rank, measure, pick, confirm."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.guards.loop import Objection
from autofit.knobs import layout_of, numerics_of
from autofit.search import gradients, split_check
from autofit.search.arithmetic import Arithmetic
from autofit.search.estimator import Estimator, Prior, WarmStart
from autofit.search.faults import outside_fault
from autofit.search.policy import LaunchPolicy
from autofit.search.ranking import Ranking, rate
from autofit.search.space import Space, Tier
from autofit.search.state import SearchState

MOST_LAUNCHES = 30

MakePrior = Callable[[Problem, int], Prior]  # also given the number of layouts to choose from


@dataclass(frozen=True, kw_only=True)
class Answer:
    confirmed: Trial | None = None
    permitted: bool = True  # False: it changes the training in a way that was not allowed
    gradients_agree: bool = False
    speedup: float | None = None
    ties: int = 0
    may_fragment: bool = False
    split_objection: Objection | None = None
    split_held: bool = False  # for that objection
    own_stop: int | None = None  # updates under the job's own split
    left_out: dict[str, str] = field(default_factory=dict)
    notable: tuple[str, ...] = ()  # of those, what a user would have expected to be searched
    unconfirmed_gain: Outcome | None = None  # it led the sweep, but its confirmation was no faster than the job
    stopped_by: Outcome | None = None  # a failure that no config caused, and that came twice
    unfinished: bool = False  # the time ran out first
    not_worth_more: bool = False  # the job is too short for a launch that it would otherwise have got

    @property
    def split_matters(self) -> str | None:
        """How another split was seen to change the training."""
        return self.split_objection.cause if self.split_objection and self.split_objection.is_shown else None


def search(
    state: Callable[[], tuple[Problem, Sequence[Trial]]],
    run: Callable[[Request], bool],
    hurried: Callable[[], bool] = lambda: False,
    make_prior: MakePrior = lambda problem, _: Arithmetic(problem),
    precedents: Callable[[Problem], Sequence[WarmStart]] = lambda _: (),
) -> Answer:
    """`run` adds one trial to the state, or says False when there is no time for it."""
    asked: list[Request] = []
    space = None
    while True:
        problem, trials = state()
        if space is None or space.problem != problem:
            space = Space(problem)
            layouts = len({layout_of(candidate) for candidate in space.candidates(space.tiers[0])})
            estimate = functools.partial(
                Estimator, problem, make_prior(problem, layouts), precedents=precedents(problem)
            )
        if len(asked) > 1 and all(faults := [outside_fault(trials, len(trials) - back) for back in (1, 2)]):
            return dataclasses.replace(
                Search(SearchState(space, trials, estimate)).best_confirmed(), stopped_by=faults[0]
            )
        step = Search(SearchState(space, trials, estimate)).next(hurried() or len(asked) >= MOST_LAUNCHES)
        if isinstance(step, Answer):
            return step
        # A launch that has twice taught nothing will not teach anything a third time.
        stuck = asked.count(step) > 1 or len(asked) >= MOST_LAUNCHES + 5
        if stuck or not run(step):
            return dataclasses.replace(
                Search(SearchState(space, trials, estimate)).best_confirmed(), unfinished=not stuck
            )
        asked.append(step)


class Search:
    def __init__(self, board: SearchState) -> None:
        self._state, self._space, self._problem, self._trials = board, board.space, board.problem, board.trials
        self._evidence, self._policy = board.evidence, LaunchPolicy(board)
        self._hold_split_if_it_differs()

    def _check_split(self, confirmed: Trial) -> split_check.Finding:
        if not split_check.applies(confirmed.request.launched, self._problem.given):
            return split_check.Finding()
        return split_check.SplitCheck(confirmed, self._trials, self._problem).run()

    def _hold_split_if_it_differs(self) -> None:
        """What one split has shown holds for the others, also when that config no longer leads."""
        for trial in self._trials:
            if trial.request.purpose is Purpose.CONFIRM and trial.loop:
                finding = self._check_split(trial)
                if finding.objection and not finding.request and self._fitted(trial):
                    self._state.object_to_split(finding.objection)

    @staticmethod
    def _fitted(trial: Trial) -> bool:
        return any(outcome.verdict is Verdict.FITS for outcome in trial.outcomes)

    def next(self, hurried: bool = False) -> Request | Answer:
        if self._evidence.copies_fail():
            return self._no_answer()
        tier, fits = self._state.best_tier()
        if not (hurried and fits) and (request := self._policy.less_harmful(tier)):
            return request
        if tier is None:
            return self._no_answer()
        ranking = Ranking(self._evidence, self._problem.given, fits)
        winner = ranking.winner()
        faster = self._policy.faster(tier, fits)
        if faster and not hurried:
            return faster
        candidate = self._evidence.with_eval_batch(self._state.safe_from_fragments(winner, self._state.open(tier)))
        confirmed = self._evidence.confirmation(candidate)
        if confirmed is None:
            return Request(purpose=Purpose.CONFIRM, candidates=(candidate,), window=candidate.accumulation)
        split = self._check_split(confirmed)
        if split.request and not self._state.split_objection:
            return split.request
        if split.objection and self._state.object_to_split(split.objection):
            return Search(self._state).next(hurried)
        comparison = self._compare(confirmed)
        if not (comparison.settled or hurried) and (request := self._policy.witness(confirmed, tier)):
            return request
        if self._state.reject(comparison.objection) or self._holds_numerics(confirmed, comparison, ranking):
            return Search(self._state).next(hurried)
        answer = self._answer(confirmed, tier, ranking, comparison, split)
        return dataclasses.replace(answer, unfinished=bool(faster))

    def _compare(self, confirmed: Trial) -> gradients.Comparison:
        return gradients.compare(confirmed, self._trials, self._problem, self._state.split_objection is not None)

    def _holds_numerics(self, confirmed: Trial, comparison: gradients.Comparison, ranking: Ranking) -> bool:
        """A job that fits does not get other kernels or another engine on trust."""
        changed = numerics_of(confirmed.request.launched) != numerics_of(self._problem.given)
        learns = not (confirmed.loop and confirmed.loop.blank)
        self._state.holds_numerics |= changed and learns and not comparison.agrees and ranking.own is not None
        return changed and self._state.holds_numerics

    def best_confirmed(self) -> Answer:
        """When there will be no more launches."""
        for tier in self._space.tiers:
            fits = self._state.fits_in(tier)
            ranking = Ranking(self._evidence, self._problem.given, fits)
            for candidate in sorted(fits, key=lambda candidate: -rate(fits[candidate])):
                confirmed = self._evidence.confirmation(self._evidence.with_eval_batch(candidate))
                if confirmed is None or not ranking.is_worth_changing(candidate):
                    continue
                split, comparison = self._check_split(confirmed), self._compare(confirmed)
                if split.objection and self._state.object_to_split(split.objection):
                    continue
                if comparison.objection is None and not self._holds_numerics(confirmed, comparison, ranking):
                    return self._answer(confirmed, tier, ranking, comparison, split)
        return self._no_answer()

    def _no_answer(self) -> Answer:
        board, routine, found = self._state, self._space.left_out(), self._found_in_trials()
        pinned = [name for name in routine if name.partition("=")[0] in self._problem.options.pins]
        return Answer(
            left_out=routine | found,
            notable=tuple(dict.fromkeys([*found, *pinned, *(name for name in routine if name == "micro_batch")])),
            split_objection=board.split_objection,
            split_held=board.holds_split(),
        )

    def _answer(
        self,
        confirmed: Trial,
        tier: Tier,
        ranking: Ranking,
        comparison: gradients.Comparison,
        split: split_check.Finding,
    ) -> Answer:
        launched, given = confirmed.request.launched, self._problem.given
        winner = ranking.fits[self._evidence.key(launched)]
        # Each part that was changed must have been compared.
        compared = [comparison.agrees] * gradients.needs_witness(launched, given)
        compared += [split.gradients_agree] * (launched.micro_batch != given.micro_batch)
        return dataclasses.replace(
            self._no_answer(),
            confirmed=confirmed,
            permitted=tier.permitted,
            gradients_agree=bool(compared) and all(compared),
            own_stop=split.own_stop,
            speedup=ranking.speedup(confirmed.outcomes[0]),
            unconfirmed_gain=ranking.unconfirmed_gain(confirmed.outcomes[0]),
            ties=ranking.ties(winner),
            may_fragment=self._state.may_fragment(winner.candidate),
            not_worth_more=self._policy.not_worth_more,
        )

    def _found_in_trials(self) -> dict[str, str]:
        reasons = {}
        for outcome in self._evidence.outcomes:
            if outcome.blame:
                knob = {"engine": "sharding", "accumulation": "micro_batch"}.get(outcome.blame[0], outcome.blame[0])
                named = knob if knob in ("micro_batch", "cutoff", "eval_batch") else f"{knob}={outcome.candidate[knob]}"
                reasons[named] = outcome.reason
        if (objection := self._state.split_objection) and self._state.holds_split():
            cure = f"to free it, {objection.cure}; " * bool(objection.cure)
            reasons["micro_batch"] = f"{objection.cause}; {cure}--allow micro_batch lets it change all the same"
        if self._state.holds_numerics:
            reasons["other engines and kernels"] = "one was faster, but its gradients could not be compared; --pin it"
        return reasons
