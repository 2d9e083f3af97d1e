"""Where trials write. On a tmpfs or ramfs their files take host memory, which the job itself would not need."""

import contextlib
import glob
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from autofit.core.units import MiB
from autofit.hardware import disks
from autofit.hardware.host import read_numbers
from autofit.probe.config import ProbeConfig
from autofit.run.sandbox.files import free_bytes, nearest_folder

_OTHER_TEMPORARY = ("/tmp", "/var/tmp")
_REST = 20  # times as long as a count took, before the next
_NOTICED_BYTES = 16 * MiB  # reading a process's mappings holds it up, so less growth than this is let pass


def choose(named: Path | None, results: Path) -> Path:
    """By default the temporary folder, unless it is held in memory, as in enroot, and a disk can be had."""
    temporary = tempfile.gettempdir()
    if named or not disks.is_in_memory(temporary):
        return Path(os.path.abspath(named or temporary))
    folders = [folder for folder in _OTHER_TEMPORARY if os.path.isdir(folder) and disks.is_local_disk(folder)]
    if not disks.is_in_memory(results):
        folders.append(os.path.abspath(results))
    folders = [folder for folder in folders if os.access(nearest_folder(folder), os.W_OK) and free_bytes(folder)]
    # The first that has as much room as the temporary folder, and failing that the roomiest.
    enough = free_bytes(temporary)
    return Path(max(folders, key=lambda folder: min(free_bytes(folder), enough), default=temporary))


@dataclass
class _Process:
    peak_bytes: int = 0
    shared_bytes: int = 0  # when its mappings were last read
    mapped_bytes: int = 0


class FilesInMemory:
    """The count of the files that one trial has in the memory of one node."""

    def __init__(self, config: ProbeConfig) -> None:
        folder, name = os.path.split(config.scratch)
        # A node's other tasks share its memory, and their scratch has the same name but for a number at its end.
        trial = os.path.join(folder, "-".join(name.split("-")[:2]))
        self._patterns = [glob.escape(trial) + "*"] if disks.is_in_memory(folder) else []
        if config.sandbox.home and disks.is_in_memory(config.sandbox.home):
            self._patterns.append(glob.escape(config.sandbox.home))
        self._names: set[tuple[int, str]] = set()  # each with its inode
        self._processes: dict[int, _Process] = {}
        self._next_count = 0.0
        self.total_bytes = 0

    def count(self, now: bool = False) -> None:
        """The file system's own figure will not do: ramfs has none, and /dev/shm also holds the job's tensors."""
        started = time.monotonic()
        if not now and started < self._next_count:
            return
        sizes = {}  # by inode, since prepared data is linked into several trees
        self._names.clear()
        for tree in (tree for pattern in self._patterns for tree in glob.glob(pattern)):
            for folder, _, names in os.walk(tree):
                for name in names:
                    with contextlib.suppress(OSError):
                        status = os.lstat(os.path.join(folder, name))
                        sizes[status.st_ino] = status.st_blocks * 512
                        self._names.add((status.st_ino, name))
        self.total_bytes = sum(sizes.values())
        self._next_count = started + _REST * (time.monotonic() - started)

    def without_mapped(self, pid: int, peak_bytes: int) -> int:
        """A process's report of its peak, less what it has mapped of these files, such as a prepared data set.

        The kernel counts that as the process's shared memory. On a disk it would be cache.
        """
        if not self._patterns:
            return peak_bytes
        known = self._processes.setdefault(pid, _Process())
        status = read_numbers(Path(f"/proc/{pid}/status"))
        shared = status.get("RssShmem", 0) * 1024
        if "RssShmem" in status and abs(shared - known.shared_bytes) > _NOTICED_BYTES:
            self.count(now=True)
            known.shared_bytes = shared
            known.mapped_bytes = self._mapped_bytes(pid)
        if peak_bytes > known.peak_bytes:
            known.peak_bytes = peak_bytes
            return max(peak_bytes - known.mapped_bytes, 0)
        # That peak has been told, and with the files in it, it may hide a later one without them.
        return max(status.get("RssAnon", 0) * 1024 + shared - known.mapped_bytes, 0)

    def _mapped_bytes(self, pid: int) -> int:
        total = 0
        is_counted = False
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/smaps", errors="surrogateescape") as smaps:
            for line in smaps:
                fields = line.rstrip("\n").split(maxsplit=5)
                if not fields[0].endswith(":"):
                    # overlayfs shows its own device and path, but keeps the inode's number and the name.
                    is_counted = len(fields) == 6 and (int(fields[4]), os.path.basename(fields[5])) in self._names
                elif is_counted and fields[0] == "Rss:":
                    total += int(fields[1]) * 1024
                elif is_counted and fields[0] == "Anonymous:":  # pages that the process has changed for itself
                    total -= int(fields[1]) * 1024
        return total
