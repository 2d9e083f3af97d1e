"""How much of its optimizer ZeRO-3 offloads, where it offloads any."""

from ..loops.base import TrainingLoop
from ..patching import lookup


def read(loop: TrainingLoop) -> int:
    ratio = lookup(loop.engine, "optimizer.partial_offload")
    return 100 if ratio is None or not lookup(loop.engine, "optimizer.offload_optimizer") else round(100 * ratio)
