"""Holds memory on a card until stdin closes:  stranger.py UUID hold|leave BYTES

`hold` takes BYTES, its context included; `leave` takes all but BYTES. It prints what it took.
It calls the driver directly, since importing torch would cost seconds.
"""

import ctypes
import os
import sys

import pynvml


def main(uuid: str, mode: str, size: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if error := getattr(driver, name)(*arguments):
            sys.exit(f"stranger: {name} failed with CUDA error {error}")

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def free() -> int:
        return pynvml.nvmlDeviceGetMemoryInfo(handle).free

    before = free()
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    rest = free() - (int(size) if mode == "leave" else before - int(size))
    if rest > 0:
        call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(rest))
    print(before - free(), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
