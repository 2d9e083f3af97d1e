"""The attention that transformers chose when it loaded the model."""

import torch

from ..loops.base import TrainingLoop
from ..patching import lookup


def read(loop: TrainingLoop) -> str | None:
    return of_model(loop.model)


def of_model(model: torch.nn.Module) -> str | None:
    name = lookup(model, "config._attn_implementation")
    if not isinstance(name, str):
        return None
    return "flash" if "flash" in name else name
