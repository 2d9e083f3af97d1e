"""Makes Python's file functions work on the shadow's view."""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import posix
import shutil
import stat
import sys
import types
from collections.abc import Callable
from typing import Any

from ..patching import Original, around, around_builtin
from .listing import DirEntry, Entries
from .moving import move_by_copying
from .shadow import Entry, Shadow, error

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

PathArgument = Any  # text, bytes, a path object or a descriptor
Call = Callable[[str], object]  # the original function, with all its arguments but the path
Action = Callable[[Entry, Call], object]


def install(shadow: Shadow) -> None:
    calls = _Calls(shadow)
    # For each function: what it does in the view, and whether it follows a link at the end of its path.
    table: dict[str, tuple[Action, bool]] = {
        **dict.fromkeys(("stat", "access", "statvfs", "getxattr", "listxattr", "chdir"), (calls.read, True)),
        **dict.fromkeys(("lstat", "readlink"), (calls.read, False)),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr", "truncate"), (calls.change, True)),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), (calls.create, False)),
        **dict.fromkeys(("unlink", "remove"), (calls.unlink, False)),
        "lchown": (calls.change, False),
        "rmdir": (calls.rmdir, False),
    }
    for name, (action, follows) in table.items():
        # Only Linux has the functions for extended attributes.
        around_builtin(os, name, functools.partial(calls.on_path, action, follows), optional="xattr" in name)
    for name in ("open", "listdir", "scandir", "rename", "link", "symlink", "getcwd"):
        around_builtin(os, name, getattr(calls, name))
    around_builtin(os, "replace", calls.rename)
    around_builtin(os, "getcwdb", lambda _: os.fsencode(os.getcwd()))
    around_builtin(os, "fchmod", lambda _, fd, mode: os.chmod(fd, mode))
    around_builtin(os, "fchown", lambda _, fd, uid, gid: os.chown(fd, uid, gid))
    around_builtin(io, "open", calls.open_file)
    builtins.open = io.open

    _redirect_imports(shadow)


def _redirect_imports(shadow: Shadow) -> None:
    """The import system has its own handle on `posix`, and reads through `_io`."""

    def real_path(path: PathArgument) -> str:
        name = os.fsdecode(path)
        # Thousands of modules are installed ones, and their folders need not be resolved for each.
        if "-packages/" in name and shadow.shortcut(name) == name and posix.access(name, os.F_OK):
            return name
        return shadow.to_read(shadow.find(name))

    imports: Any = sys.modules["_frozen_importlib_external"]
    imports._os = types.SimpleNamespace(**{name: getattr(os, name, value) for name, value in vars(posix).items()})
    imports._os.stat = lambda path: posix.stat(real_path(path))

    @around(imports, "FileLoader.get_data")
    def get_data(original: Original, loader: object, path: PathArgument) -> object:
        return original(loader, real_path(path))


