"""Which of a sweep's settings need more timing."""

from __future__ import annotations

import math
import statistics

CLEAR = 2.0  # standard errors
NEGLIGIBLE = 0.03  # a share of the speed that is not worth more steps
_FEW_STEPS_SPREAD = 0.04  # assumed for one step, with the weight of one more


def _spread(logs: list[float]) -> float:
    middle = statistics.median(logs)
    return 1.5 * statistics.median(abs(each - middle) for each in logs)  # one hiccup must not count


def _summaries(seconds: dict[int, list[float]]) -> dict[int, tuple[float, float]]:
    """For each setting that has been timed, the median's logarithm and its standard error."""
    logs = {index: [math.log(max(each, 1e-9)) for each in own] for index, own in seconds.items() if own}
    # The settings share one machine, so the steps of all of them show how noisy that is.
    repeats = [_spread(own) ** 2 for own in logs.values() for _ in own[1:]]
    shared_spread = math.sqrt(statistics.fmean([*repeats, _FEW_STEPS_SPREAD**2]))
    return {
        index: (statistics.median(own), 1.25 * max(_spread(own), shared_spread) / math.sqrt(len(own)))
        for index, own in logs.items()
    }


def undecided(seconds: dict[int, list[float]]) -> list[int]:
    """The leader and those that may yet beat it by enough to matter. None once there are no such."""
    timed = _summaries(seconds)
    if len(timed) < 2:
        return []
    leader = min(timed, key=timed.__getitem__)
    best, doubt = timed[leader]
    possible_gains = {index: best - own + CLEAR * math.hypot(error, doubt) for index, (own, error) in timed.items()}
    rivals = [index for index, gain in possible_gains.items() if gain > NEGLIGIBLE and index != leader]
    return sorted([leader, *rivals]) if rivals else []
