"""The GPUs that a job would see."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.core.checkup import Holder
from autofit.core.units import MiB

_SETTLED_BYTES = 64 * MiB
_USES_HOST_MEMORY = re.compile(r"\b(GB10|Thor|Orin)\b")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    total_bytes: int  # 0 where NVML will not say
    used_bytes: int


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def _memory(nvml: Any, handle: Any) -> tuple[int, int]:
    """Total and used bytes."""
    try:  # the first version counts the driver's own reserve as used, which CUDA leaves out of its total
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except (nvml.NVMLError, AttributeError, TypeError):
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):  # a GB10; a card that is split by MIG
            return 0, 0
    return memory.total, memory.used


def _read(nvml: Any, handle: Any) -> Gpu:
    name = nvml.nvmlDeviceGetName(handle)
    total, used = _memory(nvml, handle)
    if not total and _USES_HOST_MEMORY.search(name):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with contextlib.suppress(nvml.NVMLError):
            used = sum(process.usedGpuMemory or 0 for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return Gpu(nvml.nvmlDeviceGetUUID(handle), name, total, used)


def _installed(nvml: Any) -> list[Gpu]:
    return [_read(nvml, nvml.nvmlDeviceGetHandleByIndex(index)) for index in range(nvml.nvmlDeviceGetCount())]


def _as_cuda_has_it(nvml: Any, gpu: Gpu) -> Gpu:
    """Of a card that is split by MIG, a process gets one slice: the one that it names, or the first that it may use."""
    with contextlib.suppress(Exception):  # most cards do not support the question
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        if gpu.uuid.startswith("MIG-"):
            return _read(nvml, handle)
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            gpu = dataclasses.replace(gpu, total_bytes=0, used_bytes=0)
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(nvml.NVMLError):  # an empty place, or another job's slice
                    return _read(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return gpu


def select(cards: list[Gpu], listed: str | None) -> list[Gpu]:
    """Those that a variable such as CUDA_VISIBLE_DEVICES lists, by indices or beginnings of UUIDs."""
    if listed is None:
        return cards
    chosen = []
    for item in map(str.strip, listed.split(",")):
        matches = [card for index, card in enumerate(cards) if item == str(index)]
        matches += [card for card in cards if len(item) > 4 and card.uuid.startswith(item)]
        if item.startswith("MIG-"):  # a slice, which is not among the cards
            matches = [Gpu(item, "MIG device", 0, 0)]
        if len(matches) != 1 or matches[0] in chosen:
            break  # CUDA ignores everything from the first bad entry on
        chosen += matches
    return chosen


def visible(environment: Mapping[str, str]) -> list[Gpu] | None:
    """None if NVML is missing or fails, which does not prove that there is no card."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")  # NVML ignores it
    if listed == "":
        return []
    with contextlib.suppress(Exception), _nvml() as nvml:  # pynvml raises its own, import and ctypes errors
        return [_as_cuda_has_it(nvml, card) for card in select(_installed(nvml), listed)]
    return None


@dataclass
class Details:
    """What `doctor` tells of a GPU. Each is unknown where NVML will not say."""

    holders: list[Holder]
    capability: int | None = None
    driver: int | None = None  # the newest CUDA that it runs, as 12040 for 12.4


def _process_name(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def details(card: Gpu) -> Details:
    found = Details([])
    with contextlib.suppress(Exception), _nvml() as nvml:
        handle = nvml.nvmlDeviceGetHandleByUUID(card.uuid)
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        found.holders = [Holder(own.pid, own.usedGpuMemory, _process_name(own.pid)) for own in processes]
        found.capability = nvml.nvmlDeviceGetCudaComputeCapability(handle)[0]
        found.driver = nvml.nvmlSystemGetCudaDriverVersion()
    return found


def held_bytes() -> dict[str, int]:
    with contextlib.suppress(Exception), _nvml() as nvml:
        return {gpu.uuid: gpu.used_bytes for gpu in _installed(nvml)}
    return {}


def wait_until_free(before: list[Gpu], seconds: float = 60) -> bool:
    """A killed process's memory comes back a moment after it has gone."""
    deadline = time.monotonic() + seconds
    allowed = {card.uuid: card.used_bytes + _SETTLED_BYTES for card in before}
    only_those = {"CUDA_VISIBLE_DEVICES": ",".join(allowed)}
    while any(card.used_bytes > allowed.get(card.uuid, card.used_bytes) for card in visible(only_those) or ()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
