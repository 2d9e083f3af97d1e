"""Whether a loop makes the same updates, at the same learning rates, under two splits of its batch."""

import math

from autofit.core.answer import Objection
from autofit.core.facts import LoopFacts
from autofit.core.problem import Problem

# A short last update, or its absence, makes an epoch one update longer or shorter, and the schedule with it.
STOP_TOLERANCE = 0.01
RATE_TOLERANCE = 0.02
_MOST_UNEVENNESS = 0.1
_SETTING_NAMES = {"learning_rate": "learning rate", "warmup_steps": "warm-up", "warmup_ratio": "warm-up"}


def uneven_slack(loop: LoopFacts | None, problem: Problem) -> float:
    """By how much two splits may differ only because a mean over each micro-batch weighs uneven samples otherwise."""
    return 0.0 if loop is None or problem.trainer.sums_tokens else min(loop.unevenness, _MOST_UNEVENNESS)


def _count(updates: int | None) -> str:
    return "no set number of" if updates is None else f"{updates:,}"


def settings_differ(own: LoopFacts, other: LoopFacts, split: str) -> Objection | None:
    for name in sorted(own.settings.keys() & other.settings.keys()):
        before, after = own.settings[name], other.settings[name]
        if not math.isclose(before, after, rel_tol=RATE_TOLERANCE):
            shown = _SETTING_NAMES.get(name, name)
            cause = f"the {shown} follows the split: {before:g} under the job's own, and {after:g} under {split}"
            return Objection(cause, "derive it from micro-batch × accumulation × ranks")
    return None


def course_differs(own: LoopFacts, other: LoopFacts, split: str) -> Objection | None:
    """`own` is the loop under the job's split, and `other` under `split`."""
    if own.stop != other.stop and not math.isclose(own.stop or 0, other.stop or 0, rel_tol=STOP_TOLERANCE):
        cause = f"the loop would stop after {_count(other.stop)} updates under {split}, "
        cause += f"and after {_count(own.stop)} under the job's own"
        if where := own.stop_where or other.stop_where:
            cause += f" ({where})"
        return Objection(cause, "count its length in updates, not in batches, and drop no batch")
    if objection := settings_differ(own, other, split):
        return objection
    peak = max(own.rates.values(), default=0.0)
    for update in sorted(map(int, own.rates.keys() & other.rates.keys())):
        before, after = own.rates[str(update)], other.rates[str(update)]
        # Near its end a schedule is near zero, where one update more or less is a large share.
        slack = 0.0 if own.stop == other.stop else RATE_TOLERANCE * peak
        is_reached = own.stop is None or update < own.stop
        if is_reached and not math.isclose(before, after, rel_tol=RATE_TOLERANCE, abs_tol=slack):
            cause = f"the learning rate of update {update + 1:,} is {after:.3g} under {split}, and {before:.3g} under"
            cure = "count the schedule in updates, and scale it only by micro-batch × accumulation × ranks"
            return Objection(f"{cause} the job's own split", cure)
    if not (own.stop_understood and other.stop_understood):
        cause = "it could not be seen when the loop would stop, so another split may change the number of updates"
        return Objection(cause, "end it by comparing a count of updates with a limit", is_shown=False)
    return None
