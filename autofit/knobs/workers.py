"""The processes that load data for each rank. They are raised only after a trial has waited for its batches."""

import math

from autofit.core.problem import Problem
from autofit.knobs.base import Cost, Knob, Rule
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import Spelling

MOST = 16
_MARGIN = 1.5  # loading is uneven


def _enough(problem: Problem) -> list[int]:
    """As many as hide the wait, within the rank's share of the cores and of the host's memory."""
    wait = problem.facts.data_wait
    if wait is None:
        return []
    # Without workers the wait is all of the loading. With some, they were busy throughout.
    busy = wait.workers or wait.share
    needed = math.ceil(_MARGIN * busy / max(1 - wait.share, 0.01))
    ranks = problem.topology.ranks_per_node
    room_bytes = (problem.host_bytes or math.inf) * (1 - problem.options.headroom) / ranks - wait.rank_bytes
    # Two may wait for a disk without a core of their own.
    count = int(min(needed, max(wait.cores // ranks, 2), room_bytes / max(wait.rank_bytes, 1), MOST))
    return [count] if count > wait.workers else []


KNOB = Knob(
    name="workers",
    domain=Numbers(least=0, to_try=_enough),
    default=0,
    cost=Cost(acts_on_device=False, speed_doubt=0.05),
    rules=(
        Rule(
            ("workers",),
            lambda c, p: p.facts.data_wait and not p.facts.data_wait.is_repeatable,
            "other workers would make other batches, since the data is a stream or is loaded with random draws",
            advisory=True,
        ),
    ),
    spellings=(Spelling(("dataloader_num_workers", "num_workers")),),
)
