"""Decides when a launch must be stopped. Its bounds come from the job's own pace, never from its timeouts."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from autofit.core.trial import Verdict
from autofit.core.units import MiB, duration, size
from autofit.diagnose.failures import Failure
from autofit.hardware.host import HostMemory
from autofit.trial.reading import Reading


@dataclass(frozen=True, kw_only=True)
class Patience:
    """Seconds without a sign of work."""

    loading: float = 900.0  # a download may stall, or wait for another job's lock
    first_step: float = 120.0  # or twice the time that loading took
    step: float = 20.0  # or `steps` times the slowest step so far
    steps: float = 5.0
    after_failure: float = 2.0  # for the other ranks to tell theirs


_BUSY_BYTES = 256 * 1024  # of reads and writes between two looks; heartbeats take far less
_LOOK_SECONDS = 1.0


class Watchdog:
    def __init__(self, root_pid: int, log: Path, host: HostMemory, patience: Patience) -> None:
        self._root, self._log, self._host, self._patience = psutil.Process(root_pid), log, host, patience
        self._started = self._active = time.monotonic()
        self._load_seconds = 0.0
        self._looked = 0.0
        self._progress = -1
        self._work = (0, 0, 0, 0.0, 0.0)

    def check(self, reading: Reading) -> Failure | None:
        now = time.monotonic()
        if reading.progress != self._progress:
            self._progress, self._active = reading.progress, now
        if reading.phase == "load":
            self._load_seconds = now - self._started
        reserve = min(self._host.limit_bytes // 20, 4096 * MiB)
        if (left := self._host.available_bytes()) < reserve:
            return Failure(Verdict.HOST_OOM, f"it was stopped with {size(left)} of host memory left")
        if now - self._looked < _LOOK_SECONDS:
            return None
        self._looked = now
        if self._is_working(reading):
            self._active = now
        if (taken := max(self._work[2], reading.host_bytes)) > self._host.limit_bytes - reserve:
            reason = f"it was stopped at {size(taken)} of the job's {size(self._host.limit_bytes)} of host memory"
            return Failure(Verdict.HOST_OOM, reason)
        if now - self._active > (bound := self._bound(reading)):
            return Failure(Verdict.HANG, f"no rank made progress for {duration(bound)}")
        return None

    def _bound(self, reading: Reading) -> float:
        patience, paces = self._patience, reading.all("pace")
        if reading.phase == "load" or (reading.phase == "eval" and not paces):
            return patience.loading
        if not paces:
            return max(patience.first_step, 2 * self._load_seconds)
        micro_batch = reading.last("phase").get("micro_batch", 1)
        slowest = max(pace["seconds"] * max(1, micro_batch / pace["micro_batch"]) for pace in paces)
        # Evaluation may generate, and saving moves the whole model, so neither goes at the pace of a step.
        least = patience.step if reading.phase == "step" else max(patience.first_step, 2 * self._load_seconds)
        return float(max(least, patience.steps * slowest))

    def _is_working(self, reading: Reading) -> bool:
        """A rank that waits in a collective spins, so its own CPU time counts only while it loads."""
        moved = anonymous = 0
        rank_seconds = helper_seconds = 0.0
        with contextlib.suppress(psutil.Error):
            for process in self._root.children(recursive=True):
                with contextlib.suppress(psutil.Error, AttributeError):
                    counters, memory, times = process.io_counters(), process.memory_info(), process.cpu_times()
                    moved += counters.read_chars + counters.write_chars + counters.read_bytes
                    if process.pid in reading.rank_pids:
                        rank_seconds += times.user + times.system
                        anonymous += memory.rss - memory.shared
                    else:  # a compiler or a data worker
                        helper_seconds += times.user + times.system
        before, self._work = self._work, (moved, self._log.stat().st_size, anonymous, helper_seconds, rank_seconds)
        if reading.phase == "step" and reading.all("pace"):
            return False  # only steps count
        changes = [abs(new - old) for new, old in zip(self._work, before, strict=True)]
        busy = changes[0] > _BUSY_BYTES or changes[2] > 8 * MiB or changes[3] > 0.2
        alone = reading.world_size == 1
        return busy or (reading.phase == "load" and (changes[1] > 0 or (alone and changes[4] > 0.2)))
