"""Whether a config is faster than the job as given by more than the noise."""

from __future__ import annotations

import math

from autofit.core.trial import Speed

LEAST_GAIN = 0.02  # launches drift by more than the spread of their own steps shows
ERRORS = 2.0
_ONE_STEP_ERROR = 0.02  # a single timed step has no spread of its own


def is_clear(new: Speed | None, own: Speed | None) -> bool:
    if new is None or own is None:
        return False
    noise = ERRORS * math.hypot(new.uncertainty or _ONE_STEP_ERROR, own.uncertainty or _ONE_STEP_ERROR)
    return new.samples_per_second > own.samples_per_second * (1 + max(noise, LEAST_GAIN))
