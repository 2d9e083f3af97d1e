"""Sends the job's writes to scratch: those under its output folders, and those that would change its project.

A new file that it makes elsewhere before it trains may be a data cache, so that write goes through and is reported.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .patching import after_import, around
from .records import PLAN_VARIABLE, Plan, Writer

_stat, _mkdir, _open = os.stat, os.mkdir, io.open
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Caches are meant to be shared between trials and with the training.
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "TORCH_HOME")
_COMPILER_VARIABLES = ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_CACHE_ENDINGS = (".lock", ".arrow", ".pyc")


def _exists(path: str) -> bool:
    try:
        _stat(path)
    except (OSError, ValueError):
        return False
    return True


def _make_folders(path: str) -> None:
    if not _exists(path):
        _make_folders(os.path.dirname(path))
        try:
            _mkdir(path)
        except FileExistsError:  # another rank was first
            return


def _is_cache(path: str) -> bool:
    return path.endswith(_CACHE_ENDINGS) or "__pycache__" in path


def _within(path: str, roots: list[str]) -> bool:
    return any(path == root or path.startswith(root.rstrip(os.sep) + os.sep) for root in roots)


class _Function:
    """Stands in for a builtin. A plain function would bind as a method in the class attributes of 3.10's pathlib."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:  # by name, as the builtin is: `datasets` pickles functions to key its cache
        return str(self.__name__)  # type: ignore[attr-defined]


