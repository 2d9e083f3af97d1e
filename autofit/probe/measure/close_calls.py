"""Which of a sweep's settings need more timing."""

from __future__ import annotations

import math
import statistics

CLEAR = 2.0  # standard errors
NEGLIGIBLE = 0.03  # a share of the speed that is not worth more steps
_FEW_STEPS_SPREAD = 0.04  # assumed for one step, with the weight of one more


def _summary(seconds: list[float]) -> tuple[float, float]:
    """The median's logarithm and its standard error."""
    logs = [math.log(max(each, 1e-9)) for each in seconds]
    middle = statistics.median(logs)
    spread = 1.5 * statistics.median(abs(each - middle) for each in logs)  # one hiccup must not count
    variance = (spread**2 * (len(logs) - 1) + _FEW_STEPS_SPREAD**2) / len(logs)
    return middle, 1.25 * math.sqrt(variance / len(logs))


def undecided(seconds: dict[int, list[float]]) -> list[int]:
    """The leader and those that may yet beat it by enough to matter. None once there are no such."""
    timed = {index: _summary(own) for index, own in seconds.items() if own}
    if len(timed) < 2:
        return []
    leader = min(timed, key=timed.__getitem__)
    best, doubt = timed[leader]
    possible_gains = {index: best - own + CLEAR * math.hypot(error, doubt) for index, (own, error) in timed.items()}
    rivals = [index for index, gain in possible_gains.items() if gain > NEGLIGIBLE and index != leader]
    return sorted([leader, *rivals]) if rivals else []
