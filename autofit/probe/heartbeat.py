"""A rank's signs of life: heartbeats, its host memory, its fatal exception, and its end if autofit dies."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from . import readiness
from .compiling import is_compiling
from .events import Writer

SAMPLE_SECONDS = 0.25
SAMPLES_PER_BEAT = 4
STILL_BEATS = 3  # without progress, before the stacks are read: a frame that is held keeps its tensors alive
_STAND_INS = ("overlay.py", "shadow.py", "redirect.py", "native.py", "stand_in.py", "patching.py")


def host_bytes(status_path: str = "/proc/self/status") -> int:
    """Memory that the kernel cannot take back. Mapped checkpoints and data sets are left out."""
    with contextlib.suppress(OSError), open(status_path, "rb") as status:
        kibibytes = {line.split()[0]: int(line.split()[1]) for line in status if line.startswith((b"Rss", b"VmRSS"))}
        if b"RssAnon:" in kibibytes:
            return (kibibytes[b"RssAnon:"] + kibibytes.get(b"RssShmem:", 0)) * 1024
        return kibibytes.get(b"VmRSS:", 0) * 1024  # gVisor gives only the sum, with the mapped files
    return 0


class Heartbeat:
    def __init__(self, emit: Writer, owner_pid: int) -> None:
        self.progress = 0  # rises with every fetch and backward pass
        self.gauge: Callable[[], int] | None = None  # live tensor bytes, where they can be read at any time
        self.on_failure: Callable[[BaseException], None] | None = None
        self._emit = emit
        self._owner_pid = owner_pid
        self._peak_host_bytes = 0
        self._reported: BaseException | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._beat, name="autofit-probe", daemon=True)
            self._thread.start()

    def peak_host_bytes(self) -> int:
        self._peak_host_bytes = max(self._peak_host_bytes, host_bytes())
        return self._peak_host_bytes

    def _beat(self) -> None:
        curve: list[tuple[float, int]] = []
        progress = still = 0
        while True:
            still = still + 1 if self.progress == progress else 0
            progress, compiling = self.progress, still >= STILL_BEATS and is_compiling()
            with contextlib.suppress(OSError):  # a full disk must not stop the watch on autofit
                host = self.peak_host_bytes()
                self._emit("beat", progress=progress, compiling=compiling, host_bytes=host, curve=curve)
            curve = []
            for _ in range(SAMPLES_PER_BEAT):
                time.sleep(SAMPLE_SECONDS)
                self.peak_host_bytes()
                with contextlib.suppress(RuntimeError):  # after a CUDA error
                    curve += [(time.time(), self.gauge())] if self.gauge else []
                try:
                    os.kill(self._owner_pid, 0)
                except ProcessLookupError:
                    os.kill(os.getpid(), signal.SIGKILL)

    def report_failures(self) -> None:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            self.report(error)
            previous(kind, error, trace)

        sys.excepthook = hook
        # rich and others replace the hook without calling it; the interpreter keeps the exception all the same.
        atexit.register(lambda: self.report(getattr(sys, "last_value", None)))

    def report(self, error: BaseException | None) -> None:
        if error is None or error is self._reported:
            return
        self._reported = error
        readiness.mark_after(error)
        if self.on_failure:
            self.on_failure(error)
        told = traceback.TracebackException.from_exception(error)
        # A call that the redirection only passes on to a builtin fails in its frame, and is the script's all the same.
        last = told.stack[-1] if told.stack else None
        in_probe = bool(last and _is_probes(last) and not last.filename.endswith(_STAND_INS))
        in_probe = in_probe and "original(" not in ((last and last.line) or "")
        if not in_probe:
            told.stack[:] = [frame for frame in told.stack if not _is_probes(frame)]
        with contextlib.suppress(OSError):
            text = "".join(told.format())[-20000:]
            self._emit("failure", error=f"{type(error).__name__}: {error}"[:2000], traceback=text, in_probe=in_probe)


def _is_probes(frame: traceback.FrameSummary) -> bool:
    return os.path.dirname(frame.filename) == os.path.dirname(__file__)
