"""Carries what one trial prepared over to the later trials of a tuning."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Sequence

from autofit.probe.config import WHITEOUT, Confinement
from autofit.probe.events import DataReady
from autofit.run.sandbox import files
from autofit.run.sandbox.files import lineage, link_or_copy, new_root, remove, within, within_any

# Never data, and no sign that the data beside them is unfinished.
_PASSING = re.compile(r".*\.(log|lock|pid|out|err)|(.*[._-])?logs?([._-].*)?\.(txt|csv|jsonl?)|events\.out\..*|lock")
_TEMPORARY = re.compile(r"/(tmp\w{8}|tmp\.\w{10}|pymp-\w+|torchelastic_\w+)(/|$)")
# What a run notes about itself. Beside data they belong to it, and alone they make a run's folder.
_RUN_NOTES = re.compile(
    r"(.*[._-])?(args|arguments|config|cfg|h?params|opts?|options|settings|flags|cmd|command|env|run|git|notes)"
    r"(\.(json|ya?ml|txt|toml|ini))?|.*\.(py|sh|diff|patch)"
)
_FILE_STORE = b"\x09\0\0\0refcount/"  # the first key in the file of torch's FileStore, after its length
_LIBRARY = re.compile(r"/(site-packages|dist-packages|lib(64)?/python3[.\d]*t?)/")


def written_by_trial(sandbox: Confinement) -> dict[str, str]:
    """For each path that a finished trial wrote or deleted, the file in its layer."""
    files.unlock(sandbox.layers)
    found: dict[str, str] = {}
    for number in sorted(files.listing(sandbox.layers), key=int):  # of two that cover a path, the later lies on top
        layer = os.path.join(sandbox.layers, number)
        with contextlib.suppress(OSError):  # one that could not be mounted has no root
            root = os.readlink(f"{layer}/root").rstrip("/")
            found |= {root + name: f"{layer}/upper{name}" for name in files.files_under(f"{layer}/upper")}
    return found


def lay_shadow(sandbox: Confinement, layer: int) -> None:
    """Makes a layer of the Python redirection."""
    shadow = sandbox.shadow(layer)
    os.makedirs(shadow)
    os.symlink("/", os.path.join(os.path.dirname(shadow), "root"))
    for tree in sandbox.kept:
        for name in files.files_under(tree):
            link_or_copy(tree + name, shadow + name)


def keep_bytecode(written: dict[str, str], tree: str) -> None:
    """Installed libraries' bytecode goes where Python would have put it. The project's own stays in `tree`."""
    for path, file in written.items():
        folder, name = os.path.split(path)
        source = os.path.join(os.path.dirname(folder), name.partition(".")[0] + ".py")
        if not (folder.endswith("/__pycache__") and name.endswith(".pyc") and os.path.isfile(file)):
            continue
        if not os.path.isfile(source) or source in written:
            continue
        with contextlib.suppress(OSError):
            if not _LIBRARY.search(path) or (within(path, os.getcwd()) and os.getcwd() != "/"):
                link_or_copy(file, tree + path)
                continue
            os.makedirs(folder, exist_ok=True)
            partial = f"{path}.{os.getpid()}"
            try:
                shutil.copy(file, partial)
                os.replace(partial, path)
            finally:
                remove(partial)


class Prepared:
    """A tree of finished new files. A trial gets hard links to them, so one that it writes to is changed here too."""

    def __init__(self, tree: str) -> None:
        self.tree = tree
        self.stamps: dict[str, tuple[int, int]] = {}  # each file's size and time, by the job's path for it

    def drop(self, roots: Sequence[str]) -> None:
        self._store({path: self.tree + path for path in self.stamps if not within_any(path, roots)})

    def changed(self) -> list[str]:
        """Files that a trial wrote to although it found them there."""
        return [path for path, stamp in self.stamps.items() if _stamp(self.tree + path) != stamp]

    def take(self, written: dict[str, str], ready: DataReady, started_ns: int, left_out: Sequence[str]) -> None:
        """Replaces the tree by what this trial had written when its data was ready."""
        deletes = any(_is_whiteout(file) for file in written.values())
        new = {}
        spoiled = set()
        for path, file in written.items():
            name = os.path.basename(path)
            status = os.lstat(file)
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)) or name.startswith(WHITEOUT):
                continue
            if _PASSING.fullmatch(name) or "/__pycache__/" in path or within_any(path, left_out):
                continue
            if stat.S_ISREG(status.st_mode) and _is_rendezvous(file):
                continue
            if os.path.lexists(path) or _TEMPORARY.search(path[len(os.path.dirname(new_root(path))) :]):
                continue
            # A file of the user's that was renamed looks new, but has its old time.
            moved = deletes and status.st_mtime_ns < started_ns and path not in self.stamps
            if moved or status.st_mtime_ns > ready.time_ns or path in ready.unfinished:
                folder = os.path.dirname(path)
                spoiled.add(path if os.path.isdir(folder) else folder)  # a job takes a folder for all that it holds
            else:
                new[path] = file
        new = {path: file for path, file in new.items() if spoiled.isdisjoint(lineage(path))}
        folders = {os.path.dirname(path) for path in new if not _RUN_NOTES.fullmatch(os.path.basename(path))}
        with_data = folders | {outer for folder in folders for outer in lineage(folder) if not os.path.isdir(outer)}
        self._store({path: file for path, file in new.items() if os.path.dirname(path) in with_data})

    def _store(self, written: dict[str, str]) -> None:
        fresh = self.tree + ".new"
        try:
            os.makedirs(fresh)
            for path, file in written.items():
                link_or_copy(file, fresh + path)
            remove(self.tree)
            os.rename(fresh, self.tree)
            self.stamps = {path: _stamp(self.tree + path) for path in written}
        except OSError:  # a part would pass for the whole
            remove(fresh)
            remove(self.tree)
            self.stamps = {}


def _is_rendezvous(file: str) -> bool:
    """torch removes the file of `init_method="file://..."` only at a clean end. Ranks hang on the addresses in it."""
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read(len(_FILE_STORE)) == _FILE_STORE
    return False


def _is_whiteout(file: str) -> bool:
    return os.path.basename(file).startswith(WHITEOUT) or stat.S_ISCHR(os.lstat(file).st_mode)


def _stamp(file: str) -> tuple[int, int]:
    try:
        status = os.lstat(file)
    except OSError:
        return -1, -1
    return status.st_size, status.st_mtime_ns
