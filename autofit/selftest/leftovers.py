"""Finds the processes, GPU memory and files that a tuning leaves behind."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from autofit.core.units import MiB, size
from autofit.selftest.gpus import Gauge, Gpu
from autofit.selftest.project import Project

_SETTLED_BYTES = 64 * MiB  # less than any context
_OF_TRAININGS = ("nccl", "torch", "cuda", "deepspeed", "sem.mp-", "autofit")  # how their names begin in /dev/shm


@contextlib.contextmanager
def looking_for_leftovers(project: Project, gpus: Sequence[Gpu]) -> Iterator[list[str]]:
    """The list is filled when the block ends, and the processes in it are killed."""
    files = _files(project.home)
    gauges = list(map(Gauge, gpus))
    left: list[str] = []
    try:
        yield left
    finally:
        taken = [gauge.read() for gauge in gauges]
        changed = sorted({path for path, _ in files.items() ^ _files(project.home).items()})
        left += [f"the process {name}" for name in project.kill_processes()]
        left += [f"{size(held)} of GPU memory" for held in taken if held > _SETTLED_BYTES]
        left += changed[:5]


def _files(home: Path) -> dict[str, int]:
    """With the time at which each was changed. Other jobs write to /dev/shm too, so there only names count."""
    found = {}
    for path in home.rglob("*"):
        found[str(path.relative_to(home))] = 0 if path.is_dir() else path.lstat().st_mtime_ns
    for path in Path("/dev/shm").glob("*"):
        with contextlib.suppress(OSError):
            if path.name.startswith(_OF_TRAININGS) and path.lstat().st_uid == os.getuid() and not _is_in_use(path):
                found[str(path)] = 0
    return found


def _is_in_use(path: Path) -> bool:
    """By another job of the same user's."""
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            if os.fsencode(path) in maps.read_bytes():
                return True
    return False
