"""Device memory and device time, the same for a GPU and for the CPU."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from .. import events
from ..session import Session


class Meter(Protocol):
    """Reads one device. The defaults are for a device whose allocator keeps no cache."""

    device: torch.device
    slows_steps: bool  # then memory and time are measured in different steps

    def describe(self, world_size: int) -> events.Device: ...

    def peak(self, phase: str, setting: int) -> events.Memory:
        """The most since the last call."""

    def mark(self) -> Any:
        """This point in the device's queue of work, without waiting for it."""

    def seconds(self, start: Any, end: Any) -> float:
        """Between two marks. Waits for the device to reach `end`."""

    def close(self) -> None:
        """Stops whatever slows the steps."""
        return

    def pause(self) -> None:
        """As `close`, but `resume` can follow."""
        return

    def resume(self) -> None:
        return

    def drop_cache(self) -> None:
        return

    def start_afresh(self) -> None:
        """Leaves the allocator as the job's first update would find it."""
        return

    def cap_for(self, share: float) -> float:
        """The cap that keeps what is held, cache and context included, within this share of the capacity."""
        return share

    def hold_cache(self, cap: float | None) -> None:
        """`cap` is the share of the card that the allocator may take."""
        return

    def tries_workspaces(self) -> bool:
        """Whether a new shape's first batch takes more memory than later ones."""
        return False

    def strain(self) -> tuple[int, int]:
        """Allocator retries so far and bytes allocated now, at no cost to the step."""
        return 0, 0


def for_device(session: Session, device: torch.device) -> Meter:
    if device.type == "cuda":
        from .cuda_meter import CudaMeter

        return CudaMeter(session, device)
    if device.type == "cpu":
        from .cpu_meter import CpuMeter

        meter = CpuMeter(device, session.config.memory_limit_bytes)
        meter.refuse_other_profilers(session)
        return meter
    session.give_up(f"it trains on {device.type}, and autofit measures only CUDA and CPU")
