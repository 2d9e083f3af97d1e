"""The processes that load data for each rank."""

from ..loops.base import TrainingLoop


def read(loop: TrainingLoop) -> int:
    return int(loop.loader.num_workers)
