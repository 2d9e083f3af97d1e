"""A copy-on-write view of the file system, kept in plain files so that all processes and nodes of a trial share it.

A path's copy lies at the same path in a layer. A whiteout beside it hides the real entry and all under that.
This module calls `posix`, whose functions stay as they are when those of `os` are redirected.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import shutil
import stat
import time
from typing import NamedTuple

from ..config import WHITEOUT, Confinement

_MOST_LINKS = 40
_READS_OF_A_DATA_SET = 200
_TRUSTED_SECONDS = 5.0


class Entry(NamedTuple):
    """What is known about one path, which need not exist."""

    path: str  # as the job sees it, without links; empty for /
    free: bool  # it takes real writes
    hidden: bool  # the trial has deleted the real one, or a folder above it
    mode: int  # of its copy, or 0 without one
    layer: str = ""  # the folder that takes its copy

    @property
    def copy(self) -> str:
        return self.layer + self.path

    @property
    def hides_contents(self) -> bool:
        return self.hidden or bool(self.mode and not stat.S_ISDIR(self.mode))


def error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _absolute(name: str) -> str:
    return name if name.startswith("/") else f"{posix.getcwd()}/{name}"


def _exists(path: str) -> bool:
    return posix.access(path, os.F_OK, follow_symlinks=False)


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _link(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""


class Shadow:
    """The view: where each path of the job's is really read and written."""

    def __init__(self, sandbox: Confinement) -> None:
        self._home = sandbox.home
        self._uppers = (sandbox.shadow(), sandbox.shadow(sandbox.node_layer))
        self._layers = {point: sandbox.shadow(layer) for point, layer in sandbox.mount_layers.items()}
        self._root = Entry("", False, False, stat.S_IFDIR, self._layers.get("/", sandbox.shadow()))
        self._free = dict.fromkeys(sandbox.protected, False) | dict.fromkeys(sandbox.writable, True)
        self._links: dict[str, str] = {}  # of real folders, which a trial cannot change
        self._reads = 0  # since this process last wrote
        self._folders: dict[str, tuple[Entry, float]] = {}  # with the time until which each is trusted

    def seen(self, path: str) -> str:
        """The job's name for a path that the kernel gave."""
        for upper in self._uppers:
            if path.startswith(upper):
                return path[len(upper) :] or "/"
        return path

    def find(self, name: str, follow: bool = True) -> Entry:
        """Resolves a path as the kernel would, were the copies in place."""
        name = _absolute(name)
        pending = self.seen(name).split("/")[::-1]
        trail = [self._root]
        links = 0
        while pending:
            part = pending.pop()
            parent = trail[-1]
            if part in ("", ".", ".."):
                if part == ".." and parent.path:
                    trail.pop()
                continue
            path = f"{parent.path}/{part}"
            hidden = parent.hides_contents
            mode = 0
            if path == "/proc":  # its links lead to pipes and deleted files
                return Entry("/".join([path, *reversed(pending)]), True, False, 0)
            layer = self._layers.get(path, parent.layer)
            if parent.mode or layer != parent.layer:
                if _exists(layer + path):  # asking is quicker than an exception
                    mode = _mode(layer + path)
                hidden = hidden or _exists(f"{layer}{parent.path}/{WHITEOUT}{part}")
            entry = Entry(path, self._free.get(path, parent.free), hidden, mode, layer)
            target = self._target(entry, is_last=not pending) if pending or follow else ""
            if not target:
                trail.append(entry)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise error(errno.ELOOP, name)
            if target.startswith("/"):
                del trail[1:]
            pending += self.seen(target).split("/")[::-1]
        return trail[-1]

    def note_read(self) -> bool:
        """Whether this process has long done nothing but read, like a data set that opens a file for each sample."""
        self._reads += 1
        return self._reads >= _READS_OF_A_DATA_SET

    def shortcut(self, name: str) -> str | None:
        """Where to read a file without resolving its folder anew. It may be wrong for a link or a missing file."""
        folder, _, last = _absolute(name).rpartition("/")
        entry, until = self._folders.get(folder, (self._root, 0.0))
        if until < time.monotonic():
            entry = self.find(folder or "/")
            self._folders[folder] = entry, time.monotonic() + _TRUSTED_SECONDS
        if entry.hides_contents or last in ("", ".", ".."):
            return None
        if entry.mode and (_exists(f"{entry.copy}/{last}") or _exists(f"{entry.copy}/{WHITEOUT}{last}")):
            return None
        return f"{entry.path}/{last}"

    def _forget_folders(self) -> None:
        self._reads = 0
        self._folders.clear()

    def _target(self, entry: Entry, is_last: bool) -> str:
        if stat.S_ISLNK(entry.mode):
            return _link(entry.copy)
        if entry.mode or (entry.hidden and not entry.free):
            return ""
        if entry.free or is_last:
            return _link(entry.path)
        if entry.path not in self._links:
            self._links[entry.path] = _link(entry.path)
        return self._links[entry.path]

    def is_merged(self, entry: Entry) -> bool:
        return stat.S_ISDIR(entry.mode) and not entry.hidden and stat.S_ISDIR(_mode(entry.path or "/"))

    def to_read(self, entry: Entry) -> str:
        if entry.free or not (entry.mode or entry.hidden) or self.is_merged(entry):
            return entry.path or "/"
        return entry.copy

    def kind(self, entry: Entry) -> int:
        """The mode of what the job sees there, or 0."""
        return _mode(self.to_read(entry))

    def names(self, entry: Entry) -> list[str]:
        if self.is_merged(entry):
            own = posix.listdir(entry.copy)
            gone = {name[len(WHITEOUT) :] for name in own if name.startswith(WHITEOUT)}
            found = [name for name in posix.listdir(entry.path or "/") if name not in gone] + own
        else:
            found = posix.listdir(self.to_read(entry))
        if self.holds_layers(entry):  # a job that copies its project must not copy the copy
            found.remove(os.path.basename(self._home))
        return [name for name in dict.fromkeys(found) if not name.startswith(WHITEOUT)]

    def holds_layers(self, entry: Entry) -> bool:
        return entry.path == os.path.dirname(self._home) and not entry.hidden

    def to_create(self, entry: Entry) -> str:
        """Where an entry is made or replaced, once its folder is known to allow that."""
        if entry.free:
            return entry.path
        self._forget_folders()
        folder = self.find(os.path.dirname(entry.path) or "/")
        real_path = self.to_read(folder)
        if not stat.S_ISDIR(posix.stat(real_path).st_mode):
            raise error(errno.ENOTDIR, entry.path)
        self._check_writable(real_path)
        self._make_folders(os.path.dirname(entry.copy))
        return entry.copy

    def to_add(self, entry: Entry) -> str:
        """Where an entry is made that must not exist yet."""
        if self.kind(entry):
            raise error(errno.EEXIST, entry.path)
        return self.to_create(entry)

    def to_touch(self, entry: Entry) -> str:
        """Where an entry's attributes are changed. One that is missing stays so."""
        return self.to_change(entry, needs_access=False) if self.kind(entry) else self.to_read(entry)

    def to_change(self, entry: Entry, keeps_content: bool = True, needs_access: bool = True) -> str:
        """Where a file is written. A real one is copied there first."""
        if entry.free:
            return entry.path
        self._forget_folders()
        mode = self.kind(entry)
        if not mode:
            return self.to_create(entry)
        copy = entry.copy
        if entry.mode:
            return copy
        if stat.S_ISDIR(mode):
            self._make_folders(copy)
            return copy
        if not stat.S_ISREG(mode) and not stat.S_ISLNK(mode) and needs_access:
            return entry.path  # writing to a FIFO or a device changes no file
        if needs_access:
            self._check_writable(entry.path)
        self._make_folders(os.path.dirname(copy))
        if stat.S_ISLNK(mode):
            with contextlib.suppress(FileExistsError):
                posix.symlink(posix.readlink(entry.path), copy)
        else:
            self._copy_up(entry.path, copy, keeps_content and stat.S_ISREG(mode))
        return copy

    def hide(self, entry: Entry) -> None:
        """Deletes the real entry from the view."""
        if not entry.hidden and _exists(entry.path):
            folder, name = os.path.split(entry.copy)
            self._make_folders(folder)
            posix.close(posix.open(f"{folder}/{WHITEOUT}{name}", os.O_WRONLY | os.O_CREAT, 0o600))

    def remove(self, entry: Entry, as_folder: bool) -> None:
        """As rmdir or unlink would."""
        if stat.S_ISDIR(posix.lstat(self.to_read(entry)).st_mode) != as_folder:
            raise error(errno.ENOTDIR if as_folder else errno.EISDIR, entry.path)
        if as_folder and self.names(entry):
            raise error(errno.ENOTEMPTY, entry.path)
        copy = self.to_create(entry)
        self.hide(entry)
        if stat.S_ISDIR(entry.mode):
            for name in posix.listdir(copy):
                posix.unlink(f"{copy}/{name}")
            posix.rmdir(copy)
        elif entry.mode:
            posix.unlink(copy)

    def _check_writable(self, path: str) -> None:
        if not posix.access(path, os.W_OK):
            raise error(errno.EROFS if posix.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES, path)

    def _make_folders(self, folder: str) -> None:
        if not _exists(folder):
            if folder in self._uppers:  # the tuning is over, and nothing may be left
                raise error(errno.ENOENT, folder)
            self._make_folders(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):  # another rank was first
                posix.mkdir(folder)

    def _copy_up(self, path: str, copy: str, with_content: bool) -> None:
        status = posix.stat(path)
        partial = f"{os.path.dirname(copy)}/{WHITEOUT}{WHITEOUT}{os.urandom(6).hex()}"
        try:
            with open(posix.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target:
                if with_content:
                    with open(posix.open(path, os.O_RDONLY), "rb") as source:
                        shutil.copyfileobj(source, target)
            posix.chmod(partial, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
            posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
            try:
                posix.link(partial, copy)  # unlike a rename, it leaves alone the copy that another rank writes to
            except OSError:
                if not _exists(copy):
                    posix.rename(partial, copy)
        finally:
            with contextlib.suppress(OSError):
                posix.unlink(partial)
