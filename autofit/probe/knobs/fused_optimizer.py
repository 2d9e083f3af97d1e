"""Whether torch's AdamW is the fused one. Any other optimizer has no such choice."""

import torch

from ..loops.base import TrainingLoop


def read(loop: TrainingLoop) -> str | None:
    optimizer = next(iter(loop.state().optimizers), None)
    while optimizer is not None and hasattr(optimizer, "optimizer"):  # accelerate's and DeepSpeed's wrappers
        optimizer = optimizer.optimizer
    if optimizer is None or type(optimizer) is not torch.optim.AdamW:
        return None
    return "on" if optimizer.defaults.get("fused") else "off"
