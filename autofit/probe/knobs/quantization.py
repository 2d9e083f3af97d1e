"""The width of the weights that bitsandbytes has quantized."""

from ..loops.base import TrainingLoop


def read(loop: TrainingLoop) -> str:
    classes = {type(module).__name__ for module in loop.model.modules()}
    if "Linear4bit" in classes:
        return "4bit"
    return "8bit" if "Linear8bitLt" in classes else "none"
