"""Which of the configs that fit is the winner. A job that fits as given is changed only for a clear gain."""

import math

from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Speed
from autofit.knobs.checkpointing import PARTIAL
from autofit.search.space import Tier
from autofit.search.state import SearchState
from autofit.search.sweeps import recomputing_less

LEAST_TIE = 0.015  # a tie is a standard error wide, within this share of the speed and the next
MOST_TIE = 0.03
MOST_NOISE = 0.10  # by which two standard errors may keep a confirmed winner in place
LEAST_GAIN = 0.02  # launches drift by more than the spread of their own steps shows
_ONE_STEP_ERROR = 0.02  # a single timed step has no spread of its own


def _is_clearly_faster(new: Speed | None, own: Speed | None) -> bool:
    if new is None or own is None:
        return False
    noise = 2 * math.hypot(new.uncertainty or _ONE_STEP_ERROR, own.uncertainty or _ONE_STEP_ERROR)
    return new.samples_per_second > own.samples_per_second * (1 + max(noise, LEAST_GAIN))


class Ranking:
    """The measured candidates of one tier, beside the job as given."""

    def __init__(self, state: SearchState, tier: Tier) -> None:
        self._evidence = state.evidence
        self._given = state.evidence.key(state.problem.given)
        self.fits = state.fits_in(tier)
        # The fastest of its launches, so that a gain is never owed to one slow start.
        own_speeds = self._evidence.fresh_speeds(self._given)
        self._own_speed = max(own_speeds, key=lambda speed: speed.samples_per_second, default=None)
        self.own = self.fits.get(self._given) if self._own_speed else None  # if it fits, and no pin excludes it

    def _is_own(self, candidate: Candidate) -> bool:
        """The allocator is changed for safety, not for speed."""
        return self._evidence.key(candidate).replace(allocator=self._given.allocator) == self._given

    def _confirmed_speeds(self, candidate: Candidate) -> list[Speed]:
        fresh_speeds = self._evidence.fresh_speeds
        return fresh_speeds(candidate) or fresh_speeds(candidate.replace(allocator="expandable"))

    def is_worth_changing(self, candidate: Candidate) -> bool:
        if self.own is None or self._is_own(candidate):
            return True
        if confirmed := self._confirmed_speeds(candidate):
            return _is_clearly_faster(confirmed[0], self._own_speed)
        return _is_clearly_faster(self.fits[candidate].speed, self.own.speed)

    def _recomputes_in_vain(self, candidate: Candidate) -> bool:
        """One layer in eight costs too little for a clock to show, and the tie would go to the leaner config."""
        less = (other for other in recomputing_less(candidate) if other in self.fits and self._evidence.rate(other))
        return candidate.checkpointing in PARTIAL and not self._is_own(candidate) and any(less)

    def _refuted(self) -> list[Candidate]:
        """The candidates whose confirmation showed no clear gain."""
        return [c for c in self.fits if not self.is_worth_changing(c) and self._confirmed_speeds(c)]

    def _tied(self, candidates: list[Candidate], errors: int = 1, most: float = MOST_TIE) -> list[Candidate]:
        """The candidates within that many standard errors of the fastest, from the leanest to the heaviest."""
        rate = self._evidence.rate
        best = max(candidates, key=rate)

        def is_tied(candidate: Candidate) -> bool:
            speeds = (self.fits[candidate].speed, self.fits[best].speed)
            noise = errors * math.hypot(*(speed.uncertainty for speed in speeds if speed))
            return rate(candidate) >= rate(best) * (1 - min(max(noise, LEAST_TIE), most))

        def device_bytes(candidate: Candidate) -> int:
            memory = self.fits[candidate].memory
            return memory.device_bytes if memory else 0

        return sorted(filter(is_tied, candidates), key=lambda candidate: (device_bytes(candidate), -rate(candidate)))

    def winner(self) -> Candidate:
        contenders = [c for c in self.fits if self.is_worth_changing(c) and not self._recomputes_in_vain(c)]
        if self._refuted():  # the sweep has misled once, so its runners-up do not get a launch each
            contenders = [c for c in contenders if self._is_own(c) or self._confirmed_speeds(c)]
        if self.own:
            contenders = [c for c in contenders if not self._is_own(c)] or contenders
        # One that is already confirmed stays the winner, so that a rerun does not change its mind over noise.
        for candidate in self._tied(contenders, errors=2, most=MOST_NOISE):
            if self._evidence.confirmation(self._evidence.with_eval_batch(candidate)):
                return candidate
        return self._tied(contenders)[0]

    def ties(self, winner: Candidate) -> int:
        """How many others were as fast, if the winner was chosen among them for its memory."""
        leanest, *others = self._tied(list(self.fits))
        return len(others) if leanest == winner else 0

    def speedup(self, confirmed: Outcome) -> float | None:
        if not (self._own_speed and confirmed.speed and confirmed.candidate.cutoff == self._given.cutoff):
            return None
        if self._is_own(confirmed.candidate):
            return 1.0
        return confirmed.speed.samples_per_second / self._own_speed.samples_per_second

    def unconfirmed_gain(self, winner: Candidate) -> Outcome | None:
        refuted = self._refuted()
        return self.fits[max(refuted, key=self._evidence.rate)] if refuted and self._is_own(winner) else None
