"""How long tuning may take."""

import time
from collections.abc import Mapping, Sequence

from autofit.core.trial import Trial
from autofit.core.units import duration
from autofit.hardware import slurm

ALLOCATION_SHARE = 0.15
_MARGIN = 1.3  # a confirmation may take this many times as long as the longest trial so far


class Budget:
    """The time that the user gives a tuning, or else a share of what is left of the SLURM allocation."""

    def __init__(self, seconds: float | None, environment: Mapping[str, str]) -> None:
        self._remaining = slurm.remaining_seconds(environment)
        self.seconds = seconds
        if not seconds and self._remaining is not None:
            self.seconds = self._remaining * ALLOCATION_SHARE
        self.end = None if self.seconds is None else time.time() + self.seconds
        # The user's own budget is firm. The default one stretches until something is confirmed.
        self.deadline = self.end if seconds else None

    def cost(self, gpus: int) -> str | None:
        """What to expect, before anything has been measured."""
        if self.seconds is None:
            return None
        text = f"expected cost: a few loads of the job, in at most {duration(self.seconds)}"
        if self.seconds * gpus >= 360:
            text += f" ({self.seconds * gpus / 3600:,.1f} GPU-hours)"
        if self._remaining:
            text += f", {self.seconds / self._remaining:.0%} of the {duration(self._remaining)} left"
        return text if self.deadline else f"{text}; more only while nothing fits"

    def hurry_after(self, trials: Sequence[Trial]) -> float | None:
        """When exploring must stop, to leave time for one confirmation."""
        return None if self.end is None else self.end - _MARGIN * _longest_seconds(trials)

    def is_short(self, trials: Sequence[Trial]) -> bool:
        """Whether there is no time for another launch besides the confirmation."""
        hurry_after = self.hurry_after(trials)
        return hurry_after is not None and time.time() + _longest_seconds(trials) > hurry_after


def _longest_seconds(trials: Sequence[Trial]) -> float:
    return max((trial.seconds for trial in trials), default=0)
