"""Live tensor bytes on the CPU, from the allocator events of torch's profiler."""

from __future__ import annotations

import bisect
import contextlib
import gc
import os
import time

import torch

from .. import events
from .meters import Meter

CURVE_POINTS = 80


class CpuMeter(Meter):
    slows_steps = True

    def __init__(self, device: torch.device, limit_bytes: int | None) -> None:
        self.device = device
        self._limit_bytes = limit_bytes
        self._blocks: dict[int, int] = {}  # the bytes at each address
        self._profile: torch.autograd.profiler.profile | None = None
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
        self._start()

    def _start(self) -> None:
        self._profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        self._profile.__enter__()

    def _stop(self) -> list[tuple[int, int, int]]:
        """Gives the time, address and size of each allocation since the start. A release has a negative size."""
        # Not __exit__, which on older torch builds a Python object for every operation.
        pending = list(torch.autograd._disable_profiler().experimental_event_tree())
        self._profile = None
        allocations = []
        while pending:
            node = pending.pop()
            if node.tag == torch._C._profiler._EventType.Allocation:
                allocations.append((node.start_time_ns, node.extra_fields.ptr, node.extra_fields.alloc_size))
            else:
                pending.extend(node.children)
        return sorted(allocations)

    def peak(self, phase: str, setting: int) -> events.Memory:
        live = most = sum(self._blocks.values())
        levels = []
        for nanoseconds, address, size in self._stop():
            live -= self._blocks.pop(address, 0)
            if size > 0:
                self._blocks[address] = size
                live += size
                most = max(most, live)
            levels.append((nanoseconds / 1e9, live))
        unseen = self._unseen_bytes()
        stride = len(levels) // CURVE_POINTS + 1
        tops = (max(levels[at : at + stride], key=lambda level: level[1]) for at in range(0, len(levels), stride))
        self._start()
        curve = tuple((seconds, size + unseen) for seconds, size in tops)
        most += unseen
        return events.Memory(
            phase=phase,
            setting=setting,
            held_bytes=most,
            allocated_bytes=most,
            capacity_bytes=self._limit_bytes,
            curve=curve,
        )

    def _unseen_bytes(self) -> int:
        """Tensors that the profiler missed: older ones, and those made in other threads."""
        storages = {}
        for item in gc.get_objects():
            if issubclass(type(item), torch.Tensor) and item.device.type == "cpu":
                with contextlib.suppress(RuntimeError, NotImplementedError):  # sparse and wrapper tensors have none
                    storage = item.untyped_storage()
                    storages[storage.data_ptr()] = storage.nbytes()
        starts = sorted(self._blocks)

        def seen(address: int) -> bool:  # a mapped checkpoint is reported as one block, with its tensors inside
            at = bisect.bisect_right(starts, address) - 1
            return at >= 0 and address < starts[at] + self._blocks[starts[at]]

        return sum(size for address, size in storages.items() if not seen(address))

    def close(self) -> None:
        if self._profile is not None:
            self._stop()
            torch.autograd.profiler._is_profiler_enabled = False

    def mark(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def describe(self, world_size: int) -> events.Device:
        return events.Device(device="cpu", world_size=world_size, capacity_bytes=self._limit_bytes)
