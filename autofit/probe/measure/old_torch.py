"""What torch 2.4 cannot tell about a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import uuid
from types import ModuleType

from ..patching import Original, around

fractions: dict[int, float] = {}  # the allocator's cap, by device


def watch_fractions(torch: ModuleType) -> None:
    """It can set a cap, but has no get_per_process_memory_fraction."""

    @around(torch._C, "_cuda_setMemoryFraction", optional=True)  # only builds for CUDA have it
    def set_fraction(original: Original, fraction: float, device: int) -> None:
        original(fraction, device)
        fractions[device] = fraction


def device_uuid(index: int) -> str:
    """Its device properties have no uuid, so the driver is asked. Empty if that will not say."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        device = ctypes.c_int()
        raw = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), index) == 0 and driver.cuDeviceGetUuid_v2(raw, device) == 0:
            return str(uuid.UUID(bytes=raw.raw))
    return ""
