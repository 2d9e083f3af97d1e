"""Decides when a trial must be stopped. Its bounds come from the job's own pace, never from its timeouts."""

from __future__ import annotations

import time

from autofit.core.trial import Verdict
from autofit.core.units import duration
from autofit.diagnose.failures import Failure
from autofit.probe import events
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.vitals import over_host

# How long a launch may give no sign of work.
_LOADING_SECONDS = 900.0  # a download may stall, or wait for another job's lock. Also for building kernels
_FIRST_STEP_SECONDS = 120.0  # or twice the time that loading took
_STEP_SECONDS = 20.0  # or _SLOWEST_STEPS times the slowest step so far
_SLOWEST_STEPS = 5


class Watchdog:
    """Looks at all nodes together: one that waits while another loads or saves is not stuck."""

    def __init__(self, loading_seconds: float = _LOADING_SECONDS) -> None:
        self._loading_seconds = loading_seconds
        self._started = self._active_at = time.monotonic()
        self._load_took_seconds = 0.0
        self._progress = (-1, False)

    def check(self, seen: TrialEvents) -> Failure | None:
        now = time.monotonic()
        is_compiling = any(beat.compiling for beat in seen.beats.values())
        progress = (seen.progress, is_compiling)
        if progress != self._progress:
            self._progress = progress
            self._active_at = now
        if seen.phase == "load":
            self._load_took_seconds = now - self._started
        if short := seen.last(events.ShortOfHost):
            return Failure(Verdict.HOST_OOM, short.reason + seen.where(short.task))
        task, taken_bytes = seen.fullest_host()  # a node's tasks share its limit, and none of them sees the others
        if seen.nodes and (reason := over_host(taken_bytes, seen.nodes[task].host_bytes)):
            return Failure(Verdict.HOST_OOM, reason + seen.where(task))
        bound_seconds = self._bound_seconds(seen, is_compiling)
        if now - self._active_at <= bound_seconds:
            return None
        reason = f"no rank made progress for {duration(bound_seconds)}"
        # Rank 0 is left out, since it also scans the data.
        beats = [beat for process, beat in seen.beats.items() if process in seen.ranks and beat.rank]
        beats.sort(key=lambda beat: beat.progress)
        if len(beats) > 1 and beats[0].progress < beats[1].progress:
            reason += f", and one is behind the others{seen.where(beats[0].task, beats[0].rank)}"
        return Failure(Verdict.HANG, reason)

    def _bound_seconds(self, seen: TrialEvents, is_compiling: bool) -> float:
        paces = seen.all(events.Pace)
        if seen.phase == "load" or (seen.phase == "eval" and not paces) or is_compiling:
            return self._loading_seconds
        micro_batch = seen.current.micro_batch
        slowest = max((pace.seconds * max(1, micro_batch / pace.micro_batch) for pace in paces), default=0)
        if paces and seen.phase == "step":
            return max(_STEP_SECONDS, _SLOWEST_STEPS * slowest)
        # Evaluation may generate, and saving moves the whole model, so neither goes at the pace of a step.
        return max(_FIRST_STEP_SECONDS, 2 * self._load_took_seconds, _SLOWEST_STEPS * slowest)
