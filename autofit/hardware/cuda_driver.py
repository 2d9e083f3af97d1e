"""The GPUs as CUDA's driver lists them, for machines on which NVML does not."""

import contextlib
import ctypes
import json
import subprocess
import sys
from collections.abc import Mapping

from autofit.core.units import size

_LIBRARY = "libcuda.so.1"
_SECONDS = 60  # without persistence mode, waking eight GPUs takes many seconds
# It makes no context. It runs in a process of its own, since children that are forked after cuInit cannot use CUDA.
_LIST = f"""
import ctypes, json
cuda = ctypes.CDLL({_LIBRARY!r})
count, device, total = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
name = ctypes.create_string_buffer(256)
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
found = []
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == 0
    assert cuda.cuDeviceGetName(name, len(name), device) == 0
    assert cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device) == 0
    found.append([name.value.decode(), total.value])
print(json.dumps(found))
"""


def visible(environment: Mapping[str, str]) -> list[str]:
    """The name and size of each that a job with these variables would get. Empty if the driver will not say."""
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        ctypes.CDLL(_LIBRARY)  # a machine without a driver is spared the subprocess
        command = [sys.executable, "-I", "-S", "-c", _LIST]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
        return [f"{name} {size(total)}" for name, total in json.loads(done.stdout)]
    return []