class _Entries(contextlib.AbstractContextManager[Any]):
    """What os.scandir returns."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class Overlay:
    """Reads see scratch first and then the real folder, so inputs that are kept beside the outputs still load."""

    def __init__(self, plan: Plan, emit: Writer) -> None:
        self._roots = [os.path.abspath(path) for path in plan.outputs]
        self._shadow = os.path.join(plan.scratch, "outputs")
        self._emit = emit
        self._reported: set[str] = set()
        caches = [os.environ.get(name, "") for name in _CACHE_VARIABLES + _COMPILER_VARIABLES]
        caches += [os.path.expanduser(path) for path in ("~/.cache", "~/.triton", "~/.nv", "~/.config")]
        ours = (plan.scratch, plan.records, os.path.dirname(plan.scan_cache))
        self._shared = [os.path.abspath(path) for path in (*caches, *ours, sys.prefix, "/dev", "/proc") if path]
        self._project = os.getcwd()
        self._temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self._started = _stat(os.environ[PLAN_VARIABLE]).st_mtime
        self._covers_project = False

    def add(self, output: str) -> str:
        """Redirects one more folder, and gives the place that takes its writes."""
        path = os.path.abspath(os.path.expanduser(output))
        if _within(path, [self._shadow]):
            return path
        self._roots.append(path)
        return self._shadow + path

    def training_begins(self) -> None:
        """Once training has begun, what the job writes is no longer data that it prepares."""
        self._covers_project = True

    def _is_output(self, path: str) -> bool:
        """The nearer folder decides, since a cache may lie in an output folder or the other way round."""
        output = max((len(root) for root in self._roots if _within(path, [root])), default=0)
        if not output and self._is_in_project(path) and not _is_cache(path) and self._guards(path):
            output = len(self._project)
        return output > 0 and not any(len(root) > output and _within(path, [root]) for root in self._shared)

    def _is_in_project(self, path: str) -> bool:
        """A job that runs in / has the temporary folder under it, where compilers write and read by themselves."""
        in_temporary = _within(self._temporary, [self._project]) and _within(path, [self._temporary])
        return _within(path, [self._project]) and not in_temporary

    def _guards(self, path: str) -> bool:
        try:
            return self._covers_project or _stat(path).st_mtime < self._started
        except (OSError, ValueError):
            return False

    def place(self, path: Any, writing: bool, folder: bool = False) -> Any:
        if not isinstance(path, (str, os.PathLike)) or not isinstance(name := os.fspath(path), str) or not name:
            return path
        full = os.path.abspath(name)
        if _within(full, [self._shadow]):
            return path
        # makedirs also creates the missing parents of an output folder.
        leads_there = folder and not _exists(full) and any(_within(root, [full]) for root in self._roots)
        if not leads_there and not self._is_output(full):
            if writing and not folder:
                self._report(full)
            return path
        shadow = self._shadow + full
        if folder and _exists(full):
            return path  # so that mkdir finds it there
        if writing:
            _make_folders(os.path.dirname(shadow))
        return shadow if writing or _exists(shadow) else path

    def _report(self, path: str) -> None:
        if path in self._reported or len(self._reported) > 20 or _within(path, self._shared):
            return
        if not _is_cache(path) and (self._is_in_project(path) or not _within(path, [self._temporary])):
            self._reported.add(path)
            self._emit("stray", path=path)

    def install(self) -> None:
        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("opener"):  # it decides what is opened, and goes through os.open
                return _open(file, mode, *args, **kwargs)
            place = self.place(file, writing=any(letter in mode for letter in "wax+"))
            if place is not file and "+" in mode and "r" in mode and not _exists(place) and _exists(os.fspath(file)):
                with _open(file, "rb") as source, _open(place, "wb") as copy:
                    copy.write(source.read())
            return _open(place, mode, *args, **kwargs)

        builtins.open = io.open = _Function(_open, open_file)
        self._redirect(os, "open", lambda flags=0, *_, **__: bool(flags & _WRITING))
        self._redirect(os, "mkdir", True, folder=True)
        for name in ("stat", "lstat", "access"):
            self._redirect(os, name, False)
        self._merge_listings()
        for name in ("remove", "unlink", "rmdir", "chmod", "utime"):
            self._protect(name)
        for name in ("rename", "replace", "symlink", "link"):
            self._redirect_pair(name)
        # These open their files in C++ or Rust.
        after_import("torch", lambda torch: self._redirect(torch, "save", True, position=1, keyword="f"))
        after_import("tokenizers", self._redirect_tokenizers)
        after_import("pyarrow", lambda arrow: self._redirect(arrow, "memory_map", False))
        after_import(
            "safetensors.torch",
            lambda module: self._redirect(module, "save_file", True, position=1, keyword="filename"),
        )

    def _redirect_tokenizers(self, module: Any) -> None:
        @around(module.Tokenizer, "save")
        def save(original: Any, tokenizer: Any, path: str, *args: Any, **kwargs: Any) -> Any:
            return original(tokenizer, self.place(path, writing=True), *args, **kwargs)

    def _redirect(
        self,
        owner: Any,
        name: str,
        writing: bool | Callable[..., bool],
        position: int = 0,
        keyword: str = "path",
        folder: bool = False,
    ) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None:
                writes = writing(*args[position + 1 :], **kwargs) if callable(writing) else writing
                if len(args) > position:
                    args = (*args[:position], self.place(args[position], writes, folder), *args[position + 1 :])
                elif keyword in kwargs:
                    kwargs[keyword] = self.place(kwargs[keyword], writes, folder)
            return original(*args, **kwargs)

        setattr(owner, name, _Function(original, call))

    def _merge_listings(self) -> None:
        listdir, scandir = os.listdir, os.scandir

        def sides(path: Any) -> list[Any]:
            shadow = self.place(path, writing=False)
            return [path] if shadow is path else [side for side in (path, shadow) if _exists(os.fspath(side))]

        def names(path: Any = ".") -> list[Any]:
            return list(dict.fromkeys(name for side in sides(path) for name in listdir(side)))

        def entries(path: Any = ".") -> Any:
            if len(folders := sides(path)) == 1:
                return scandir(folders[0])
            return _Entries({entry.name: entry for folder in folders for entry in scandir(folder)}.values())

        os.listdir, os.scandir = _Function(listdir, names), _Function(scandir, entries)

    def _is_users(self, path: Any) -> bool:
        """Whether this is a real file under an output folder, which a trial must leave as it is."""
        if not isinstance(path, (str, os.PathLike)) or not isinstance(name := os.fspath(path), str):
            return False
        full = os.path.abspath(name)
        return self._is_output(full) and _exists(full) and not _exists(self._shadow + full)

    def _protect(self, name: str) -> None:
        original = getattr(os, name)

        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is not None:
                if self._is_users(os.path.join(os.readlink(f"/proc/self/fd/{kwargs['dir_fd']}"), os.fsdecode(path))):
                    return None
                return original(path, *args, **kwargs)
            return None if self._is_users(path) else original(self.place(path, writing=False), *args, **kwargs)

        setattr(os, name, _Function(original, call))

    def _redirect_pair(self, name: str) -> None:
        original = getattr(os, name)

        def call(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")):
                return original(src, dst, *args, **kwargs)
            target = self.place(dst, writing=True)
            if name in ("rename", "replace") and self._is_users(src):
                return None
            source = self.place(src, writing=False)
            if name in ("rename", "replace") and source is src and target is not dst:
                return shutil.move(os.fspath(source), target)  # scratch may be on another file system
            return original(source, target, *args, **kwargs)

        setattr(os, name, _Function(original, call))
