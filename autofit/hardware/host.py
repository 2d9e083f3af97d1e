"""Host memory: the job's limit, which may be well below the machine's."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from autofit.hardware import slurm


def read_numbers(path: Path) -> dict[str, int]:
    """A file of "name number" lines. Empty if it is not there."""
    with contextlib.suppress(OSError):
        rows = (line.split() for line in path.read_text().splitlines())
        return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
    return {}


def _number(path: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
        return int(path.read_text())
    return None


class HostMemory:
    """The memory that this job may take of its host."""

    def __init__(self, environment: Mapping[str, str], root: Path = Path("/")) -> None:
        self._root = root
        self._groups = self._cgroups()
        machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits = [machine, slurm.memory_limit_bytes(environment), *map(self._limit, self._groups)]
        self.limit_bytes = min(limit for limit in limits if limit)

    def _cgroups(self) -> list[Path]:
        """This process's memory cgroup and all above it, of either version: any of them may hold the limit."""
        groups = []
        with contextlib.suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if not controllers or "memory" in controllers.split(","):
                    mount = self._root / "sys/fs/cgroup" / ("memory" if controllers else "")
                    relative = Path(path.lstrip("/"))
                    groups += [mount / part for part in (relative, *relative.parents)]
        return groups

    @staticmethod
    def _limit(group: Path) -> int | None:
        return _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")

    def available_bytes(self) -> int:
        """What can still be taken before the kernel kills something. File cache counts as free."""
        room = [read_numbers(self._root / "proc/meminfo").get("MemAvailable", self.limit_bytes // 1024) * 1024]
        for group in self._groups:
            if limit := self._limit(group):
                stat = read_numbers(group / "memory.stat")
                taken = stat.get("anon", stat.get("total_rss", 0)) + stat.get("shmem", stat.get("total_shmem", 0))
                room.append(limit - taken)
        return min(room)

    def oom_kills(self) -> int | None:
        """The kernel's count of processes killed for memory, from the nearest place that keeps one."""
        files = [group / name for group in self._groups for name in ("memory.events", "memory.oom_control")]
        counts = (read_numbers(file).get("oom_kill") for file in (*files, self._root / "proc/vmstat"))
        return next((count for count in counts if count is not None), None)
