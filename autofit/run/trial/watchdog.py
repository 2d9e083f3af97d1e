"""Whether a trial is stuck or short of host memory: each node has `Vitals`, and the first has the `Watchdog`."""

import contextlib
import math
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from autofit.core.trial import Verdict
from autofit.core.units import MiB, duration, size
from autofit.diagnose.failures import Failure
from autofit.hardware.host import HostMemory, read_numbers
from autofit.probe import events
from autofit.run.sandbox.scratch import FilesInMemory
from autofit.run.trial.events import TrialEvents

_BUSY_BYTES = 256 * 1024  # of reads and writes between two looks; heartbeats take far less
_BUSY_CPU_SECONDS = 0.2
_LOOK_SECONDS = 1.0
# psutil lets these through where /proc is not as Linux has it, as under gVisor or lxcfs.
_UNREADABLE = (psutil.Error, OSError, ValueError, LookupError)
_MOVED = ("rchar", "char", "wchar", "read_bytes")  # gVisor spelled the first as the second until March 2026

# How long a launch may give no sign of work.
_LOADING_SECONDS = 900.0  # a download may stall, or wait for another job's lock. Also for building kernels
_FIRST_STEP_SECONDS = 120.0  # or twice the time that loading took
_STEP_SECONDS = 20.0  # or _SLOWEST_STEPS times the slowest step so far
_SLOWEST_STEPS = 5


def _host_reserve(limit_bytes: int) -> int:
    """A trial is stopped this far short of the limit, at which the kernel or SLURM might kill the whole job."""
    return min(limit_bytes // 20, 4096 * MiB)


def _over_host(seen: TrialEvents, taken_bytes: int, limit_bytes: int) -> str | None:
    if taken_bytes <= limit_bytes - _host_reserve(limit_bytes):
        return None
    share = f"{size(taken_bytes)} of the job's {size(limit_bytes)} of host memory"
    if any(projection.bytes for projection in seen.all(events.HostProjection)):
        return f"with the predictions that a whole evaluation keeps, it needs {share}"
    return f"it was stopped at {share}"


@dataclass
class _Usage:
    """Sums over a launch's processes."""

    log_bytes: int = 0
    moved_bytes: int = 0
    rank_anonymous_bytes: int = 0
    rank_seconds: float = 0.0
    helper_seconds: float = 0.0  # of compilers and data workers

    def add(self, process: psutil.Process, is_rank: bool) -> None:
        # Not through psutil, which raises if the file lacks any field that it expects.
        counters = read_numbers(Path(getattr(psutil, "PROCFS_PATH", "/proc"), str(process.pid), "io"))
        self.moved_bytes += sum(counters.get(name, 0) for name in _MOVED)
        with contextlib.suppress(*_UNREADABLE, AttributeError):
            times = process.cpu_times()
            if is_rank:
                self.rank_seconds += times.user + times.system
                memory = process.memory_info()
                self.rank_anonymous_bytes += memory.rss - memory.shared
            else:
                self.helper_seconds += times.user + times.system


class Vitals:
    """Tells whether the processes under `root_pid` are at work, and whether host memory is about to run out."""

    def __init__(self, root_pid: int, log: Path, host: HostMemory, files: FilesInMemory) -> None:
        self._root = psutil.Process(root_pid)
        self._log = log
        self._host = host
        self._files = files
        self._looked_at = 0.0
        self._last_file_bytes = math.inf  # so that the first look sees no growth
        self._usage = _Usage()

    def _taken_bytes(self, seen: TrialEvents) -> int:
        return max(self._usage.rank_anonymous_bytes, seen.fullest_host()[1])

    def room_bytes(self, seen: TrialEvents) -> int:
        """How much more host memory the trial may take, in its processes or its files, before it is stopped."""
        limit = self._host.limit_bytes
        left = min(self._host.available_bytes(), limit - self._taken_bytes(seen) - self._files.total_bytes)
        return left - _host_reserve(limit)

    def short_of_host(self, seen: TrialEvents) -> str | None:
        """Why the job is short of host memory, not counting the trial's files."""
        reserve = _host_reserve(self._host.limit_bytes)
        left = self._host.available_bytes()
        self._files.count(now=left < reserve)
        left = max(left, self._host.available_bytes())  # files may have gone before they were counted
        if left + self._files.total_bytes < reserve:
            return f"it was stopped with {size(left)} of host memory left"
        return _over_host(seen, self._taken_bytes(seen), self._host.limit_bytes)

    def has_large_files(self) -> bool:
        """Smaller ones come out of the reserve, or they would get the blame for a job that is still growing."""
        return self._files.total_bytes > _host_reserve(self._host.limit_bytes) // 4

    def is_crowded_by_files(self, seen: TrialEvents) -> bool:
        """Whether files leave too little memory, now or by the next look: a tmpfs takes gigabytes a second."""
        growth = max(self._files.total_bytes - self._last_file_bytes, 0)
        self._last_file_bytes = self._files.total_bytes
        return self.has_large_files() and self.room_bytes(seen) < growth

    def is_working(self, seen: TrialEvents) -> bool:
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return False
        self._looked_at = time.monotonic()
        before = self._usage
        now = self._usage = _Usage(log_bytes=self._log.stat().st_size)
        with contextlib.suppress(*_UNREADABLE):
            for process in self._root.children(recursive=True):
                now.add(process, is_rank=(0, process.pid) in seen.ranks)
        if seen.phase == "step" and seen.all(events.Pace) and not seen.all(events.Ending):
            return False  # only steps count
        # A rank that waits in a collective spins, so its own CPU time counts only while it loads alone.
        computes_alone = seen.world_size == 1 and abs(now.rank_seconds - before.rank_seconds) > _BUSY_CPU_SECONDS
        return (
            abs(now.moved_bytes - before.moved_bytes) > _BUSY_BYTES
            or abs(now.rank_anonymous_bytes - before.rank_anonymous_bytes) > 8 * MiB
            or abs(now.helper_seconds - before.helper_seconds) > _BUSY_CPU_SECONDS
            or (seen.phase == "load" and (now.log_bytes != before.log_bytes or computes_alone))
        )


class Watchdog:
    """Decides when a trial must be stopped. Its bounds come from the job's own pace, never from its timeouts.

    It looks at all nodes together: one that waits while another loads or saves is not stuck.
    """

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
        if seen.nodes and (reason := _over_host(seen, taken_bytes, seen.nodes[task].host_bytes)):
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
        if paces and seen.phase == "step" and not seen.all(events.Ending):
            return max(_STEP_SECONDS, _SLOWEST_STEPS * slowest)
        # Evaluation may generate, and saving moves the whole model, so neither goes at the pace of a step.
        return max(_FIRST_STEP_SECONDS, 2 * self._load_took_seconds, _SLOWEST_STEPS * slowest)
