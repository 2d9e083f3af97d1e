"""The width of the weights that bitsandbytes has quantized."""

import torch

from ..loops.base import TrainingLoop


def read(loop: TrainingLoop) -> str:
    return of_model(loop.model)


def of_model(model: torch.nn.Module) -> str:
    classes = {type(module).__name__ for module in model.modules()}
    if "Linear4bit" in classes:
        return "4bit"
    return "8bit" if "Linear8bitLt" in classes else "none"
