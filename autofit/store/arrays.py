"""A result folder for each task of a SLURM array: they run at the same time, and locks may not hold between nodes."""

import contextlib
import os
import re
from pathlib import Path

_CLAIM = ".array-task"


def own_folder(shared: Path, task: int | None, is_default: bool) -> Path:
    """An --out may already be this task's alone, so the first task to ask for it has it."""
    if task is None:
        return shared
    if is_default:
        return shared.with_name(f"{shared.name}-task-{task}")
    with contextlib.suppress(OSError):
        shared.mkdir(parents=True, exist_ok=True)
        (shared / _CLAIM).symlink_to(str(task))  # atomic on NFS too
    with contextlib.suppress(OSError):
        if os.readlink(shared / _CLAIM) == str(task):
            return shared
    return shared / f"task-{task}"


def relatives(shared: Path, own: Path) -> list[Path]:
    """Folders that may hold a result for the same job."""
    beside = [path for path in shared.parent.glob("*-task-*") if re.sub(r"-task-\d+$", "", path.name) == shared.name]
    return [path for path in (shared, *sorted(beside), *sorted(shared.glob("task-*"))) if path != own]
