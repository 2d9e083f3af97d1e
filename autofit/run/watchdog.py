"""Decides when a launch must be stopped. Its bounds come from the job's own pace, never from its timeouts."""

from __future__ import annotations

import time
from dataclasses import dataclass

from autofit.core.trial import Verdict
from autofit.core.units import duration
from autofit.diagnose.failures import Failure
from autofit.run.trial_events import TrialEvents
from autofit.run.vitals import over_host


@dataclass(frozen=True, kw_only=True)
class Patience:
    """Seconds without a sign of work."""

    loading: float = 900.0  # a download may stall, or wait for another job's lock. Also for building kernels
    first_step: float = 120.0  # or twice the time that loading took
    step: float = 20.0  # or `steps` times the slowest step so far
    steps: float = 5.0
    after_failure: float = 2.0  # for the other ranks to tell theirs


class Watchdog:
    """Over all nodes: one that waits while another loads or saves is not stuck."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._started = self._active = time.monotonic()
        self._load_seconds = 0.0
        self._progress = (-1, False)

    def check(self, reading: TrialEvents) -> Failure | None:
        now = time.monotonic()
        if (progress := (reading.progress, reading.is_compiling)) != self._progress:
            self._progress, self._active = progress, now
        if reading.phase == "load":
            self._load_seconds = now - self._started
        if short := reading.last("short_of_host"):
            return Failure(Verdict.HOST_OOM, short["reason"] + reading.where(short))
        node, taken = reading.fullest_host()  # a node's tasks share its limit, and none of them sees the others
        if node and (reason := over_host(taken, node.host_bytes)):
            return Failure(Verdict.HOST_OOM, reason + f" (on {node.name})" * (len(reading.nodes) > 1))
        if now - self._active > (bound := self._bound(reading)):
            behind = reading.furthest_behind()
            who = f", and one is behind the others{reading.where(behind)}" if behind else ""
            return Failure(Verdict.HANG, f"no rank made progress for {duration(bound)}{who}")
        return None

    def _bound(self, reading: TrialEvents) -> float:
        patience, paces = self._patience, reading.all("pace")
        if reading.phase == "load" or (reading.phase == "eval" and not paces) or reading.is_compiling:
            return patience.loading
        if not paces:
            return max(patience.first_step, 2 * self._load_seconds)
        micro_batch = reading.last("phase").get("micro_batch", 1)
        slowest = max(pace["seconds"] * max(1, micro_batch / pace["micro_batch"]) for pace in paces)
        # Evaluation may generate, and saving moves the whole model, so neither goes at the pace of a step.
        least = patience.step if reading.phase == "step" else max(patience.first_step, 2 * self._load_seconds)
        return float(max(least, patience.steps * slowest))
