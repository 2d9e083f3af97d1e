"""Reports the moments at which a job has finished preparing its data, so that later trials can have that data."""

from __future__ import annotations

import contextlib
import io
import os
import posix  # the calls as they are without the redirection
import traceback
from collections.abc import Iterable, Iterator

from ..config import CONFIG_VARIABLE, ProbeConfig
from ..events import DataReady, EventWriter


class PreparedData:
    def __init__(self, config: ProbeConfig, emit: EventWriter) -> None:
        self._config = config
        self._emit = emit
        self._is_over = False

    def mark(self, unfinished: Iterable[str] = (), is_last: bool = False) -> None:
        """Only the first rank tells, since it is the one that prepares and the others may be ahead of it."""
        if self._is_over or self._emit.rank != 0:
            return
        self._is_over = is_last
        sandbox = self._config.sandbox
        shared_layer = sandbox.shadow()
        node_layer = sandbox.shadow(sandbox.node_layer)
        # Files are stamped by their file system's clock, which lags this one or is a server's.
        clock = self._config.scratch if sandbox.tier == "overlay" else os.path.dirname(shared_layer)
        with contextlib.suppress(OSError):
            posix.utime(clock)
            paths = {
                path.removeprefix(shared_layer).removeprefix(node_layer) for path in (*unfinished, *_open_for_writing())
            }
            self._emit(DataReady(time_ns=posix.stat(clock).st_mtime_ns, unfinished=sorted(paths)))

    def mark_after(self, error: BaseException) -> None:
        """A job that has no room for its model is past its data, unless it was running a model to make that data."""
        if "out of memory" not in str(error).lower() and type(error).__name__ != "OutOfMemoryError":
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(frame.f_code.co_name in ("forward", "_call_impl") for frame in frames):
            return
        # `with` has closed the file that the error interrupted.
        files = [value for frame in frames for value in frame.f_locals.values() if issubclass(type(value), io.IOBase)]
        names = [getattr(file, "name", None) for file in files if set(str(getattr(file, "mode", ""))) & set("wax+")]
        self.mark([os.path.realpath(name) for name in names if isinstance(name, str)], is_last=True)


def _open_for_writing() -> Iterator[str]:
    """By any process of this trial on this node."""
    own = os.fsencode(f"{CONFIG_VARIABLE}={os.environ.get(CONFIG_VARIABLE)}\0")
    for pid in filter(str.isdigit, posix.listdir("/proc")):
        with contextlib.suppress(OSError), io.FileIO(f"/proc/{pid}/environ") as environment:
            if int(pid) != os.getpid() and own not in environment.readall():
                continue
            for fd in posix.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    link = f"/proc/{pid}/fd/{fd}"
                    if posix.lstat(link).st_mode & 0o200 and (path := posix.readlink(link)).startswith("/"):
                        yield path
