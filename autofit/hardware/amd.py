"""AMD's GPUs, from the files of the kernel's compute driver, kfd."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from autofit.core.units import size
from autofit.hardware.gpus import Gpu, select
from autofit.hardware.host import read_numbers

_TOPOLOGY = "sys/class/kfd/kfd/topology/nodes"
_FRAME_BUFFER_HEAPS = (1, 2)  # public and private


def _devices(root: Path) -> list[Gpu]:
    """In ROCm's order."""
    found = []
    for node in sorted((root / _TOPOLOGY).glob("[0-9]*"), key=lambda path: int(path.name)):
        properties = read_numbers(node / "properties")
        # CPUs are nodes too, and a container or a SLURM job sees nodes whose device it may not open.
        device = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
        if not properties.get("simd_count") or not os.access(device, os.R_OK | os.W_OK):
            continue
        banks = map(read_numbers, node.glob("mem_banks/*/properties"))
        total = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _FRAME_BUFFER_HEAPS)
        # The number of SIMDs tells a partition from the whole card.
        name = f"AMD {properties.get('device_id', 0):#06x} with {properties['simd_count']} SIMDs"
        found.append(Gpu(f"GPU-{properties.get('unique_id', 0):016x}", name, total, used_bytes=0))
    return found


def visible(environment: Mapping[str, str], root: Path = Path("/")) -> list[str]:
    """The kind and size of each. HIP chooses among those that ROCr has left, and takes CUDA's variable for its own."""
    devices = select(_devices(root), environment.get("ROCR_VISIBLE_DEVICES"))
    for_hip = environment.get("HIP_VISIBLE_DEVICES", environment.get("CUDA_VISIBLE_DEVICES"))
    return [f"{gpu.name} {size(gpu.total_bytes)}" for gpu in select(devices, for_hip)]


def is_rocm(torch_version: str) -> bool:
    """AMD's containers and conda have builds whose version does not say so, hence the look at torch's files."""
    if "rocm" in torch_version:
        return True
    torch = importlib.util.find_spec("torch")
    return bool(torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_hip.so").exists())
