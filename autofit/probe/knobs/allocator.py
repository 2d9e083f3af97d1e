"""Whether the CUDA allocator's segments are expandable."""

import torch

from ..loops.base import TrainingLoop


def read(loop: TrainingLoop) -> str | None:
    if loop.session.meter.device.type != "cuda":
        return None
    if torch.cuda.get_allocator_backend() != "native":  # cudaMallocAsync has no segments, and refuses a snapshot
        return "default"
    segments = torch.cuda.memory_snapshot()
    if not segments:
        return None
    return "expandable" if any(segment.get("is_expandable") for segment in segments) else "default"
