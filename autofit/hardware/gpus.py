"""The GPUs that a job would see."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

from autofit.core.units import MiB

_SETTLED_BYTES = 64 * MiB


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    total_bytes: int
    used_bytes: int


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def installed() -> list[Gpu] | None:
    """Every card, in NVML's order. None if NVML is missing or fails, which does not prove that there is no card."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            cards = []
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid, name = _text(pynvml.nvmlDeviceGetUUID(handle)), _text(pynvml.nvmlDeviceGetName(handle))
                try:  # the first version counts the driver's own reserve as used, which CUDA leaves out of its total
                    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
                except (pynvml.NVMLError, AttributeError, TypeError):
                    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                cards.append(Gpu(uuid, name, memory.total, memory.used))
            return cards
        finally:
            pynvml.nvmlShutdown()
    except Exception:  # pynvml raises its own, import and ctypes errors
        return None


def select(cards: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """NVML ignores CUDA_VISIBLE_DEVICES, which lists indices or beginnings of UUIDs."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return cards
    chosen = []
    for item in (item.strip() for item in listed.split(",")):
        matches = [
            card
            for index, card in enumerate(cards)
            if item == str(index) or (len(item) > 4 and card.uuid.startswith(item))
        ]
        if item.startswith("MIG-"):  # a slice: only the probe can tell its size
            matches = [Gpu(item, "MIG device", 0, 0)]
        if len(matches) != 1 or matches[0] in chosen:
            break  # CUDA ignores everything from the first bad entry on
        chosen += matches
    return chosen


def visible(environment: Mapping[str, str]) -> list[Gpu] | None:
    if environment.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    cards = installed()
    return None if cards is None else select(cards, environment)


def held_bytes() -> dict[str, int]:
    return {gpu.uuid: gpu.used_bytes for gpu in installed() or []}


def wait_until_free(before: list[Gpu], seconds: float = 60) -> bool:
    """A killed process's memory comes back a moment after it has gone."""
    deadline = time.monotonic() + seconds
    allowed = {card.uuid: card.used_bytes + _SETTLED_BYTES for card in before}
    while before and any(card.used_bytes > allowed.get(card.uuid, card.used_bytes) for card in installed() or []):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
