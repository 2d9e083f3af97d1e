"""Removes what a result folder holds of its trials. Results, and all that a training may still need, stay."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from autofit.store.files import read_json, try_lock
from autofit.store.folder import ResultFolder


def removable(folder: ResultFolder) -> list[Path]:
    """The folder must be locked."""
    # A recovery goes on from the trials of its training.
    records = folder.trainings.glob("*/record.json")
    needed = {str(number) for path in records for number in read_json(path, lambda one: one["trials"]) or ()}
    trials = (path for path in folder.path.glob("trials/*") if path.name.isdigit() and path.name not in needed)
    paths = [path for path in trials if (path / "command.sh").exists() or (path / "trial.json").exists()]
    if not needed:
        paths += [path for path in folder.path.glob("cache/*") if path.name.startswith(("lengths-", "reads-"))]
    return [*paths, *_spare_configs(folder)]


def _spare_configs(folder: ResultFolder) -> Iterator[Path]:
    for path in folder.path.glob("config-*"):
        marker = folder.use_marker(path)
        if re.fullmatch(r"config-\d+", path.name) and marker.exists() and not folder.is_run_from(path):
            with open(marker, "a") as file:
                if try_lock(file.fileno(), fcntl.LOCK_EX):
                    yield path


def bytes_in(path: Path) -> int:
    inner = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(file.lstat().st_size for file in (inner if path.is_dir() and not path.is_symlink() else [path]))


def remove(folder: ResultFolder, paths: list[Path]) -> None:
    state = folder.read_state()
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    for name in ("trials", "cache"):
        with contextlib.suppress(OSError):  # it is not empty
            (folder.path / name).rmdir()
    if state.first_trial > folder.next_number():  # the numbers are used again
        state.first_trial = folder.next_number()
        folder.write_state(state)