class _Calls:
    """The hooks for the functions of `os` and `io`."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def _find(self, path: PathArgument, dir_fd: int | None = None, follow: bool = True) -> Entry:
        """What is no path counts as free, so that the original takes it, or rejects it in its own words."""
        try:
            name = posix.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fsdecode(path)
            if dir_fd is not None and name and not name.startswith("/"):
                name = f"{posix.readlink(f'/proc/self/fd/{dir_fd}')}/{name}"
        except (TypeError, OSError):
            name = ""
        if not name or "\0" in name or (isinstance(path, int) and not name.startswith("/")):
            return Entry("", True, False, 0)
        return self._shadow.find(name, follow)

    def on_path(self, action: Action, follows: bool, original: Original, /, *args: Any, **kwargs: Any) -> object:
        if not args and "path" not in kwargs:
            return original(**kwargs)
        path, *rest = args or [kwargs.pop("path")]
        if isinstance(path, int) and (action != self.change or original is posix.truncate):
            return original(path, *rest, **kwargs)
        entry = self._find(path, kwargs.get("dir_fd"), follows and kwargs.get("follow_symlinks", True))
        if entry.free and (isinstance(path, int) or not entry.path or entry.path.startswith("/proc")):
            return original(path, *rest, **kwargs)
        if isinstance(path, int) and (entry.mode or entry.path.endswith(" (deleted)")):
            return original(path, *rest, **kwargs)

        def call(real_path: str) -> object:
            name = os.fsencode(real_path) if isinstance(path, bytes) else real_path
            return original(name, *rest, **kwargs)

        try:
            return action(entry, call)
        except OSError as failure:
            failure.filename = path if isinstance(path, int) else os.fspath(path)
            raise

    def read(self, entry: Entry, call: Call) -> object:
        return call(self._shadow.to_read(entry))

    def change(self, entry: Entry, call: Call) -> object:
        if not self._shadow.kind(entry):
            return self.read(entry, call)
        return call(self._shadow.to_change(entry, needs_access=False))

    def create(self, entry: Entry, call: Call) -> object:
        if self._shadow.kind(entry):
            raise error(errno.EEXIST, entry.path)
        return call(self._shadow.to_create(entry))

    def unlink(self, entry: Entry, call: Call) -> None:
        if entry.free:
            call(entry.path)
            return
        if stat.S_ISDIR(posix.lstat(self._shadow.to_read(entry)).st_mode):
            raise error(errno.EISDIR, entry.path)
        self._shadow.remove(entry)

    def rmdir(self, entry: Entry, call: Call) -> None:
        if entry.free:
            call(entry.path)
            return
        if not stat.S_ISDIR(posix.lstat(self._shadow.to_read(entry)).st_mode):
            raise error(errno.ENOTDIR, entry.path)
        if self._shadow.names(entry):
            raise error(errno.ENOTEMPTY, entry.path)
        self._shadow.remove(entry)

    def getcwd(self, original: Original) -> str:
        return self._shadow.seen(original())

    def open(
        self, original: Original, path: PathArgument, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> object:
        shadow = self._shadow
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        is_sample = not flags & _WRITING and dir_fd is None and shadow.note_read()
        if is_sample and (real_path := shadow.shortcut(os.fsdecode(path))):
            try:
                return original(real_path, flags | os.O_NOFOLLOW)
            except OSError:
                pass  # the long way tells
        entry = self._find(path, dir_fd, follow=not (flags & os.O_NOFOLLOW or exclusive))
        if entry.free and not entry.path:
            return original(path, flags, mode, dir_fd=dir_fd)
        try:
            kind = shadow.kind(entry) if flags & _WRITING else 0
            if kind and exclusive:
                raise error(errno.EEXIST, entry.path)
            changing_flags = _WRITING & ~os.O_CREAT if kind else os.O_CREAT
            if flags & changing_flags:
                return original(shadow.to_change(entry, keeps_content=not flags & os.O_TRUNC), flags, mode)
            return original(shadow.to_read(entry), flags & ~os.O_CREAT, mode)
        except OSError as failure:
            failure.filename = os.fspath(path)
            raise

    def open_file(self, original: Original, file: PathArgument, *args: Any, **kwargs: Any) -> object:
        """By an opener, so that the file keeps the name that the job gave. A job's own opener calls os.open."""
        if not isinstance(file, int) and len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: self.open(posix.open, path, flags, 0o666)
        return original(file, *args, **kwargs)

    def _is_plain(self, path: PathArgument, entry: Entry) -> bool:
        """Whether the kernel's own listing of this path is the view's."""
        if entry.mode or entry.hidden or self._shadow.holds_layers(entry):
            return False
        return isinstance(path, int) or not entry.path or posix.access(path, os.F_OK)

    def _names(self, path: PathArgument, entry: Entry) -> list[Any]:
        try:
            names = self._shadow.names(entry)
        except OSError as failure:
            failure.filename = path if isinstance(path, int) else os.fspath(path)
            raise
        is_bytes = not isinstance(path, int) and isinstance(os.fspath(path), bytes)
        return list(map(os.fsencode, names)) if is_bytes else names

    def listdir(self, original: Original, path: PathArgument = None) -> object:
        path = "." if path is None else path
        entry = self._find(path)
        return original(path) if self._is_plain(path, entry) else self._names(path, entry)

    def scandir(self, original: Original, path: PathArgument = None) -> object:
        path = "." if path is None else path
        entry = self._find(path)
        if self._is_plain(path, entry):
            return original(path)
        entries = []
        for name in self._names(path, entry):
            own_path = name if isinstance(path, int) else os.path.join(path, name)
            entries.append(DirEntry(name, own_path, f"{entry.path}/{os.fsdecode(name)}"))
        return Entries(entries)

    def symlink(
        self, original: Original, src: PathArgument, dst: PathArgument, target_is_directory: bool = False, **kwargs: Any
    ) -> None:
        self.on_path(self.create, False, lambda real_path, **_: original(src, real_path), dst, **kwargs)

    def link(self, original: Original, src: PathArgument, dst: PathArgument, **kwargs: Any) -> None:
        """Links to a copy, since a write through the new name would reach the real file."""
        source = self._find(src, kwargs.get("src_dir_fd"), kwargs.get("follow_symlinks", True))
        os.lstat(source.path)

        def link(real_path: str, **_: object) -> None:
            try:
                original(self._shadow.to_change(source, needs_access=False), real_path, follow_symlinks=False)
            except OSError as failure:
                if failure.errno != errno.EXDEV:
                    raise
                shutil.copy2(source.path, real_path)

        self.on_path(self.create, False, link, dst, dir_fd=kwargs.get("dst_dir_fd"))

    def rename(self, original: Original, src: PathArgument, dst: PathArgument, **kwargs: Any) -> None:
        source = self._find(src, kwargs.get("src_dir_fd"), follow=False)
        target = self._find(dst, kwargs.get("dst_dir_fd"), follow=False)
        try:
            self._move(source, target)
        except OSError as failure:
            failure.filename = os.fspath(src)
            failure.filename2 = os.fspath(dst)
            raise

    def _move(self, source: Entry, target: Entry) -> None:
        shadow = self._shadow
        is_folder = stat.S_ISDIR(posix.lstat(shadow.to_read(source)).st_mode)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise error(errno.EINVAL, source.path)
        if replaced := shadow.kind(target):
            if stat.S_ISDIR(replaced) != is_folder:
                raise error(errno.ENOTDIR if is_folder else errno.EISDIR, target.path)
            if is_folder:
                os.rmdir(target.path)
        real_path = shadow.to_create(target)
        shadow.to_create(source)
        if source.free or (source.mode and not shadow.is_merged(source)):
            try:
                posix.rename(shadow.to_read(source), real_path)
            except OSError as failure:
                if failure.errno != errno.EXDEV:
                    raise
            else:
                if not source.free:
                    shadow.hide(source)
                return
        move_by_copying(source.path, target.path, os.rename)
