"""A result folder for each task of a SLURM array: they run at the same time, and locks may not hold between nodes."""

import contextlib
import os
from pathlib import Path

CLAIM = ".array-task"


def own_folder(shared: Path, task: int | None, is_default: bool) -> Path:
    """An --out may already be this task's alone, so the first task to ask for it has it."""
    if task is None:
        return shared
    if is_default:
        return shared.with_name(f"{shared.name}-task-{task}")
    with contextlib.suppress(OSError):
        shared.mkdir(parents=True, exist_ok=True)
        (shared / CLAIM).symlink_to(str(task))  # atomic on NFS too
    with contextlib.suppress(OSError):
        if os.readlink(shared / CLAIM) == str(task):
            return shared
    return shared / f"task-{task}"
