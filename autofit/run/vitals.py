"""What a launch's processes on this node are doing, as seen from outside."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import psutil

from autofit.core.units import MiB, size
from autofit.hardware.host import HostMemory, read_numbers
from autofit.run.sandbox.in_memory import FilesInMemory
from autofit.run.trial_events import TrialEvents

_BUSY_BYTES = 256 * 1024  # of reads and writes between two looks; heartbeats take far less
_LOOK_SECONDS = 1.0
# psutil lets these through where /proc is not as Linux has it, as under gVisor or lxcfs.
_UNREADABLE = (psutil.Error, OSError, ValueError, LookupError)
_MOVED = ("rchar", "char", "wchar", "read_bytes")  # gVisor spelled the first as the second until March 2026


def host_reserve(limit_bytes: int) -> int:
    """A trial is stopped this far short of the limit, at which the kernel or SLURM might kill the whole job."""
    return min(limit_bytes // 20, 4096 * MiB)


def over_host(taken_bytes: int, limit_bytes: int) -> str | None:
    if taken_bytes > limit_bytes - host_reserve(limit_bytes):
        return f"it was stopped at {size(taken_bytes)} of the job's {size(limit_bytes)} of host memory"
    return None


def _moved_bytes(pid: int) -> int:
    """Not through psutil, which raises if the file lacks any field that it expects."""
    counters = read_numbers(Path(getattr(psutil, "PROCFS_PATH", "/proc"), str(pid), "io"))
    return sum(counters.get(name, 0) for name in _MOVED)


class Vitals:
    def __init__(self, root_pid: int, log: Path, host: HostMemory, files: FilesInMemory | None = None) -> None:
        self._root, self._log, self._host, self._files = psutil.Process(root_pid), log, host, files
        self._looked = 0.0
        self._last_file_bytes: int | None = None
        self._work = (0, 0, 0, 0.0, 0.0)

    def _taken_bytes(self, reading: TrialEvents) -> int:
        return max(self._work[2], reading.host_bytes)

    def _file_bytes(self) -> int:
        return self._files.total_bytes if self._files else 0

    def room_bytes(self, reading: TrialEvents) -> int:
        """How much more host memory the trial may take, in its processes or its files, before it is stopped."""
        limit = self._host.limit_bytes
        left = min(self._host.available_bytes(), limit - self._taken_bytes(reading) - self._file_bytes())
        return left - host_reserve(limit)

    def short_of_host(self, reading: TrialEvents) -> str | None:
        """Why the job itself is, whatever the trial's files take."""
        reserve, left = host_reserve(self._host.limit_bytes), self._host.available_bytes()
        if self._files:
            self._files.count(now=left < reserve)
            left = max(left, self._host.available_bytes())  # files may have gone before they were counted
        if left + self._file_bytes() < reserve:
            return f"it was stopped with {size(left)} of host memory left"
        return over_host(self._taken_bytes(reading), self._host.limit_bytes)

    def has_large_files(self) -> bool:
        """Smaller ones come out of the reserve, or they would get the blame for a job that is still growing."""
        return self._file_bytes() > host_reserve(self._host.limit_bytes) // 4

    def is_crowded_by_files(self, reading: TrialEvents) -> bool:
        """Or will be by the next look: a tmpfs takes gigabytes a second, which may be more than the reserve."""
        before, self._last_file_bytes = self._last_file_bytes, self._file_bytes()
        growth = 0 if before is None else max(self._last_file_bytes - before, 0)
        return self.has_large_files() and self.room_bytes(reading) < growth

    def is_working(self, reading: TrialEvents) -> bool:
        """A rank that waits in a collective spins, so its own CPU time counts only while it loads."""
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return False
        self._looked, ranks = time.monotonic(), {pid for _, pid in reading.ranks}
        moved = anonymous = 0
        rank_seconds = helper_seconds = 0.0
        with contextlib.suppress(*_UNREADABLE):
            for process in self._root.children(recursive=True):
                moved += _moved_bytes(process.pid)
                with contextlib.suppress(*_UNREADABLE, AttributeError):
                    times = process.cpu_times()
                    if process.pid in ranks:
                        rank_seconds += times.user + times.system
                        memory = process.memory_info()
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
