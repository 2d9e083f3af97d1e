"""What this process holds on its GPU: the allocator's statistics, plus the context as NVML or the driver sees it."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import Any

import torch

from .meters import Usage
from .records import PLAN_VARIABLE
from .session import Session


class CudaMeter:
    slows_steps = False

    def __init__(self, session: Session, device: Any) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._session = session
        self._limit_bytes = session.plan.memory_limit_bytes
        self._uuid = f"GPU-{getattr(torch.cuda.get_device_properties(self.device), 'uuid', '')}"
        self._total_bytes = int(torch.cuda.mem_get_info(self.device)[1])
        self._cap = self._fraction()
        self._own_fraction = self._cap  # a cap that the job sets itself
        self._share: float | None = None
        self._settle()
        session.pulse.gauge = lambda: self.strain()[1]
        torch._C._cuda_attach_out_of_memory_observer(self._out_of_memory)

    def _out_of_memory(self, device: int, wanted: int, *_: int) -> None:
        # Seen also if the script catches the error and skips the batch, which leaves the other ranks waiting.
        if not torch.backends.cudnn.benchmark:  # which tries workspaces that do not fit, on purpose
            self._session.emit("oom", wanted_bytes=wanted, allocated_bytes=torch.cuda.memory_allocated(device))

    def _fraction(self) -> float:
        read = getattr(torch.cuda, "get_per_process_memory_fraction", None)
        return float(read(self.device)) if read else getattr(self, "_cap", 1.0)

    def _nvml_bytes(self) -> int | None:
        try:
            import pynvml

            pynvml.nvmlInit()
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(self._uuid))
            # In a container the pids may be the host's, and the memory None.
            held = {process.pid: process.usedGpuMemory for process in processes}
            return sum(size for pid, size in held.items() if _is_of_trial(pid)) if held.get(os.getpid()) else None
        except Exception:  # missing or failing; pynvml raises its own, import and ctypes errors
            return None

    def _settle(self) -> tuple[int, int]:
        """The context's size and this process's capacity. The context grows with use, so the cap is set anew."""
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        own = self._nvml_bytes()
        if own is None or not reserved <= own <= total - free:
            own = max(reserved, total - free - self._session.plan.held_before_bytes.get(self._uuid, 0))
        context = own - reserved
        if abs(self._fraction() - self._cap) > 1e-6:
            self._own_fraction = self._fraction()
        capacity = min(own + free, context + int(self._own_fraction * total), self._limit_bytes or total)
        most = capacity * self._share if self._share else self._limit_bytes
        cap = min(self._own_fraction, max(most - context, 1) / total) if most else self._own_fraction
        if most or cap != self._cap:
            self._cap = cap
            torch.cuda.set_per_process_memory_fraction(self._cap, self.device)
        return context, capacity

    def peak(self) -> Usage:
        torch.cuda.synchronize(self.device)
        context, capacity = self._settle()
        reserved, allocated = torch.cuda.max_memory_reserved(self.device), torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return Usage(reserved + context, allocated, context, capacity)

    def drop_cache(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)

    def start_afresh(self) -> None:
        torch.cuda.synchronize(self.device)
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # one may lie in a large segment, and would keep all of it
        self.drop_cache()

    def hold_cache(self, share: float | None) -> None:
        if share != self._share:
            self._share = share
            self._settle()
            self.drop_cache()

    def close(self) -> None:
        pass  # the allocator counts in any case

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def strain(self) -> tuple[int, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return stats["num_alloc_retries"], stats["allocated_bytes"]["all"]["current"]

    def describe(self) -> dict[str, Any]:
        context, capacity = self._settle()
        return {
            "capacity_bytes": capacity,
            "context_bytes": context,
            "card_bytes": self._total_bytes,
            "capability": torch.cuda.get_device_capability(self.device)[0],
            "cap_by_variable": _allocator_takes_fraction(),
        }


def _is_of_trial(pid: int) -> bool:
    """A launcher may hold a context too, as `trl` does on the first card. That is the job's, not a stranger's."""
    try:
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        variables = []
    return pid == os.getpid() or os.fsencode(f"{PLAN_VARIABLE}={os.environ[PLAN_VARIABLE]}") in variables


def _allocator_takes_fraction() -> bool:
    """An unknown key in the allocator's variable is fatal, and torch has no query, but it ships the header."""
    header = Path(torch.__file__).parent / "include/c10/cuda/CUDAAllocatorConfig.h"
    return header.is_file() and '"per_process_memory_fraction"' in header.read_text(errors="replace")
