"""Which launch is worth its time: for a config that fits, for a faster one, or for a witness."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics

from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.engines import engine_of
from autofit.knobs import layout_of, numerics_of
from autofit.search import gradients
from autofit.search.estimator import as_run
from autofit.search.launches import Launches
from autofit.search.space import Tier
from autofit.search.state import SearchState
from autofit.search.study import Study

WORTH_A_LAUNCH = 0.015  # the share of the time that it must be expected to save
PER_LAUNCH = 0.01  # what each further launch for speed adds to that
NEARLY_FREE = 0.005  # the same for one that stands in for a reference launch
RETRY_COST = 0.10  # what a launch that finds nothing is held to cost, as a share of the speed
LAST_FOR_SPEED = 6  # which leaves room for a confirmation and a reference within eight launches
AS_LEAN = 0.05  # of the budget, above the least that is predicted for any config
MOST_MISSES = 2  # launches that find no fit, after which the leanest config is next
SURE = 0.9  # a chance of fitting
MOST_REFERENCES = 2


class LaunchPolicy:
    def __init__(self, state: SearchState) -> None:
        self._state, self._space, self._problem, self._trials = state, state.space, state.problem, state.trials
        self._evidence, self._estimator = state.evidence, state.estimator
        self._launches = Launches(state.problem, state.evidence, state.estimator)
        self._frontiers: dict[int, list[Candidate]] = {}
        self.not_worth_more = False  # the job is too short for a launch that it would otherwise have got

    def _predicted_bytes(self, candidate: Candidate) -> float:
        return max(map(sum, self._estimator.prior.moments(candidate))) * (
            1 - 0.01 * (candidate.allocator == "expandable")
        )

    def _frontier(self, tier: Tier) -> list[Candidate]:
        """From the least memory to the most, uncorrected: failures make just the lean ones look heavier."""
        family = self._space.candidates(self._space.templates[tier])
        if id(family) not in self._frontiers:
            usable = [candidate for candidate in family if self._estimator.conceivable(candidate)]
            self._frontiers[id(family)] = sorted(usable, key=self._predicted_bytes)
        return self._frontiers[id(family)]

    def _leanest(self, tier: Tier) -> Candidate | None:
        return next(filter(self._state.is_open, (lean.replace(**tier.values) for lean in self._frontier(tier))), None)

    def _is_disproved(self, tier: Tier) -> bool:
        """Whether a config that is about as lean as any has really run out of memory, here or at a shorter cutoff."""
        prior, slack = self._estimator.prior, AS_LEAN * self._problem.budget_bytes
        every = [lean.replace(**tier.values) for lean in self._frontier(tier)]
        peak = min(map(self._predicted_bytes, every), default=0)
        floor = min(map(prior.floor_bytes, every), default=0)
        failed = (as_run(o) for o in self._evidence.outcomes if o.verdict.lacks_device_memory and o.phase == "step")
        cutoff = self._space.bases(tier)[0].cutoff
        same = (c for c in failed if tier.holds(c.replace(cutoff=cutoff)) and (c.cutoff or 0) <= (cutoff or math.inf))
        lean = [c for c in same if self._predicted_bytes(c) <= peak + slack and prior.floor_bytes(c) <= floor + slack]
        # A prediction may be far out, so what is known to save memory must have been tried whatever it says.
        return any(not self._has_leaner_twin(candidate, tier) for candidate in lean)

    def _has_leaner_twin(self, failed: Candidate, tier: Tier) -> bool:
        """Whether the same layout is still open with a smaller micro-batch, or with checkpointing."""
        for other in self._state.open(tier):
            same_layout = layout_of(other.replace(cutoff=failed.cutoff)) == layout_of(failed)
            recomputes = other.checkpointing != "off" and failed.checkpointing == "off"
            if same_layout and (other.micro_batch < failed.micro_batch or recomputes):
                return True
        return False

    def _is_settled(self, tier: Tier) -> bool:
        """Whether the very leanest config has run out of memory, or one that needs no more."""
        for candidate in (lean.replace(**tier.values) for lean in self._frontier(tier)):
            if self._state.is_open(candidate):
                return False
            failure = self._evidence.ruled_out(candidate, self._estimator.resident_bytes)
            if failure and failure.verdict.lacks_device_memory and self._state.is_permitted(candidate):
                return self._is_disproved(tier) or failure.phase != "step"
        return True

    def _misses(self, tier: Tier | None = None) -> int:
        """Launches in which nothing fitted, for this tier or for any that changes the training."""
        own = self._space.tiers[0]
        missed = (t for t in self._trials[1:] if t.outcomes and all(o.verdict.lacks_memory for o in t.outcomes))
        return sum(tier.holds(t.request.launched) if tier else not own.holds(t.request.launched) for t in missed)

    def less_harmful(self, reached: Tier | None) -> Request | None:
        """A launch for a tier that is better than the one reached, or for any while nothing fits."""
        tiers, estimator = self._space.tiers, self._estimator
        # After each miss it aims further down, so that a poor estimate does not make it crawl.
        skipped = 0 if reached else 2 ** self._misses() - 1
        likely, possible, rest = (dict[Tier, Candidate]() for _ in range(3))
        for tier in tiers if reached is None else tiers[: tiers.index(reached)]:
            if (leanest := self._leanest(tier)) is None:
                continue
            is_disproved = functools.partial(self._is_settled if tier is tiers[0] else self._is_disproved, tier)
            if self._misses(tier) > MOST_MISSES * (tier is tiers[0]) and is_disproved():
                continue
            # An estimate alone never gives up the training as it is.
            if tier is tiers[0] and (estimator.possible(leanest) or not is_disproved()):
                return self._first_fit(tier, leanest)
            (likely if estimator.likely(leanest) else possible if estimator.possible(leanest) else rest)[tier] = leanest
            if len(likely) > skipped:
                break
        # Nor does it settle how far the training must be changed, or that no change would do.
        last_resort = {tier: rest[tier] for tier in list(rest)[-1:] if not (reached or self._is_disproved(tier))}
        chosen = likely or possible or last_resort
        return self._first_fit(*chosen.popitem()) if chosen else None

    def _least_suspect(self, candidates: list[Candidate]) -> list[Candidate]:
        least = min(map(self._evidence.suspicion, candidates), default=0)
        return [candidate for candidate in candidates if self._evidence.suspicion(candidate) == least]

    def _first_fit(self, tier: Tier, leanest: Candidate) -> Request:
        """A faster layout that may not fit goes first, if it would get a launch in any case."""
        estimator, candidates = self._estimator, self._state.open(tier)
        missed = self._misses(self._space.tiers[0]) + self._misses()
        if missed >= MOST_MISSES and not self._evidence.suspicion(leanest):
            return self._launch(leanest, candidates)  # that settles the tier either way
        possible = self._least_suspect(list(filter(estimator.possible, candidates)))
        safe = max(
            filter(estimator.likely, possible), key=lambda c: estimator.speed(c) * estimator.chance(c), default=None
        )
        if safe is None:
            return self._launch(max(possible, key=estimator.chance, default=leanest), candidates)
        fallback = estimator.speed(safe) * (1 - RETRY_COST)
        promises = self._launches.promises(possible, lambda c: max(estimator.speed(c) / fallback - 1, 0))
        return self._launch(self._pick(promises), candidates)

    def faster(self, tier: Tier, fits: dict[Candidate, Outcome]) -> Request | None:
        evidence, estimator, best = self._evidence, self._estimator, max(fits, key=self._evidence.rate)
        candidates = self._state.open(tier)
        untried = [c for c in candidates if c not in fits and estimator.possible(c) and not self._is_pointless(c, fits)]
        promises = self._launches.promises(untried, lambda candidate: estimator.gain(candidate, best))
        fitted = [
            any(o.verdict is Verdict.FITS and tier.holds(o.candidate) for o in t.outcomes) for t in self._trials[1:]
        ]
        explored = len(fitted) - fitted.index(True) if any(fitted) else 0
        bar = WORTH_A_LAUNCH + PER_LAUNCH * max(explored - 1, 0)
        lacks_witness = gradients.lacks_witness(best, self._trials, self._problem.given)

        def is_worth_it(first: Candidate) -> bool:
            stands_in = lacks_witness and estimator.likely(first) and numerics_of(first) != numerics_of(best)
            return promises[first] >= (NEARLY_FREE if stands_in else bar)

        worthy = self._least_suspect(list(filter(is_worth_it, promises)))
        most = max(promises.values(), default=0)
        if len(self._trials) >= LAST_FOR_SPEED and (explored > 1 or most < RETRY_COST):  # all went on finding a fit
            worthy = []
        if explored and not self._pays(most, evidence.rate(best)):
            worthy, self.not_worth_more = [], most >= WORTH_A_LAUNCH
        # The largest batch is not always the fastest, so a layout that leads by default is swept whatever the estimate.
        if not worthy and layout_of(best) not in evidence.swept and (not explored or estimator.prior.doubt > 1):
            worthy = [first for first in promises if layout_of(first) == layout_of(best)]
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
        twins = (candidate.replace(**{knob: value}) for knob, values in others.items() for value in values)
        return any(
            twin in fits and twin != candidate and twin.checkpointing in ("off", candidate.checkpointing)
            for twin in twins
        )

    def _pick(self, promises: dict[Candidate, float]) -> Candidate:
        """Of launches that promise about the same, the one that changes the least."""

        def changes(candidate: Candidate) -> int:
            own = self._problem.given.replace(
                allocator=candidate.allocator
            )  # the promise has the allocator's cost in it
            return sum(a != b for a, b in zip(layout_of(candidate), layout_of(own), strict=True))

        best = max(promises.values())
        tied = [first for first, promise in promises.items() if promise >= best - min(NEARLY_FREE * 2, best / 4)]
        plainest = sorted((c for c in tied if changes(c) == min(map(changes, tied))), key=lambda c: -promises[c])
        alike = [first for first in plainest if promises[first] >= promises[plainest[0]] - NEARLY_FREE / 2]
        return alike[0] if len(alike) == 1 else Study(self._evidence.outcomes).ask(alike)

    def _launch(self, first: Candidate, candidates: list[Candidate]) -> Request:
        request = self._launches.around(first, candidates)
        if request.purpose is Purpose.CONFIRM:
            alone = self._evidence.with_eval_batch(self._state.safe_from_fragments(first, candidates))
            return dataclasses.replace(request, candidates=(alone,))
        return request

    def witness(self, confirmed: Trial, tier: Tier) -> Request | None:
        """One update in another configuration, to compare the winner's with."""
        winner, given = confirmed.request.launched, self._problem.given
        references = [t for t in self._trials if t.request.purpose is Purpose.REFERENCE and t.number > confirmed.number]
        asked = [trial.request.launched for trial in references]
        mute = any(
            not gradients.has_gradient(trial) and trial.outcomes[0].verdict is Verdict.FITS
            for trial in references
            if trial.outcomes
        )
        if mute or len(asked) >= MOST_REFERENCES:
            return None
        # Skip layouts already used as a reference.
        heard = {numerics_of(c) for c in asked} if numerics_of(winner) != numerics_of(given) else set()
        witnesses = [
            c
            for c in self._state.open(tier)
            if gradients.is_witness(c, winner, given) and c not in asked and numerics_of(c) not in heard
            if c in self._evidence.fits or self._estimator.likely(c)
        ]
        if not witnesses:
            return None

        def cost(c: Candidate) -> tuple[bool, bool, bool, int, float]:
            unlike_own = numerics_of(c) != numerics_of(given)
            risky = c not in self._evidence.fits and self._estimator.chance(c) < SURE
            offloads = (c.offload != "none") + (c.checkpointing == "offload")
            return risky, unlike_own, engine_of(c) is engine_of(winner), offloads, self._estimator.device_bytes(c)

        witness = min(witnesses, key=cost)
        return Request(purpose=Purpose.REFERENCE, candidates=(witness,), window=witness.accumulation)
