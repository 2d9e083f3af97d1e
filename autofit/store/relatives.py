"""Result folders that belong together: those of a SLURM array's tasks, and those of a sweep's copies of a config."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from autofit.store import arrays
from autofit.store.files import try_lock
from autofit.store.folder import RUNS, ResultFolder


def results_in(parent: Path) -> list[Path]:
    """The folders in it that have a result.json, each followed by those of its array's tasks."""
    found: list[Path] = []
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(parent)):
            if os.path.isfile(parent / name / "result.json") or os.path.lexists(parent / name / arrays.CLAIM):
                found += [parent / name, *sorted((parent / name).glob("task-*"))]
    return [path for path in found if os.path.isfile(path / "result.json")]


def folders_at(path: Path) -> list[ResultFolder]:
    """The result folder itself, or those in it, each with its array's tasks. They need not have a result yet."""
    own = ResultFolder.at(path)
    outer = [own] if own.is_autofits else [ResultFolder(inner) for inner in sorted(own.path.glob("*/"))]
    found = (one for folder in outer for one in (folder, *map(ResultFolder, sorted(folder.path.glob("task-*")))))
    return [folder for folder in found if folder.is_autofits]


def of(shared: Path, own: Path) -> list[Path]:
    """Folders that may hold a result for the same job: those beside it, and those under autofit-runs/."""
    parents = dict.fromkeys(Path(os.path.abspath(path)) for path in (shared / "..", RUNS))
    return [path for parent in parents for path in results_in(parent) if path != own and _is_trusted(path, parent)]


def _is_trusted(folder: Path, parent: Path) -> bool:
    """In a place such as /tmp, anybody may have left a result."""
    with contextlib.suppress(OSError):
        return not parent.stat().st_mode & stat.S_IWOTH or folder.stat().st_uid == os.getuid()
    return False


@contextlib.contextmanager
def turn(shared: Path, job: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Waits while a relative tunes the same job. So a sweep whose jobs all start at once tunes once."""
    parent = Path(os.path.abspath(shared)).parent
    path = (shared if Path.cwd().is_relative_to(parent) else parent) / f".tuning-{job}"  # not among the user's files
    with contextlib.ExitStack() as exits:
        with contextlib.suppress(OSError):  # without it, each tunes for itself
            while True:
                marker = exits.enter_context(open(path, "a"))
                if not try_lock(marker.fileno(), fcntl.LOCK_EX):
                    on_wait()
                    fcntl.flock(marker, fcntl.LOCK_EX)
                if os.path.exists(path) and os.path.samestat(os.fstat(marker.fileno()), os.stat(path)):
                    break
                marker.close()  # the one before has removed it
            exits.callback(path.unlink, missing_ok=True)
        yield
