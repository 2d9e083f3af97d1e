"""What this process holds on its GPU: the allocator's statistics, plus the context as NVML or the driver sees it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import uuid
from pathlib import Path
from typing import Any

import torch

from .. import events
from ..config import CONFIG_VARIABLE
from ..session import Session
from . import allocator_cap, counters, out_of_memory
from .meters import Meter

_HOST_RESERVE = 1 / 16  # of memory that the GPU shares with the host: the allocator must run out before the host does


class CudaMeter(Meter):
    slows_steps = False

    def __init__(self, session: Session, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        self._session = session
        self._limit_bytes = session.config.memory_limit_bytes
        properties = torch.cuda.get_device_properties(self.device)
        self._uuid = f"GPU-{getattr(properties, 'uuid', None) or _ask_driver_for_uuid(index)}"
        self._card = properties.name
        self._shares_host_memory = bool(properties.is_integrated)
        self._is_native = torch.cuda.get_allocator_backend() == "native"
        # Asked once, since the allocator has read its variable by now. cudaMallocAsync caps tensors, and not its pool.
        self._takes_cap = self._is_native and allocator_cap.takes_cap()
        self._total_bytes = int(torch.cuda.mem_get_info(self.device)[1])
        self._cap = self._fraction()
        self._own_fraction = self._cap  # a cap that the job sets itself
        self._cache_cap: float | None = None
        self._cached_by_loading: list[dict[str, Any]] | None = None
        self._update_cap()
        session.heartbeat.gauge = lambda: self.strain()[1]
        out_of_memory.watch(session, self.device)

    def _fraction(self) -> float:
        if hasattr(torch.cuda, "get_per_process_memory_fraction"):
            return float(torch.cuda.get_per_process_memory_fraction(self.device))
        return allocator_cap.fractions.get(self.device.index, 1.0)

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

    def _own_and_free(self) -> tuple[int, int]:
        """What this process holds, and what more it could get."""
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        own = self._nvml_bytes()
        if own and not reserved <= own <= total - free:
            own = None  # NVML's figure cannot be right
        if self._shares_host_memory:
            # On GB10, CUDA counts the page cache as used, although the kernel gives it up. The host's processes are
            # in that figure too, so it cannot tell the context either.
            free = min(free + _reclaimable_bytes(), total) - int(total * _HOST_RESERVE)
            return own or reserved, free
        if own:
            return own, free
        return max(reserved, total - free - self._session.config.held_before_bytes.get(self._uuid, 0)), free

    def _update_cap(self) -> tuple[int, int]:
        """The context's size and this process's capacity. The context grows with use, so the cap is set anew."""
        own, free = self._own_and_free()
        context = own - torch.cuda.memory_reserved(self.device)
        total = self._total_bytes
        if abs(self._fraction() - self._cap) > 1e-6:
            self._own_fraction = self._fraction()
        capacity = min(own + free, context + int(self._own_fraction * total), self._limit_bytes or total)
        most = capacity if self._shares_host_memory else self._limit_bytes
        cap = min(self._own_fraction, self._cache_cap or 1.0)
        if most:
            cap = min(cap, max(most - context, 1) / total)
        if most or cap != self._cap:
            self._cap = cap
            torch.cuda.set_per_process_memory_fraction(self._cap, self.device)
        return context, capacity

    def peak(self, phase: str, setting: int) -> events.Memory:
        torch.cuda.synchronize(self.device)
        context, capacity = self._update_cap()
        counted = counters.read(self.device.index)
        peak = events.Memory(
            phase=phase,
            setting=setting,
            held_bytes=counted.peak_reserved_bytes + context,
            allocated_bytes=counted.peak_allocated_bytes,
            context_bytes=context,
            capacity_bytes=capacity,
        )
        counters.forget_peaks(self.device.index)
        if self._cached_by_loading is None:  # the first reading ends the loading
            self._cached_by_loading = [segment for segment in self._segments() if not segment["allocated_size"]]
        return peak

    def _segments(self) -> list[dict[str, Any]]:
        segments = torch.cuda.memory_snapshot() if self._is_native else []  # cudaMallocAsync refuses
        return [segment for segment in segments if segment["device"] == self.device.index]

    def drop_cache(self) -> None:
        torch.cuda.empty_cache()
        counters.forget_peaks(self.device.index)

    def start_afresh(self) -> None:
        torch.cuda.synchronize(self.device)
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # one may lie in a large segment, and would keep all of it
        torch.cuda.empty_cache()
        # The job goes on with the blocks that its loading left in the cache, so they are put back.
        kept = {segment["address"] for segment in self._segments()}
        lost_sizes = [
            segment["total_size"]
            for segment in self._cached_by_loading or ()
            if segment["address"] not in kept and not segment.get("is_expandable")
            if segment["stream"] == 0 and segment["segment_type"] == "large"
        ]
        context, capacity = self._update_cap()
        room = capacity - context - torch.cuda.memory_reserved(self.device)
        blocks = []
        for size in sorted(lost_sizes):
            room -= size
            if room > 0:
                blocks.append(torch.empty(size, dtype=torch.uint8, device=self.device))
        blocks.clear()
        counters.forget_peaks(self.device.index)

    def cap_for(self, share: float) -> float:
        context, capacity = self._update_cap()
        return max(capacity * share - context, 1) / self._total_bytes

    def hold_cache(self, cap: float | None) -> None:
        if cap != self._cache_cap:
            self._cache_cap = cap
            self._update_cap()
            self.drop_cache()

    def tries_workspaces(self) -> bool:
        return bool(torch.backends.cudnn.benchmark)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def strain(self) -> tuple[int, int]:
        counted = counters.read(self.device.index)
        return counted.retries, counted.allocated_bytes

    def describe(self, world_size: int) -> events.Device:
        context, capacity = self._update_cap()
        return events.Device(
            device="cuda",
            world_size=world_size,
            card=self._card,
            capacity_bytes=capacity,
            context_bytes=context,
            card_bytes=self._total_bytes,
            capability=torch.cuda.get_device_capability(self.device)[0],
            cap_by_variable=self._takes_cap,
            native_allocator=self._is_native,
        )


def _ask_driver_for_uuid(index: int) -> str:
    """torch 2.4's device properties have none. Empty if the driver will not say."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        device = ctypes.c_int()
        raw = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), index) == 0 and driver.cuDeviceGetUuid_v2(raw, device) == 0:
            return str(uuid.UUID(bytes=raw.raw))
    return ""


def _is_of_trial(pid: int) -> bool:
    """A launcher may hold a context too, as `trl` does on the first card. That is the job's, not a stranger's."""
    try:
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        variables = []
    return pid == os.getpid() or os.fsencode(f"{CONFIG_VARIABLE}={os.environ[CONFIG_VARIABLE]}") in variables


def _reclaimable_bytes() -> int:
    kibibytes = {line.split()[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
    return max(kibibytes["MemAvailable:"] - kibibytes["MemFree:"], 0) * 1024
