"""Prune, rank, measure, pick, confirm."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autofit.core.knobs import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Request, Trial
from autofit.search import gradients
from autofit.search.arithmetic import Arithmetic
from autofit.search.board import Board
from autofit.search.choice import Choice
from autofit.search.estimator import Estimator, Precedent, Prior
from autofit.search.space import Space, Tier

TIE_SHARES = (0.015, 0.03)  # a tie is a standard error wide, within these bounds
NOISE_SHARE = 0.10  # the most by which two standard errors may keep a confirmed winner in place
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
    split_matters: str | None = None
    split_held: bool = False  # it matters, and was not allowed to change
    left_out: dict[str, str] = field(default_factory=dict)
    unfinished: bool = False  # the time ran out first
    not_worth_more: bool = False  # the job is too short for a launch that it would otherwise have got


def search(
    state: Callable[[], tuple[Problem, Sequence[Trial]]],
    run: Callable[[Request], bool],
    hurried: Callable[[], bool] = lambda: False,
    make_prior: MakePrior = lambda problem, _: Arithmetic(problem),
    precedents: Callable[[Problem], Sequence[Precedent]] = lambda _: (),
) -> Answer:
    """`run` adds one trial to the state, or says False when there is no time for it."""
    asked: list[Request] = []
    space = None
    while True:
        problem, trials = state()
        if space is None or space.problem != problem:
            space = Space(problem)
            layouts = len({candidate.layout for candidate in space.candidates(space.tiers[0])})
            estimate = functools.partial(
                Estimator, problem, make_prior(problem, layouts), precedents=precedents(problem)
            )
        step = Search(Board(space, trials, estimate)).next(hurried() or len(asked) >= MOST_LAUNCHES)
        if isinstance(step, Answer):
            return step
        # A launch that has twice taught nothing will not teach anything a third time.
        stuck = asked.count(step) > 1 or len(asked) >= MOST_LAUNCHES + 5
        if stuck or not run(step):
            return dataclasses.replace(Search(Board(space, trials, estimate)).best_confirmed(), unfinished=not stuck)
        asked.append(step)


def _rate(outcome: Outcome) -> float:
    return outcome.speed.samples_per_second if outcome.speed else 0.0


def _held(outcome: Outcome) -> tuple[int, float]:
    return outcome.memory.device_bytes if outcome.memory else 0, -_rate(outcome)


def _ties(outcome: Outcome, best: Outcome, errors: int = 1, most: float = TIE_SHARES[1]) -> bool:
    noise = errors * math.hypot(*(o.speed.uncertainty if o.speed else 0.0 for o in (outcome, best)))
    return _rate(outcome) >= _rate(best) * (1 - min(max(noise, TIE_SHARES[0]), most))


class Search:
    def __init__(self, board: Board) -> None:
        self._board, self._space, self._problem, self._trials = board, board.space, board.problem, board.trials
        self._known, self._choice = board.known, Choice(board)

    def next(self, hurried: bool = False) -> Request | Answer:
        if self._known.copies_fail():
            return self._no_answer()
        tier, fits = self._board.best_tier()
        if not (hurried and fits) and (request := self._choice.less_harmful(tier)):
            return request
        if tier is None:
            return self._no_answer()
        winner = self._winner(fits)
        faster = self._choice.faster(tier, fits)
        if faster and not hurried:
            return faster
        candidate = self._known.with_eval_batch(self._board.safe_from_fragments(winner, self._board.open(tier)))
        confirmed = self._known.confirmation(candidate)
        if confirmed is None:
            return Request(purpose=Purpose.CONFIRM, candidates=(candidate,), window=candidate.accumulation)
        comparison = gradients.compare(confirmed, self._trials, self._problem)
        if not (comparison.settled or hurried) and (request := self._choice.witness(confirmed, tier)):
            return request
        if self._board.reject(comparison.objection):
            return Search(self._board).next(hurried)
        return dataclasses.replace(self._answer(confirmed, tier, fits, comparison.agrees), unfinished=bool(faster))

    def best_confirmed(self) -> Answer:
        """When there will be no more launches."""
        for tier in self._space.tiers:
            fits = self._board.fits_in(tier)
            for candidate in sorted(fits, key=lambda candidate: -_rate(fits[candidate])):
                if confirmed := self._known.confirmation(self._known.with_eval_batch(candidate)):
                    comparison = gradients.compare(confirmed, self._trials, self._problem)
                    if comparison.objection is None:
                        return self._answer(confirmed, tier, fits, comparison.agrees)
        return self._no_answer()

    def _no_answer(self) -> Answer:
        board = self._board
        return Answer(left_out=self._left_out(), split_matters=board.split_matters, split_held=board.holds_split())

    def _answer(self, confirmed: Trial, tier: Tier, fits: dict[Candidate, Outcome], agrees: bool) -> Answer:
        winner = fits[self._known.key(confirmed.request.launched)]
        own = self._known.fits.get(self._known.key(self._problem.given))
        comparable = own and _rate(own) and _rate(winner) and own.candidate.cutoff == winner.candidate.cutoff
        tied = [outcome for outcome in fits.values() if _ties(outcome, max(fits.values(), key=_rate))]
        return dataclasses.replace(
            self._no_answer(),
            confirmed=confirmed,
            permitted=tier.permitted,
            gradients_agree=agrees,
            speedup=_rate(winner) / _rate(own) if own and comparable else None,
            ties=len(tied) - 1 if min(tied, key=_held) is winner else 0,
            may_fragment=self._board.may_fragment(winner.candidate),
            not_worth_more=self._choice.not_worth_more,
        )

    def _winner(self, fits: dict[Candidate, Outcome]) -> Candidate:
        best = max(fits.values(), key=_rate)
        tied = [candidate for candidate, outcome in fits.items() if _ties(outcome, best)]
        # One that is already confirmed stays the winner, so that a rerun does not change its mind over noise.
        close = (candidate for candidate, outcome in fits.items() if _ties(outcome, best, 2, NOISE_SHARE))
        confirmed = [c for c in close if self._known.confirmation(self._known.with_eval_batch(c))]
        return min(confirmed or tied, key=lambda candidate: _held(fits[candidate]))

    def _left_out(self) -> dict[str, str]:
        reasons = self._space.left_out()
        for outcome in self._known.outcomes:
            if outcome.blame:
                knob = {"engine": "sharding", "accumulation": "micro_batch"}.get(outcome.blame[0], outcome.blame[0])
                named = knob if knob in ("micro_batch", "cutoff", "eval_batch") else f"{knob}={outcome.candidate[knob]}"
                reasons[named] = outcome.reason
        if self._board.holds_split():
            reasons["micro_batch"] = f"{self._board.split_matters}; --allow micro_batch lets it change"
        return reasons
