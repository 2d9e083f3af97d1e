"""Samples NVML until stdin has a line or closes, then prints each card's peaks as JSON:  watcher.py UUID..."""

import json
import select
import sys

import pynvml

INTERVAL_SECONDS = 0.005


def main(uuids: list[str]) -> None:
    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]
    peaks = [{"used": 0, "pids": {}} for _ in uuids]

    def sample() -> None:
        for handle, peak in zip(handles, peaks, strict=True):
            # Version 1 counts the driver's reserve as used.
            peak["used"] = max(peak["used"], pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used)
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                peak["pids"][process.pid] = max(peak["pids"].get(process.pid, 0), process.usedGpuMemory or 0)

    sample()
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], INTERVAL_SECONDS)[0]:
        sample()
    sample()
    print(json.dumps(peaks))


if __name__ == "__main__":
    main(sys.argv[1:])
