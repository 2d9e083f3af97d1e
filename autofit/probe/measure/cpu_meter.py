"""Live tensor bytes on the CPU, from the allocator events of torch's profiler."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import time

import torch

from .. import events
from ..patching import Original, around
from ..session import Session
from .meters import Meter

CURVE_POINTS = 80
ALL_THREADS_FLAG = "FLAGS_caffe2_report_cpu_memory_usage"
_WARNING = 1  # a level of torch's C++ log


def _count_in_all_threads(is_on: bool) -> bool:
    """Makes the total in the profiler's events that of all threads. Gives whether it could.

    The profiler sees only its own thread, but gloo's threads release buffers and transformers' threads make weights.
    """
    library = ctypes.CDLL(torch._C.__file__)  # Python's API lacks the flag
    if not hasattr(library, ALL_THREADS_FLAG):  # a torch built with gflags; what other threads release stays counted
        return False
    ctypes.c_bool.in_dll(library, ALL_THREADS_FLAG).value = is_on
    log_level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    log_level.value = max(log_level.value, _WARNING)  # or the flag logs every allocation
    return True


def _live_storages() -> dict[int, torch.UntypedStorage]:
    """Those of Python's tensors, by address."""
    storages = {}
    for item in gc.get_objects():
        if not issubclass(type(item), torch.Tensor):
            continue
        # Sparse and wrapper tensors have no storage. On torch 2.4, one that gloo has just released has no device.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            if item.device.type == "cpu":
                storage = item.untyped_storage()
                storages[storage.data_ptr()] = storage
    return storages


class CpuMeter(Meter):
    slows_steps = True

    def __init__(self, device: torch.device, limit_bytes: int | None) -> None:
        self.device = device
        self._limit_bytes = limit_bytes
        self._older = set(_live_storages())  # addresses
        self._allocated: set[int] = set()  # the addresses that this thread has allocated and not released
        self._profile: torch.autograd.profiler.profile | None = None
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
        self._counts_all_threads = _count_in_all_threads(True)
        self._start()

    def refuse_other_profilers(self, session: Session) -> None:
        """A thread has one profiler, so the job's own would end the count."""

        @around(torch.autograd.profiler, "profile._prepare_trace")
        def prepare(original: Original, profile: object) -> None:
            if self._profile not in (None, profile):
                session.give_up("it runs torch's profiler, which autofit needs to count memory on the CPU; turn it off")
            original(profile)

    def _start(self) -> None:
        self._profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        self._profile.__enter__()
        self._note_total()

    def _note_total(self) -> None:
        """Only an allocation tells the total. This one is kept, so that the total is never zero."""
        self._marker = torch.empty(1, dtype=torch.uint8, device="cpu")

    def _stop(self) -> list[tuple[int, int, int, int]]:
        """Gives the time, address, size and new total of each allocation since the start. A release is negative."""
        self._note_total()
        # Not __exit__, which on older torch builds a Python object for every operation.
        pending = list(torch.autograd._disable_profiler().experimental_event_tree())
        self._profile = None
        allocations = []
        while pending:
            node = pending.pop()
            if node.tag == torch._C._profiler._EventType.Allocation:
                block = node.extra_fields
                allocations.append((node.start_time_ns, block.ptr, block.alloc_size, block.total_allocated))
            else:
                pending.extend(node.children)
        return sorted(allocations)

    def peak(self, phase: str, setting: int) -> events.Memory:
        mapped: dict[int, int] = {}  # the bytes at each address
        allocated_bytes = 0
        levels = []
        for nanoseconds, address, size, total_bytes in self._stop():
            if total_bytes == 0:  # torch reports a mapped file like this, and leaves it out of the total
                mapped[address] = max(size, 0)
            else:
                allocated_bytes = total_bytes
                if size > 0:
                    self._allocated.add(address)
                else:
                    self._allocated.discard(address)
            levels.append((nanoseconds / 1e9, allocated_bytes + sum(mapped.values())))
        unseen = self._unseen_bytes(mapped)
        stride = len(levels) // CURVE_POINTS + 1
        tops = (max(levels[at : at + stride], key=lambda level: level[1]) for at in range(0, len(levels), stride))
        self._start()
        curve = tuple((seconds, size + unseen) for seconds, size in tops)
        most = max(size for _, size in curve)
        return events.Memory(
            phase=phase,
            setting=setting,
            held_bytes=most,
            allocated_bytes=most,
            capacity_bytes=self._limit_bytes,
            curve=curve,
        )

    def _unseen_bytes(self, mapped: dict[int, int]) -> int:
        """Tensors outside the total and the newly mapped files: older ones, and those that borrow their memory."""
        unseen = 0
        for address, storage in _live_storages().items():
            if address in self._allocated or any(start <= address < start + size for start, size in mapped.items()):
                continue
            if address in self._older or not storage.resizable() or not self._counts_all_threads:
                unseen += storage.nbytes()
        return unseen

    def pause(self) -> None:
        """torch goes on keeping its total, which costs little."""
        if self._profile is not None:
            self._stop()
            torch.autograd.profiler._is_profiler_enabled = False

    def resume(self) -> None:
        self._start()

    def close(self) -> None:
        self.pause()
        _count_in_all_threads(False)

    def mark(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def describe(self, world_size: int) -> events.Device:
        return events.Device(device="cpu", world_size=world_size, capacity_bytes=self._limit_bytes)
