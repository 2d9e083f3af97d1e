"""What the engine keeps on the host: nothing, the optimizer's state, or the weights too."""

from ..loops.base import TrainingLoop
from . import sharding


def read(loop: TrainingLoop) -> str:
    return sharding.layout(loop).offload
