"""The attention that transformers chose when it loaded the model."""

from ..loops.base import TrainingLoop
from ..patching import lookup


def read(loop: TrainingLoop) -> str | None:
    name = lookup(loop.model, "config._attn_implementation")
    if not isinstance(name, str):
        return None
    return "flash" if "flash" in name else name
