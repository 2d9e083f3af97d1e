"""What a launch's processes on this node are doing, as seen from outside."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import psutil

from autofit.core.units import MiB, size
from autofit.hardware.host import HostMemory
from autofit.trial.reading import Reading

_BUSY_BYTES = 256 * 1024  # of reads and writes between two looks; heartbeats take far less
_LOOK_SECONDS = 1.0


def host_reserve(limit_bytes: int) -> int:
    """A trial is stopped this far short of the limit, at which the kernel or SLURM might kill the whole job."""
    return min(limit_bytes // 20, 4096 * MiB)


def over_host(taken_bytes: int, limit_bytes: int) -> str | None:
    if taken_bytes > limit_bytes - host_reserve(limit_bytes):
        return f"it was stopped at {size(taken_bytes)} of the job's {size(limit_bytes)} of host memory"
    return None


class Vitals:
    def __init__(self, root_pid: int, log: Path, host: HostMemory) -> None:
        self._root, self._log, self._host = psutil.Process(root_pid), log, host
        self._looked = 0.0
        self._work = (0, 0, 0, 0.0, 0.0)

    def short_of_host(self, reading: Reading) -> str | None:
        if (left := self._host.available_bytes()) < host_reserve(self._host.limit_bytes):
            return f"it was stopped with {size(left)} of host memory left"
        return over_host(max(self._work[2], reading.host_bytes), self._host.limit_bytes)

    def is_working(self, reading: Reading) -> bool:
        """A rank that waits in a collective spins, so its own CPU time counts only while it loads."""
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return False
        self._looked, ranks = time.monotonic(), {pid for _, pid in reading.ranks}
        moved = anonymous = 0
        rank_seconds = helper_seconds = 0.0
        with contextlib.suppress(psutil.Error):
            for process in self._root.children(recursive=True):
                with contextlib.suppress(psutil.Error, AttributeError):
                    counters, memory, times = process.io_counters(), process.memory_info(), process.cpu_times()
                    moved += counters.read_chars + counters.write_chars + counters.read_bytes
                    if process.pid in ranks:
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
