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
Action = Callable[[Entry], str | None]  # gives the real path for the original function, or None if it did the work


def install(shadow: Shadow) -> None:
    calls = _Calls(shadow)
    # For each function: what it does in the view, and whether it follows a link at the end of its path.
    table: dict[str, tuple[Action, bool]] = {
        **dict.fromkeys(("stat", "access", "statvfs", "getxattr", "listxattr", "chdir"), (shadow.to_read, True)),
        **dict.fromkeys(("lstat", "readlink"), (shadow.to_read, False)),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr", "truncate"), (shadow.to_touch, True)),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), (shadow.to_add, False)),
        **dict.fromkeys(("unlink", "remove"), (functools.partial(shadow.remove, as_folder=False), False)),
        "rmdir": (functools.partial(shadow.remove, as_folder=True), False),
        "lchown": (shadow.to_touch, False),
    }
    for name, (action, follows) in table.items():
        # Only Linux has the functions for extended attributes.
        around_builtin(os, name, functools.partial(calls.on_path, action, follows), optional="xattr" in name)
    for name in ("open", "listdir", "scandir", "rename", "link", "symlink"):
        around_builtin(os, name, getattr(calls, name))
    around_builtin(os, "replace", calls.rename)
    around_builtin(os, "getcwd", lambda original: shadow.seen(original()))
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


def _as_given(path: PathArgument) -> object:
    """What an error calls the path."""
    return path if isinstance(path, int) else os.fspath(path)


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
        if isinstance(path, int) and (action != self._shadow.to_touch or original is posix.truncate):
            return original(path, *rest, **kwargs)
        entry = self._find(path, kwargs.get("dir_fd"), follows and kwargs.get("follow_symlinks", True))
        if entry.free and (isinstance(path, int) or not entry.path or entry.path.startswith("/proc")):
            return original(path, *rest, **kwargs)
        if isinstance(path, int) and (entry.mode or entry.path.endswith(" (deleted)")):
            return original(path, *rest, **kwargs)
        try:
            real_path = entry.path if entry.free else action(entry)
            if real_path is None:
                return None
            return original(os.fsencode(real_path) if isinstance(path, bytes) else real_path, *rest, **kwargs)
        except OSError as failure:
            failure.filename = _as_given(path)
            raise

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
            changing_flags = os.O_CREAT
            if flags & _WRITING and shadow.kind(entry):
                if exclusive:
                    raise error(errno.EEXIST, entry.path)
                changing_flags = _WRITING & ~os.O_CREAT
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

    def _names(self, path: PathArgument, entry: Entry) -> list[Any] | None:
        """Those in a folder of the view, or None where the kernel's own listing of this path is right."""
        is_real = not (entry.mode or entry.hidden or self._shadow.holds_layers(entry))
        if is_real and (isinstance(path, int) or not entry.path or posix.access(path, os.F_OK)):
            return None
        try:
            names = self._shadow.names(entry)
        except OSError as failure:
            failure.filename = _as_given(path)
            raise
        return list(map(os.fsencode, names)) if isinstance(_as_given(path), bytes) else names

    def listdir(self, original: Original, path: PathArgument = None) -> object:
        path = "." if path is None else path
        names = self._names(path, self._find(path))
        return original(path) if names is None else names

    def scandir(self, original: Original, path: PathArgument = None) -> object:
        path = "." if path is None else path
        entry = self._find(path)
        names = self._names(path, entry)
        if names is None:
            return original(path)
        entries = []
        for name in names:
            own_path = name if isinstance(path, int) else os.path.join(path, name)
            entries.append(DirEntry(name, own_path, f"{entry.path}/{os.fsdecode(name)}"))
        return Entries(entries)

    def symlink(
        self, original: Original, src: PathArgument, dst: PathArgument, target_is_directory: bool = False, **kwargs: Any
    ) -> None:
        self.on_path(self._shadow.to_add, False, lambda real_path, **_: original(src, real_path), dst, **kwargs)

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

        self.on_path(self._shadow.to_add, False, link, dst, dir_fd=kwargs.get("dst_dir_fd"))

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
