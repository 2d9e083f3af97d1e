"""Prune, rank, measure, pick, confirm."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autofit.core.knobs import SPLIT, Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.search import gradients
from autofit.search.arithmetic import Arithmetic
from autofit.search.estimator import Estimator, Precedent, Prior, as_run
from autofit.search.knowledge import Knowledge
from autofit.search.launches import Launches
from autofit.search.space import Space, Tier
from autofit.search.study import Study

WORTH_A_LAUNCH = 0.015  # the share of the time that it must be expected to save
PER_LAUNCH = 0.01  # what each further launch for speed adds to that
NEARLY_FREE = 0.005  # the same for one that stands in for a reference launch
_RETRY_COST = 0.10  # what a launch that finds nothing is held to cost, as a share of the speed
LAST_FOR_SPEED = 6  # which leaves room for a confirmation and a reference within eight launches
TIE_SHARES = (0.015, 0.10)  # a tie is two standard errors wide, within these bounds
AS_LEAN = 1.1  # times the least that is predicted for any config
FRAGMENT_SHARE = 0.5  # of the activations: what batches of changing size may strand in the default allocator's blocks
_SURE = 0.9  # a chance of fitting
MOST_REFERENCES = 2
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
        step = Search(space, trials, estimate).next(hurried() or len(asked) >= MOST_LAUNCHES)
        if isinstance(step, Answer):
            return step
        # A launch that has twice taught nothing will not teach anything a third time.
        stuck = asked.count(step) > 1 or len(asked) >= MOST_LAUNCHES + 5
        if stuck or not run(step):
            return dataclasses.replace(Search(space, trials, estimate).best_confirmed(), unfinished=not stuck)
        asked.append(step)


def _rate(outcome: Outcome) -> float:
    return outcome.speed.samples_per_second if outcome.speed else 0.0


def _ties(outcome: Outcome, best: Outcome) -> bool:
    noise = 2 * math.hypot(*(o.speed.uncertainty if o.speed else 0.0 for o in (outcome, best)))
    return _rate(outcome) >= _rate(best) * (1 - min(max(noise, TIE_SHARES[0]), TIE_SHARES[1]))


class Search:
    def __init__(
        self, space: Space, trials: Sequence[Trial], estimate: Callable[[Sequence[Outcome]], Estimator]
    ) -> None:
        self._space, self._problem, self._trials, self._estimate = space, space.problem, trials, estimate
        self._rejected: list[Outcome] = []
        self._split_matters, self._not_worth_more = self._problem.split_matters(), False
        self._learn()

    def _learn(self) -> None:
        self._known = Knowledge(self._problem, self._trials, self._rejected)
        self._estimator = self._estimate(self._known.outcomes)
        self._launches = Launches(self._problem, self._known, self._estimator)
        self._frontiers: dict[int, list[Candidate]] = {}

    def next(self, hurried: bool = False) -> Request | Answer:
        if self._known.copies_fail():
            return Answer(left_out=self._left_out())
        tier, fits = self._best_tier()
        if not (hurried and fits) and (request := self._less_harmful(tier)):
            return request
        if tier is None:
            return Answer(left_out=self._left_out(), split_matters=self._split_matters)
        winner = self._winner(fits)
        if not hurried and (request := self._faster(tier, fits)):
            return request
        candidate = self._known.with_eval_batch(self._safe_from_fragments(winner, self._open(tier)))
        confirmed = self._known.confirmation(candidate)
        if confirmed is None:
            return Request(purpose=Purpose.CONFIRM, candidates=(candidate,), window=candidate.accumulation)
        comparison = gradients.compare(confirmed, self._trials, self._problem)
        if not (comparison.settled or hurried) and (request := self._witness(confirmed, tier)):
            return request
        if self._reject(comparison.objection):
            return self.next(hurried)
        return self._answer(confirmed, tier, fits, comparison.agrees)

    def best_confirmed(self) -> Answer:
        """When there will be no more launches."""
        for tier in self._space.tiers:
            fits = self._fits_in(tier)
            for candidate in sorted(fits, key=lambda candidate: -_rate(fits[candidate])):
                if confirmed := self._known.confirmation(self._known.with_eval_batch(candidate)):
                    comparison = gradients.compare(confirmed, self._trials, self._problem)
                    if comparison.objection is None:
                        return self._answer(confirmed, tier, fits, comparison.agrees)
        return Answer(left_out=self._left_out())

    def _reject(self, objection: Outcome | None) -> bool:
        if objection is None or objection in self._rejected:
            return False
        if objection.blame == ("micro_batch",):
            self._split_matters = objection.reason
            if self._may_change_split():
                return False
        self._rejected.append(objection)
        self._learn()
        return True

    def _answer(self, confirmed: Trial, tier: Tier, fits: dict[Candidate, Outcome], agrees: bool) -> Answer:
        winner = fits[self._known.key(confirmed.request.launched)]
        own = self._known.fits.get(self._known.key(self._problem.given))
        comparable = own and _rate(own) and _rate(winner) and own.candidate.cutoff == winner.candidate.cutoff
        return Answer(
            confirmed=confirmed,
            permitted=tier.permitted,
            gradients_agree=agrees,
            speedup=_rate(winner) / _rate(own) if own and comparable else None,
            ties=sum(_ties(outcome, max(fits.values(), key=_rate)) for outcome in fits.values()) - 1,
            may_fragment=self._may_fragment(winner.candidate),
            not_worth_more=self._not_worth_more,
            split_matters=self._split_matters,
            left_out=self._left_out(),
        )

    # What is still open.

    def _may_change_split(self) -> bool:
        options = self._problem.options
        return any(map(options.permits, SPLIT)) or options.global_batch is not None

    def _is_open(self, candidate: Candidate) -> bool:
        keeps_split = candidate.micro_batch == self._problem.given.micro_batch
        if self._split_matters and not keeps_split and not self._may_change_split():
            return False
        return self._known.ruled_out(candidate, self._estimator.resident_bytes) is None

    def _open(self, tier: Tier) -> list[Candidate]:
        return list(filter(self._is_open, self._space.candidates(tier)))

    def _fits_in(self, tier: Tier) -> dict[Candidate, Outcome]:
        held = [candidate for candidate in self._known.fits if tier.holds(candidate) and self._is_open(candidate)]
        offered = set(self._space.candidates(tier)) if held else set()
        return {candidate: self._known.fits[candidate] for candidate in held if candidate in offered}

    def _best_tier(self) -> tuple[Tier | None, dict[Candidate, Outcome]]:
        return next(((tier, fits) for tier in self._space.tiers if (fits := self._fits_in(tier))), (None, {}))

    def _frontier(self, tier: Tier) -> list[Candidate]:
        """From the least memory to the most. Tiers that differ only in the cutoff share the order."""
        family = self._space.family(tier)
        if id(family) not in self._frontiers:
            usable = [candidate for candidate in family if self._estimator.conceivable(candidate)]
            self._frontiers[id(family)] = sorted(usable, key=self._estimator.device_bytes)
        return self._frontiers[id(family)]

    def _leanest(self, tier: Tier) -> Candidate | None:
        return next(filter(self._is_open, (lean.but(cutoff=tier.cutoff) for lean in self._frontier(tier))), None)

    def _is_disproved(self, tier: Tier) -> bool:
        """Whether a config that is about as lean as any has really run out of memory."""

        def predicted(candidate: Candidate) -> float:
            return max(map(sum, self._estimator.prior.moments(candidate.but(cutoff=tier.cutoff))))

        least = min(map(predicted, self._frontier(tier)), default=0)
        failed = (o for o in self._known.outcomes if o.verdict.lacks_device_memory and o.phase == "step")
        return any(tier.holds(o.candidate) and predicted(as_run(o)) <= AS_LEAN * least for o in failed)

    def _may_fragment(self, candidate: Candidate) -> bool:
        """A trial's worst batch meets an empty cache. In an epoch it meets blocks that smaller ones have split."""
        data, device = self._problem.facts.data, self._problem.facts.device
        uneven = data is not None and (len(data.lengths) > 1 or not data.whole)
        if (
            not (uneven and device and device.capacity_bytes and self._problem.on_cuda)
            or candidate.allocator != "default"
        ):
            return False
        memory = getattr(self._known.fits.get(self._known.key(candidate)), "memory", None)
        allocated = memory.allocated_bytes if memory else self._estimator.device_bytes(candidate) - device.context_bytes
        stranded = FRAGMENT_SHARE * max(allocated - self._estimator.resident_bytes(candidate), 0)
        return device.context_bytes + allocated + stranded > device.capacity_bytes

    def _safe_from_fragments(self, candidate: Candidate, candidates: list[Candidate]) -> Candidate:
        twin = candidate.but(allocator="expandable")
        return twin if self._may_fragment(candidate) and twin in candidates else candidate

    # Which launch is next.

    def _less_harmful(self, reached: Tier | None) -> Request | None:
        """A launch for a tier that is better than the one reached, or for any while nothing fits."""
        tiers, estimator, unlikely = self._space.tiers, self._estimator, {}
        for tier in tiers if reached is None else tiers[: tiers.index(reached)]:
            if (leanest := self._leanest(tier)) is None:
                continue
            # An estimate alone never gives up the training as it is.
            if estimator.likely(leanest) or (
                tier is tiers[0] and (estimator.possible(leanest) or not self._is_disproved(tier))
            ):
                return self._first_fit(tier, leanest)
            unlikely[tier] = leanest
        # Nor does it settle how far the training must be changed, or that no change would do.
        worth_trying = [tier for tier, leanest in unlikely.items() if estimator.possible(leanest)]
        if reached is None and not worth_trying:
            worth_trying = [tier for tier in list(unlikely)[-1:] if not self._is_disproved(tier)]
        return self._first_fit(worth_trying[-1], unlikely[worth_trying[-1]]) if worth_trying else None

    def _least_suspect(self, candidates: list[Candidate]) -> list[Candidate]:
        least = min(map(self._known.suspicion, candidates), default=0)
        return [candidate for candidate in candidates if self._known.suspicion(candidate) == least]

    def _first_fit(self, tier: Tier, leanest: Candidate) -> Request:
        """A faster layout that may not fit goes first, if it would get a launch in any case."""
        estimator, candidates = self._estimator, self._open(tier)
        possible = self._least_suspect(list(filter(estimator.possible, candidates)))
        safe = max(
            filter(estimator.likely, possible), key=lambda c: estimator.speed(c) * estimator.chance(c), default=None
        )
        if safe is None:
            return self._launch(max(possible, key=estimator.chance, default=leanest), candidates)
        fallback = estimator.speed(safe) * (1 - _RETRY_COST)
        promises = self._launches.promises(possible, lambda c: max(estimator.speed(c) / fallback - 1, 0))
        return self._launch(self._pick(promises), candidates)

    def _faster(self, tier: Tier, fits: dict[Candidate, Outcome]) -> Request | None:
        known, estimator, best = self._known, self._estimator, max(fits, key=self._known.rate)
        candidates = self._open(tier)
        untried = [c for c in candidates if c not in fits and estimator.possible(c) and not self._is_pointless(c, fits)]
        promises = self._launches.promises(untried, lambda candidate: estimator.gain(candidate, best))
        fitted = [
            any(o.verdict is Verdict.FITS and tier.holds(o.candidate) for o in t.outcomes) for t in self._trials[1:]
        ]
        explored = len(fitted) - fitted.index(True) if any(fitted) else 0
        bar = WORTH_A_LAUNCH + PER_LAUNCH * max(explored - 1, 0)
        lacks_witness = gradients.lacks_witness(best, self._trials, self._problem.given)

        def is_worth_it(first: Candidate) -> bool:
            stands_in = (
                lacks_witness and estimator.likely(first) and gradients.numerics(first) != gradients.numerics(best)
            )
            return promises[first] >= (NEARLY_FREE if stands_in else bar)

        worthy = self._least_suspect(list(filter(is_worth_it, promises))) if len(self._trials) < LAST_FOR_SPEED else []
        if worthy and explored and not self._pays(max(map(promises.__getitem__, worthy)), known.rate(best)):
            worthy, self._not_worth_more = [], True
        # The largest batch is not always the fastest, so a layout that leads by default is swept whatever the estimate.
        if not worthy and best.layout not in known.swept and (not explored or estimator.prior.doubt > 1):
            worthy = [first for first in promises if first.layout == best.layout]
        return self._launch(self._pick({first: promises[first] for first in worthy}), candidates) if worthy else None

    def _pays(self, share: float, rate: float) -> bool:
        problem = self._problem
        if problem.options.time_budget_seconds or problem.facts.length_is_stale or not (problem.total_steps and rate):
            return True
        saved = share * problem.total_steps * problem.global_batch / rate
        return saved > statistics.fmean(trial.seconds for trial in self._trials)

    def _is_pointless(self, candidate: Candidate, fits: dict[Candidate, Outcome]) -> bool:
        """Recomputing what fits without it, or a layout that has already been timed with the other allocator."""
        others = {"checkpointing": ("off", "on"), "allocator": ("default", "expandable")}
        twins = (candidate.but(**{knob: value}) for knob, values in others.items() for value in values)
        return any(
            twin in fits and twin != candidate and twin.checkpointing in ("off", candidate.checkpointing)
            for twin in twins
        )

    def _pick(self, promises: dict[Candidate, float]) -> Candidate:
        """Of launches that promise about the same, the one that changes the least."""

        def changes(candidate: Candidate) -> int:
            own = self._problem.given.but(allocator=candidate.allocator)  # the promise has the allocator's cost in it
            return sum(a != b for a, b in zip(candidate.layout, own.layout, strict=True))

        best = max(promises.values())
        tied = [first for first, promise in promises.items() if promise >= best - min(NEARLY_FREE * 2, best / 4)]
        plainest = sorted((c for c in tied if changes(c) == min(map(changes, tied))), key=lambda c: -promises[c])
        alike = [first for first in plainest if promises[first] >= promises[plainest[0]] - NEARLY_FREE / 2]
        return alike[0] if len(alike) == 1 else Study(self._known.outcomes).ask(alike)

    def _launch(self, first: Candidate, candidates: list[Candidate]) -> Request:
        request = self._launches.around(first, candidates)
        if request.purpose is Purpose.CONFIRM:
            alone = self._known.with_eval_batch(self._safe_from_fragments(first, candidates))
            return dataclasses.replace(request, candidates=(alone,))
        return request

    def _winner(self, fits: dict[Candidate, Outcome]) -> Candidate:
        best = max(fits.values(), key=_rate)
        tied = [candidate for candidate, outcome in fits.items() if _ties(outcome, best)]
        # One that is already confirmed stays the winner, so that a rerun does not change its mind over noise.
        confirmed = [c for c in tied if self._known.confirmation(self._known.with_eval_batch(c))]

        def held(candidate: Candidate) -> tuple[int, float]:
            memory = fits[candidate].memory
            return memory.device_bytes if memory else 0, -_rate(fits[candidate])

        return min(confirmed or tied, key=held)

    def _witness(self, confirmed: Trial, tier: Tier) -> Request | None:
        """One update in another configuration, to compare the winner's with."""
        winner, given = confirmed.request.launched, self._problem.given
        references = [t for t in self._trials if t.request.purpose is Purpose.REFERENCE and t.number > confirmed.number]
        asked = [trial.request.launched for trial in references]
        mute = any(
            trial.gradient is None and trial.outcomes[0].verdict is Verdict.FITS
            for trial in references
            if trial.outcomes
        )
        unchanged = self._known.key(winner).but(allocator=given.allocator) == self._known.key(given)
        if mute or len(asked) >= MOST_REFERENCES or unchanged:
            return None
        # One of these has already spoken, or started from other weights.
        heard = (
            {gradients.numerics(c) for c in asked} if gradients.numerics(winner) != gradients.numerics(given) else set()
        )
        witnesses = [
            c
            for c in self._open(tier)
            if gradients.is_witness(c, winner, given) and c not in asked and gradients.numerics(c) not in heard
            if c in self._known.fits or self._estimator.likely(c)
        ]
        if not witnesses:
            return None

        def cost(c: Candidate) -> tuple[bool, bool, bool, int, float]:
            unlike_own = gradients.numerics(c) != gradients.numerics(given)
            risky = c not in self._known.fits and self._estimator.chance(c) < _SURE
            offloads = (c.offload != "none") + (c.checkpointing == "offload")
            return risky, unlike_own, c.engine == winner.engine, offloads, self._estimator.device_bytes(c)

        witness = min(witnesses, key=cost)
        return Request(purpose=Purpose.REFERENCE, candidates=(witness,), window=witness.accumulation)

    def _left_out(self) -> dict[str, str]:
        reasons = self._space.left_out()
        for outcome in self._known.outcomes:
            if outcome.blame:
                knob = {"engine": "sharding", "accumulation": "micro_batch"}.get(outcome.blame[0], outcome.blame[0])
                named = knob if knob in ("micro_batch", "cutoff", "eval_batch") else f"{knob}={outcome.candidate[knob]}"
                reasons[named] = outcome.reason
        if self._split_matters and not self._may_change_split():
            reasons["micro_batch"] = f"{self._split_matters}; --allow micro_batch lets it change"
        return reasons
