"""Records what the job reads: files, folders, modules and the names of variables. Reuse rests on it."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from . import events
from .config import ProbeConfig
from .patching import Original, around, around_builtin

MOST_PATHS = 50_000  # for each process. Beyond it only folders are recorded, which stand for their files
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_FILE_AUDITS = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "sqlite3.connect")
_AUDITS = frozenset((*_FILE_AUDITS, "subprocess.Popen", "os.system", "exec"))
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _library_folders() -> Iterator[str]:
    """Those on sys.path that pip has installed into. An editable project has no .dist-info beside its source."""
    for entry in map(os.path.abspath, sys.path):
        with contextlib.suppress(OSError):
            if entry != os.getcwd() and any(name.endswith(".dist-info") for name in os.listdir(entry)):
                yield os.path.join(entry, "")


_LIBRARIES = tuple(_library_folders())


def _is_installed(path: str) -> bool:
    return path.startswith(_LIBRARIES)


def module_files() -> list[str]:
    """Of all imported modules, except lazy ones, which would import more when they are asked."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType)
    return [file for file in files if isinstance(file, str)]


def _caller() -> FrameType | None:
    """The nearest frame that is neither the probe's nor the standard library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((_OWN, _STANDARD, "<frozen")) or _is_installed(path):
            return frame
        frame = frame.f_back
    return None


def _is_looking_for_modules() -> bool:
    """Imports and package metadata list every folder on sys.path."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_OWN):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return module.lstrip("_").startswith(("importlib", "frozen_importlib", "pkgutil", "pkg_resources"))


def _is_scripts(frame: FrameType | None) -> bool:
    return frame is not None and not _is_installed(frame.f_code.co_filename)


class Reads:
    """Emits a Read the first time that this process uses each file, folder or variable."""

    def __init__(self, config: ProbeConfig) -> None:
        self._config = config
        self._ignored = (config.records, _OWN, _STANDARD, "/proc/", "/sys/")
        self._seen: set[tuple[str, str]] = set()
        self._modules: set[str] = set()  # installed ones that have been told
        self._inside = threading.local()
        self._walking: set[tuple[int, int]] = set()  # lines of code that go through the whole environment
        self._start_writer()
        os.register_at_fork(after_in_child=self._start_writer)  # data workers read too

    def _start_writer(self) -> None:
        self._emit = events.EventWriter(self._config.records)

    def _tell(self, how: str, name: str) -> None:
        if (how, name) in self._seen or getattr(self._inside, "writing", False):
            return
        self._seen.add((how, name))
        self._inside.writing = True  # the record's own file is opened on the way
        try:
            with contextlib.suppress(OSError):
                self._emit(events.Read(how=how, name=name))
        finally:
            self._inside.writing = False

    def _note(self, how: str, path: object) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return
        with contextlib.suppress(OSError, ValueError):  # the working folder is gone
            if "://" in os.fsdecode(path):  # no file, and it may hold a password
                return
            full = os.path.abspath(os.fsdecode(path))
            if _is_installed(full) or full.startswith(self._ignored) or "\0" in full:
                return
            if "__pycache__" in full or full.endswith(".pyc"):
                return
            if len(self._seen) > MOST_PATHS and how in ("opened", "looked_at"):
                how = "listed"
                full = os.path.dirname(full)
            self._tell(how, full)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _AUDITS:
            return
        if event == "open" and arguments[2] & _WRITING:
            self._note("written", arguments[0])
        elif event in ("open", "sqlite3.connect"):
            self._note("opened", arguments[0])
        elif event == "exec":  # an import's bytecode may be cached anywhere, and its source never opened
            code = arguments[0]
            if getattr(code, "co_name", "") == "<module>" and not code.co_filename.startswith("<"):
                self._note("module", code.co_filename)
        elif event == "os.mkdir":
            self._note("made", arguments[0])
        elif event == "os.rename":
            self._note("written", arguments[1])
        elif event == "subprocess.Popen":
            self._note_command(arguments[1])
        elif event == "os.system":
            self._note_command([arguments[0]])
        elif not _is_looking_for_modules():
            self._note("listed", "." if arguments[0] is None else arguments[0])

    def note_written(self, path: object) -> None:
        """By compiled code, which raises no audit event."""
        self._note("written", path)

    def _stat(self, original: Original, path: object, *args: Any, **kwargs: Any) -> object:
        """It has no audit event, and `datasets` only stats the files that it has cached."""
        if kwargs.get("dir_fd") is None:
            self._note("looked_at", path)
        return original(path, *args, **kwargs)

    def _note_command(self, words: Any) -> None:
        """Another program's reads are out of sight, but it is usually told what to read."""
        with contextlib.suppress(TypeError, ValueError):
            if _is_scripts(_caller()):
                for word in (part for text in words for part in shlex.split(os.fsdecode(text))):
                    if os.access(word, os.F_OK):  # any other may be a secret
                        self._note("named", word)

    def install(self) -> None:
        sys.addaudithook(self._audit)
        around_builtin(os, "stat", self._stat)
        around(type(os.environ), "__getitem__")(self._get_variable)
        around(type(os.environ), "__iter__")(self._iterate_variables)

    def _get_variable(self, original: Original, environment: object, name: object) -> object:
        caller = _caller()
        if isinstance(name, str) and caller and (id(caller.f_code), caller.f_lineno) not in self._walking:
            self._tell("variable_of_script" if _is_scripts(caller) else "variable", name)
        return original(environment, name)

    def _iterate_variables(self, original: Original, environment: object) -> object:
        """Libraries copy the environment for their children, which is not reading it."""
        caller = _caller()
        if _is_scripts(caller):
            self._tell("all_variables", "")
        if caller:
            self._walking.add((id(caller.f_code), caller.f_lineno))
        return original(environment)

    def take_stock(self, namespaces: list[object]) -> None:
        """What no hook sees: the files that compiled code has open or is told of, and the installed modules."""
        with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
            mapped = {line.split(None, 5)[-1].rstrip("\n") for line in maps if " rw-s " not in line}
            for path in mapped:
                if path.startswith("/") and ".so" not in os.path.basename(path) and os.access(path, os.R_OK):
                    self._note("opened", path)
        for namespace in namespaces:
            for name, value in vars(namespace).items():
                texts = value if isinstance(value, list) else [value]
                for text in texts:
                    if isinstance(text, (str, os.PathLike)) and len(str(text)) < 1000 and os.path.lexists(text):
                        self._tell("default", f"{name}={os.path.abspath(text)}")
        installed = set(filter(_is_installed, module_files()))
        by_package: dict[str, list[str]] = {}
        for file in installed - self._modules:
            folder = max((folder for folder in _LIBRARIES if file.startswith(folder)), key=len)
            package = folder + file[len(folder) :].partition(os.sep)[0]
            by_package.setdefault(package, []).append(file[len(package) :])
        self._modules |= installed
        self._emit(events.Installed(modules=by_package))
