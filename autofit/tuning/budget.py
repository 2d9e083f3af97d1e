"""How long tuning may take."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from autofit.core.trial import Trial
from autofit.core.units import duration
from autofit.hardware import slurm

ALLOCATION_SHARE = 0.15
_MARGIN = 1.3


class Budget:
    def __init__(self, seconds: float | None, environment: Mapping[str, str]) -> None:
        remaining = self._remaining = slurm.remaining_seconds(environment)
        self.seconds = seconds or (remaining and remaining * ALLOCATION_SHARE)
        self._end = None if self.seconds is None else time.time() + self.seconds
        # The user's own budget is firm. The default one stretches until something is confirmed.
        self.deadline = self._end if seconds else None

    def cost(self, gpus: int) -> str | None:
        """What to expect, before anything has been measured."""
        if self.seconds is None:
            return None
        hours = f" ({self.seconds * gpus / 3600:,.1f} GPU-hours)" * (self.seconds * gpus >= 360)
        share = (
            f", {self.seconds / self._remaining:.0%} of the {duration(self._remaining)} left" if self._remaining else ""
        )
        longer = "" if self.deadline else "; more only while nothing fits"
        return f"expected cost: a few loads of the job, in at most {duration(self.seconds)}{hours}{share}{longer}"

    def left(self) -> float | None:
        return None if self._end is None else self._end - time.time()

    def hurry_after(self, trials: Sequence[Trial]) -> float | None:
        """When exploring must stop, to leave time for one confirmation."""
        return None if self._end is None else self._end - _MARGIN * max((t.seconds for t in trials), default=0)

    def is_short(self, trials: Sequence[Trial]) -> bool:
        """Whether there is no time for another launch besides the confirmation."""
        hurry = self.hurry_after(trials)
        return hurry is not None and time.time() + max((t.seconds for t in trials), default=0) > hurry
