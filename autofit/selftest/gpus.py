"""The GPUs of the self-test. It shares no code with the probe, whose figures it is to check."""

import contextlib
from dataclasses import dataclass

import pynvml

from autofit.core.units import GiB, size

LEAST_FREE_BYTES = 15 * GiB


@dataclass(kw_only=True)
class Gpu:
    """One GPU as torch sees it."""

    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    capability: int

    def why_unfit(self) -> str | None:
        if self.capability < 8:
            return f"the self-test trains in bf16, which the {self.name} lacks"
        if self.free_bytes < LEAST_FREE_BYTES:
            return f"the self-test needs {size(LEAST_FREE_BYTES)} free, and the {self.name} has {size(self.free_bytes)}"
        return None


class Gauge:
    """The memory that has been taken of one GPU since this was made, as NVML shows it from outside."""

    def __init__(self, gpu: Gpu) -> None:
        self.peak_bytes = 0  # of all readings
        self._handle = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        self._strangers = self._bytes_by_process()
        self._used_before = self._used_bytes()

    def _bytes_by_process(self) -> dict[int, int]:
        with contextlib.suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle) if self._handle else ()
            return {process.pid: process.usedGpuMemory or 0 for process in processes}
        return {}

    def _used_bytes(self) -> int | None:
        with contextlib.suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used) if self._handle else None
        return None

    def read(self) -> int:
        """0 where NVML does not say."""
        # By process, a stranger's ups and downs do not count. A container may hide that figure, and GB10 has no other.
        taken = sum(held for pid, held in self._bytes_by_process().items() if pid not in self._strangers)
        if not taken and self._used_before is not None:
            taken = max((self._used_bytes() or 0) - self._used_before, 0)
        self.peak_bytes = max(self.peak_bytes, taken)
        return taken
