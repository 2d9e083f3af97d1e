"""Small operations on paths and trees."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator

SYSTEM = ("/dev", "/proc", "/sys")
SHM = "/dev/shm"


def within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip("/") + "/")


def within_any(path: str, roots: Iterable[str]) -> bool:
    return any(within(path, root) for root in roots)


def lineage(path: str) -> Iterator[str]:
    """An absolute path and its ancestors, from the nearest to /."""
    yield path
    while path != os.path.dirname(path):
        path = os.path.dirname(path)
        yield path


def nearest_folder(path: str) -> str:
    """The path itself or its closest ancestor that is a folder."""
    return next(filter(os.path.isdir, lineage(path)))


def new_root(path: str) -> str:
    """The outermost part of a path that does not exist."""
    while not os.path.lexists(os.path.dirname(path)):
        path = os.path.dirname(path)
    return path


def free_bytes(path: str) -> int:
    """Of the file system on which the path is or would be. One that has run out of inodes has none."""
    try:
        status = os.statvfs(path)
    except (FileNotFoundError, NotADirectoryError):  # asking first would race with the guardian, which removes scratch
        return free_bytes(os.path.dirname(os.path.abspath(path)))
    if not status.f_blocks:  # ramfs, and a tmpfs without a size, set no limit
        return sys.maxsize
    return 0 if status.f_files and not status.f_favail else status.f_bavail * status.f_frsize


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def is_foreign(path: str) -> bool:
    """Whether it may be written although a user namespace does not map its owner or group."""
    if not os.access(path, os.W_OK):
        return False
    status = os.stat(path)
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def files_under(tree: str) -> Iterator[str]:
    """Everything but folders, each named from the tree's root with a leading slash."""
    for folder, subfolders, names in os.walk(tree):
        links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        for name in names + links:
            yield f"{folder[len(tree) :]}/{name}"


def link_or_copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        return
    except OSError:  # some file systems have no hard links
        shutil.copy2(source, target, follow_symlinks=False)


def unlock(tree: str) -> None:
    """Opens every folder to its owner: overlayfs makes its work folder with mode 000, and jobs make read-only ones."""
    pending = [tree]
    while pending:
        folder = pending.pop()
        with contextlib.suppress(OSError):
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(folder, 0o700)
            with os.scandir(folder) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]


def remove(path: str) -> None:
    if not is_folder(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    unlock(path)
    shutil.rmtree(path, ignore_errors=True)
