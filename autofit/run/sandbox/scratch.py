"""Where trials write."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from autofit.hardware import disks
from autofit.run.sandbox.files import free_bytes, nearest_folder

_OTHER_TEMPORARY = ("/tmp", "/var/tmp")


def choose(named: Path | None, results: Path) -> Path:
    return Path(os.path.abspath(named or default_folder(os.path.abspath(results))))


def default_folder(results: str) -> str:
    """The temporary folder, unless it is held in memory, as in enroot, and a disk can be had."""
    temporary = tempfile.gettempdir()
    if not disks.is_in_memory(temporary):
        return temporary
    folders = [folder for folder in _OTHER_TEMPORARY if os.path.isdir(folder) and disks.is_local_disk(folder)]
    if not disks.is_in_memory(results):
        folders.append(results)
    folders = [folder for folder in folders if os.access(nearest_folder(folder), os.W_OK) and free_bytes(folder)]
    # The first that has as much room as the temporary folder, and failing that the roomiest.
    enough = free_bytes(temporary)
    return max(folders, key=lambda folder: min(free_bytes(folder), enough), default=temporary)
