"""What stands in for `Samples` when the script feeds itself.

Its batches are drawn within `fixed_randomness.alike()`, so a sampler that uses torch gives one sample throughout. Any
other is compared only if it gives each update the same samples under both splits, which the digest tells.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from .. import ranks
from ..loops.base import Batch
from ..measure import sample_sizes
from ..measure.own_feed import OwnFeed


class OwnSamples:
    """The script's own batches during the loop check."""

    is_short = False
    unevenness = 0.0

    def __init__(self, feed: OwnFeed) -> None:
        self._feed = feed
        self._checksum = 0  # of the samples of the last update, in any order

    def lead_batches(self, size: int) -> Iterator[Batch]:
        """For the updates that only show the loop's course, which must fit where the job does not."""
        while True:
            self._feed.is_thin = size < self._feed.micro_batch
            yield self._feed.inputs

    def batches(self, size: int) -> Iterator[Batch]:
        self._checksum = 0
        while True:
            self._checksum += _checksum(self._feed.inputs)
            yield self._feed.inputs

    def digest(self) -> str:
        """Over all ranks, since a reader that strides through a file deals its samples out otherwise in each split."""
        return f"{ranks.total(self._feed.session, self._checksum):x}"


def _checksum(inputs: Batch) -> int:
    first = next(tensor for tensor in sample_sizes.tensors(inputs) if tensor.dim())
    rows = first.detach().reshape(len(first), -1)[:, :256].tolist()
    return sum(zlib.crc32(repr(row).encode()) for row in rows)
