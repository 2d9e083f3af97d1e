"""What stands in for a `Feed` when the script feeds itself: each batch is whatever its model is being called with."""

from __future__ import annotations

from collections.abc import Iterator

from .. import events
from ..loops.base import Batch
from ..session import Session
from . import sample_sizes


class OwnFeed:
    """The worst batch is then only the largest that comes, and the micro-batch is the one that the job has."""

    starts_slowly = False
    padding = "usual"

    def __init__(self, session: Session, inputs: Batch, micro_batch: int) -> None:
        self.session = session
        self.inputs = inputs  # of the call that is under way
        self.micro_batch = micro_batch
        self.is_thin = False  # the model is to get only the first sample of this batch

    def describe(self) -> events.Data:
        return events.Data(rows=None, scanned=self.micro_batch, whole=False, longest=sample_sizes.width(self.inputs))

    def begin(self) -> None: ...

    def to_device(self, batch: Batch) -> Batch:
        return batch

    def worst(self, micro_batch: int, accumulation: int | None = None) -> Iterator[Batch]:
        while True:
            yield self.inputs

    uniform = worst

    def typical(
        self, micro_batch: int, window: int, steps: int, accumulation: int | None = None
    ) -> tuple[Iterator[Batch], None]:
        return self.worst(micro_batch), None

    def is_random(self) -> bool:
        return True

    def epoch_batches(self) -> int | None:
        return None

    def shapes_in_epoch(self, micro_batch: int) -> int:
        return 0
