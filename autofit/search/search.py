"""Prune, rank, measure, pick, confirm."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autofit.core.knobs import SPLIT, Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.search import gradients
from autofit.search.estimator import Estimator, SimpleEstimator
from autofit.search.knowledge import Knowledge
from autofit.search.space import Space, Tier
from autofit.search.study import Study

SWEEP_WINDOW = 3  # a first, a middle and a last micro-batch
WORTH_A_LAUNCH = 1.03
PER_MISS = 0.04  # what each launch in vain adds to that
TIE_SHARES = (0.015, 0.10)  # a tie is two standard errors wide, within these bounds
FAR = 1.3  # times the budget
FRAGMENT_SHARE = 0.5  # of the activations: what batches of changing size may strand in the default allocator's blocks
MOST_REFERENCES = 2
MOST_LAUNCHES = 30

MakeEstimator = Callable[[Problem, Sequence[Outcome], dict[Candidate, float]], Estimator]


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


def search(
    state: Callable[[], tuple[Problem, Sequence[Trial]]],
    run: Callable[[Request], bool],
    hurried: Callable[[], bool] = lambda: False,
    make_estimator: MakeEstimator = SimpleEstimator,
) -> Answer:
    """`run` adds one trial to the state, or says False when there is no time for it."""
    asked: list[Request] = []
    space = None
    while True:
        problem, trials = state()
        space = space if space and space.problem == problem else Space(problem)
        step = Search(space, trials, make_estimator).next(hurried() or len(asked) >= MOST_LAUNCHES)
        if isinstance(step, Answer):
            return step
        # A launch that has twice taught nothing will not teach anything a third time.
        stuck = asked.count(step) > 1 or len(asked) >= MOST_LAUNCHES + 5
        if stuck or not run(step):
            return dataclasses.replace(Search(space, trials, make_estimator).best_confirmed(), unfinished=not stuck)
        asked.append(step)


def _rate(outcome: Outcome) -> float:
    return outcome.speed.samples_per_second if outcome.speed else 0.0


def _ties(outcome: Outcome, best: Outcome) -> bool:
    noise = 2 * math.hypot(*(o.speed.uncertainty if o.speed else 0.0 for o in (outcome, best)))
    return _rate(outcome) >= _rate(best) * (1 - min(max(noise, TIE_SHARES[0]), TIE_SHARES[1]))


class Search:
    def __init__(self, space: Space, trials: Sequence[Trial], make_estimator: MakeEstimator) -> None:
        self._space, self._problem, self._trials, self._make_estimator = space, space.problem, trials, make_estimator
        self._rejected: list[Outcome] = []
        self._split_matters = self._problem.split_matters()
        self._learn()

    def _learn(self) -> None:
        self._known = Knowledge(self._problem, self._trials, self._rejected)
        speeds = {candidate: _rate(outcome) for candidate, outcome in self._known.fits.items() if outcome.speed}
        self._estimator = self._make_estimator(self._problem, self._known.outcomes, speeds)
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

    def _leanest(self, tier: Tier) -> Candidate | None:
        """The open candidate that needs the least, unless one that needs no more has failed."""
        family = self._space.family(tier)
        if id(family) not in self._frontiers:
            usable = [candidate for candidate in family if self._estimator.conceivable(candidate)]
            self._frontiers[id(family)] = sorted(usable, key=self._estimator.device_bytes)
        for lean in self._frontiers[id(family)]:
            candidate = lean.but(cutoff=tier.cutoff)
            failure = self._known.ruled_out(candidate, self._estimator.resident_bytes)
            if (
                failure
                and failure.verdict.lacks_device_memory
                and failure.phase == "step"
                and not self._suspicion(candidate)
            ):
                if candidate.engine == failure.candidate.engine and candidate.accumulation > 1:
                    return None
            elif self._is_open(candidate):
                return candidate
        return None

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

    def _suspicion(self, candidate: Candidate) -> int:
        return sum(candidate[knob] == value for knob, value in self._known.suspects)

    # Which launch is next.

    def _less_harmful(self, reached: Tier | None) -> Request | None:
        """A launch for a tier that is better than the one reached, or for any while nothing fits."""
        tiers, estimator = self._space.tiers, self._estimator
        better = tiers if reached is None else tiers[: tiers.index(reached)]
        leanest = {tier: candidate for tier in better if (candidate := self._leanest(tier))}
        if not leanest:
            return None
        # An estimate alone never gives up the training as it is.
        likely = [tier for tier, candidate in leanest.items() if tier is tiers[0] or estimator.likely(candidate)]
        possible = [tier for tier, candidate in leanest.items() if estimator.possible(candidate)]
        # Nor does it settle how far the training must be changed, unless the next step up is far out of reach.
        near = [
            t
            for t, c in leanest.items()
            if reached is None or estimator.device_bytes(c) < FAR * self._problem.budget_bytes
        ]
        if not (likely or possible or near):
            return None
        tier = likely[0] if likely else (possible or near)[-1]
        candidates = self._open(tier)
        first = self._pick([candidate for candidate in candidates if estimator.likely(candidate)]) or leanest[tier]
        return self._sweep(first, candidates)

    def _faster(self, tier: Tier, fits: dict[Candidate, Outcome]) -> Request | None:
        best = max(fits, key=lambda candidate: _rate(fits[candidate]))
        candidates = self._open(tier)
        untried = [
            c for c in candidates if c not in fits and self._estimator.possible(c) and not self._is_pointless(c, fits)
        ]
        # The largest batch is not always the fastest, so the leading layout is swept whatever the estimate.
        beside = [c for c in untried if c.layout == best.layout and c.layout not in self._known.swept]
        fitted = [any(o.verdict is Verdict.FITS for o in trial.outcomes) for trial in self._trials]
        misses = fitted[fitted.index(True) :].count(False) if any(fitted) else 0
        bar = _rate(fits[best]) * (WORTH_A_LAUNCH + PER_MISS * misses)
        hopeful = [c for c in untried if self._estimator.speed(c, hopeful=True) > bar]
        first = (
            self._pick([c for c in hopeful if self._estimator.likely(c)]) or self._pick(hopeful) or self._pick(beside)
        )
        if first and not self._estimator.likely(first) and (twin := first.but(allocator="expandable")) in untried:
            first = twin  # if that fails too, it rules out both
        return self._sweep(first, candidates) if first else None

    def _is_pointless(self, candidate: Candidate, fits: dict[Candidate, Outcome]) -> bool:
        """Recomputing what fits without it, or a layout that has already been timed with the other allocator."""
        others = {"checkpointing": ("off", "on"), "allocator": ("default", "expandable")}
        twins = (candidate.but(**{knob: value}) for knob, values in others.items() for value in values)
        return any(
            twin in fits and twin != candidate and twin.checkpointing in ("off", candidate.checkpointing)
            for twin in twins
        )

    def _pick(self, candidates: list[Candidate]) -> Candidate | None:
        if not candidates:
            return None
        least = min(map(self._suspicion, candidates))
        speeds = {c: self._estimator.speed(c) for c in candidates if self._suspicion(c) == least}
        tied = [c for c, speed in speeds.items() if speed >= max(speeds.values()) * (1 - TIE_SHARES[0])]

        def changes(candidate: Candidate) -> int:
            return sum(a != b for a, b in zip(candidate.layout, self._problem.given.layout, strict=True))

        plainest = [c for c in tied if changes(c) == min(map(changes, tied))]
        if len({candidate.layout for candidate in plainest}) == 1:
            return plainest[0]
        return Study(self._known.outcomes).ask(plainest)

    def _sweep(self, first: Candidate, candidates: list[Candidate]) -> Request:
        """All that can be measured in the launch that measures `first`."""
        known, estimator = self._known, self._estimator
        same = [c for c in candidates if c.layout == first.layout and self._suspicion(c) <= self._suspicion(first)]
        group = [c for c in same if c == first or (estimator.possible(c) and not self._is_overtaken(c, first, same))]

        def runs_alone(c: Candidate) -> bool:
            return c.accumulation == 1 and (c.engine == "fsdp" or known.failed_only_accumulating(c))

        group = [c for c in group if runs_alone(c) == runs_alone(first)]
        splits_fixed = (
            len({c.accumulation for c in same}) == 1 and first.accumulation == self._problem.given.accumulation
        )
        if not known.shortens or splits_fixed:
            group = [c for c in group if c.accumulation == first.accumulation]
        if len(group) == 1:
            alone = known.with_eval_batch(self._safe_from_fragments(first, candidates))
            return Request(purpose=Purpose.CONFIRM, candidates=(alone,), window=first.accumulation)
        group.sort(
            key=lambda c: (estimator.device_bytes(c.but(accumulation=2)), c.micro_batch, c.checkpointing == "off")
        )
        # The probe can switch checkpointing off and on again only if the job has set it up.
        group.insert(0, group.pop(next((at for at, c in enumerate(group) if c.checkpointing != "off"), 0)))
        longest = max(c.accumulation for c in group)
        window = min(longest, SWEEP_WINDOW) if known.shortens and not splits_fixed else longest
        return Request(purpose=Purpose.SWEEP, candidates=tuple(group), window=window)

    def _is_overtaken(self, candidate: Candidate, first: Candidate, same: list[Candidate]) -> bool:
        if candidate.layout in self._known.swept and candidate in self._known.fits:
            leader = max((c for c in same if c in self._known.fits), key=lambda c: _rate(self._known.fits[c]))
            return candidate != leader  # it is timed again only to compare with
        twin = candidate.but(checkpointing="off")
        roomy = twin in self._known.fits or self._estimator.device_bytes(twin) < self._problem.budget_bytes / 2
        return candidate.checkpointing == "on" and first.checkpointing == "off" and twin in same and roomy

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

        def cost(c: Candidate) -> tuple[bool, bool, bool, float]:
            unlike_own = gradients.numerics(c) != gradients.numerics(given)
            return unlike_own, c.engine == winner.engine, c.offload != "none", self._estimator.device_bytes(c)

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
