"""A rank's signs of life: heartbeats, its host memory, and its end if autofit dies."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from .events import Beat, EventWriter

SAMPLE_SECONDS = 0.25
SAMPLES_PER_BEAT = 4
STILL_BEATS = 3  # without progress, before the stacks are read: a frame that is held keeps its tensors alive
# The modules that build kernels. Compiled code runs under others of the same packages, and may hang there.
_BUILDERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.graph",
    "torch._inductor.async_compile",
    "torch._inductor.select_algorithm",
    "torch._inductor.runtime.benchmarking",
    "torch.utils.cpp_extension",
    "triton.compiler",
    "triton.testing",  # the autotuner's stopwatch
)


def is_compiling() -> bool:
    """Whether any thread is building kernels, which can take minutes. The backward pass is compiled in autograd's."""
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if str(frame.f_globals.get("__name__")).startswith(_BUILDERS):
                return True
    return False


def host_bytes(status_path: str = "/proc/self/status") -> int:
    """Memory that the kernel cannot take back. Mapped checkpoints and data sets are left out."""
    with contextlib.suppress(OSError), open(status_path, "rb") as status:
        kibibytes = {line.split()[0]: int(line.split()[1]) for line in status if line.startswith((b"Rss", b"VmRSS"))}
        if b"RssAnon:" in kibibytes:
            return (kibibytes[b"RssAnon:"] + kibibytes.get(b"RssShmem:", 0)) * 1024
        return kibibytes.get(b"VmRSS:", 0) * 1024  # gVisor gives only the sum, with the mapped files
    return 0


class Heartbeat:
    """A thread that emits a Beat every second."""

    def __init__(self, emit: EventWriter, owner_pid: int) -> None:
        self.progress = 0  # rises with every fetch and backward pass
        self.gauge: Callable[[], int] | None = None  # live tensor bytes, where they can be read at any time
        self._emit = emit
        self._owner_pid = owner_pid
        self._peak_host_bytes = 0

    def start(self) -> None:
        threading.Thread(target=self._beat, name="autofit-probe", daemon=True).start()

    def peak_host_bytes(self) -> int:
        self._peak_host_bytes = max(self._peak_host_bytes, host_bytes())
        return self._peak_host_bytes

    def _beat(self) -> None:
        curve: list[tuple[float, int]] = []
        progress = still_beats = 0
        while True:
            still_beats = still_beats + 1 if self.progress == progress else 0
            progress = self.progress
            compiling = still_beats >= STILL_BEATS and is_compiling()
            with contextlib.suppress(OSError):  # a full disk must not stop the watch on autofit
                self._emit(Beat(progress=progress, compiling=compiling, host_bytes=self.peak_host_bytes(), curve=curve))
            curve = []
            for _ in range(SAMPLES_PER_BEAT):
                time.sleep(SAMPLE_SECONDS)
                self.peak_host_bytes()
                if self.gauge:
                    with contextlib.suppress(RuntimeError):  # after a CUDA error
                        curve.append((time.time(), self.gauge()))
                try:
                    os.kill(self._owner_pid, 0)
                except ProcessLookupError:
                    os.kill(os.getpid(), signal.SIGKILL)
