"""Which of the configs that fit is the winner. A job that fits as given is changed only for a clear gain."""

from __future__ import annotations

import math

from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Speed
from autofit.search.evidence import Evidence

TIE_SHARES = (0.015, 0.03)  # a tie is a standard error wide, within these bounds
NOISE_SHARE = 0.10  # the most by which two standard errors may keep a confirmed winner in place
LEAST_GAIN = 0.02  # launches drift by more than the spread of their own steps shows
_ONE_STEP_ERROR = 0.02  # a single timed step has no spread of its own


def rate(outcome: Outcome) -> float:
    return outcome.speed.samples_per_second if outcome.speed else 0.0


def _held(outcome: Outcome) -> tuple[int, float]:
    return outcome.memory.device_bytes if outcome.memory else 0, -rate(outcome)


def _ties(outcome: Outcome, best: Outcome, errors: int = 1, most: float = TIE_SHARES[1]) -> bool:
    noise = errors * math.hypot(*(o.speed.uncertainty if o.speed else 0.0 for o in (outcome, best)))
    return rate(outcome) >= rate(best) * (1 - min(max(noise, TIE_SHARES[0]), most))


def _is_clearly_faster(new: Speed | None, own: Speed | None) -> bool:
    if new is None or own is None:
        return False
    noise = 2 * math.hypot(new.uncertainty or _ONE_STEP_ERROR, own.uncertainty or _ONE_STEP_ERROR)
    return new.samples_per_second > own.samples_per_second * (1 + max(noise, LEAST_GAIN))


class Ranking:
    def __init__(self, evidence: Evidence, given: Candidate, fits: dict[Candidate, Outcome]) -> None:
        self._evidence, self._given, self.fits = evidence, given, fits
        # The fastest of its launches, so that a gain is never owed to one slow start.
        self._own_speed = max(evidence.fresh_speeds(given), key=lambda speed: speed.samples_per_second, default=None)
        self.own = fits.get(evidence.key(given)) if self._own_speed else None  # if it fits, and no pin excludes it

    def _is_own(self, candidate: Candidate) -> bool:
        """The allocator is changed for safety, not for speed."""
        return self._evidence.key(candidate).replace(allocator=self._given.allocator) == self._evidence.key(self._given)

    def _confirmed_speed(self, candidate: Candidate) -> Speed | None:
        twins = (candidate, candidate.replace(allocator="expandable"))
        return next((speed for twin in twins for speed in self._evidence.fresh_speeds(twin)), None)

    def is_worth_changing(self, candidate: Candidate) -> bool:
        if self.own is None or self._is_own(candidate):
            return True
        if confirmed := self._confirmed_speed(candidate):
            return _is_clearly_faster(confirmed, self._own_speed)
        return _is_clearly_faster(self.fits[candidate].speed, self.own.speed)

    def refuted(self) -> list[Outcome]:
        """Those whose confirmation showed no clear gain."""
        unworthy = (candidate for candidate in self.fits if not self.is_worth_changing(candidate))
        return [self.fits[candidate] for candidate in unworthy if self._confirmed_speed(candidate)]

    def winner(self) -> Candidate:
        worthy = [candidate for candidate in self.fits if self.is_worth_changing(candidate)]
        others = [candidate for candidate in worthy if not self._is_own(candidate)]
        if self.refuted():  # the sweep has misled once, so its runners-up do not get a launch each
            others = list(filter(self._confirmed_speed, others))
        contenders = others if self.own and others else [c for c in worthy if c in others or self._is_own(c)]
        best = max((self.fits[candidate] for candidate in contenders), key=rate)
        tied = [candidate for candidate in contenders if _ties(self.fits[candidate], best)]
        # One that is already confirmed stays the winner, so that a rerun does not change its mind over noise.
        close = (candidate for candidate in contenders if _ties(self.fits[candidate], best, 2, NOISE_SHARE))
        confirmed = [c for c in close if self._evidence.confirmation(self._evidence.with_eval_batch(c))]
        return min(confirmed or tied, key=lambda candidate: _held(self.fits[candidate]))

    def ties(self, winner: Outcome) -> int:
        """How many others were as fast, if the winner was chosen among them for its memory."""
        best = max(self.fits.values(), key=rate)
        tied = [outcome for outcome in self.fits.values() if _ties(outcome, best)]
        return len(tied) - 1 if min(tied, key=_held) is winner else 0

    def speedup(self, confirmed: Outcome) -> float | None:
        if not (self._own_speed and confirmed.speed and confirmed.candidate.cutoff == self._given.cutoff):
            return None
        if self._is_own(confirmed.candidate):
            return 1.0
        return confirmed.speed.samples_per_second / self._own_speed.samples_per_second

    def unconfirmed_gain(self, confirmed: Outcome) -> Outcome | None:
        return max(self.refuted(), key=rate, default=None) if self._is_own(confirmed.candidate) else None
