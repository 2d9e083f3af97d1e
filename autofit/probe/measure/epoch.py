"""An epoch as the job's sampler would deal it out under any split, and how much work each of its updates is."""

from __future__ import annotations

import array
import functools
import hashlib
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import ranks
from ..patching import lookup
from . import sample_sizes
from .sample_sizes import UNSCANNED
from .typical_updates import Update

if TYPE_CHECKING:
    from .feed import Feed

ORDER_ROWS = 100_000
STEPS_DRAWN = 200
PADDING_SAMPLES = 8  # of different lengths, which show how the collator pads
DIGESTED_ROWS = 256
_EVEN_WIDTHS = 8  # of the hidden size: at this length, attention takes about as long as the rest of a transformer


class Epoch:
    """The order of one feed's samples."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._world = ranks.data_ranks(feed.session)
        hidden = lookup(feed.session.model, "config.hidden_size")
        self._even_width = _EVEN_WIDTHS * hidden if isinstance(hidden, int) else math.inf
        self.waits_in_each_batch = False  # the ranks meet in every micro-batch, and not only in an update's last

    def _drawn(self) -> Iterator[int]:
        feed = self._feed
        return feed.rebalancer.order() if feed.rebalancer else itertools.chain.from_iterable(feed.loader.sampler)

    def digests(self) -> tuple[str, ...]:
        """Of how the first two epochs begin. Only for samplers that draw from a seed and change nothing as they do."""
        feed = self._feed
        if not (feed.rebalancer or type(lookup(feed.loader.sampler, "sampler")).__name__ == "SeedableRandomSampler"):
            return ()
        found = {}
        for epoch in (1, 0):  # which leaves the loader at the first
            feed.loader.given.set_epoch(epoch)
            first = list(itertools.islice(self._drawn(), min(DIGESTED_ROWS, len(feed.rows) // 2)))
            found[epoch] = hashlib.sha256(repr(first).encode()).hexdigest()[:16]
        return found[0], found[1]

    @functools.cached_property
    def _order(self) -> list[int]:
        """The beginning of an epoch as the job's sampler orders it, which may group samples by length."""
        feed = self._feed
        if feed.streams or feed.packs:
            return list(feed.scanned)
        order: list[int] = []
        if ranks.rank() == 0:
            indices = itertools.islice(self._drawn(), ORDER_ROWS)
            order = [index for index in indices if isinstance(index, int) and feed.sizes[index] != UNSCANNED]
        return list(ranks.from_first(feed.session, array.array("q", order))) or list(feed.scanned[:ORDER_ROWS])

    def _dealt(self, micro_batch: int, accumulation: int) -> list[list[list[int]]]:
        """Some of the updates, each with the batches of all ranks in turn."""
        order = self._order
        span = micro_batch * accumulation * self._world
        starts = list(range(0, max(len(order) - span, 0) + 1, span))
        updates = []
        for start in random.Random(0).sample(starts, min(len(starts), STEPS_DRAWN)):
            rows = [order[(start + offset) % len(order)] for offset in range(span)]
            if self._feed.rebalancer:
                updates.append(self._feed.rebalancer.deal(rows, accumulation))
            else:
                updates.append([rows[first : first + micro_batch] for first in range(0, span, micro_batch)])
        return updates

    def _work(self, batch: list[int]) -> float:
        """In tokens, with attention's share, which grows with the length."""
        sizes = [self._feed.sizes[index] for index in batch]
        if not self._feed.flattens:
            sizes = [self._width(max(sizes))] * len(batch)
        return sum(size * (1 + size / self._even_width) for size in sizes)

    def _update(self, batches: list[list[int]]) -> Update:
        """Its load and its tokens are those of one batch on average."""
        by_rank = [list(map(self._work, batches[rank :: self._world])) for rank in range(self._world)]
        slowest = sum(map(max, zip(*by_rank, strict=True))) if self.waits_in_each_batch else max(map(sum, by_rank))
        shapes = frozenset((at % self._world, self._shape(batch)) for at, batch in enumerate(batches))
        tokens = sum(self._feed.sizes[index] for batch in batches for index in batch)
        return Update(batches=batches, shapes=shapes, load=slowest / len(by_rank[0]), tokens=tokens / len(batches))

    def updates(self, micro_batch: int, accumulation: int, by_batch: bool) -> list[Update]:
        """`by_batch`: single batches, the same on every rank, each held against a mean batch of the slowest rank."""
        whole = list(map(self._update, self._dealt(micro_batch, accumulation)))
        load = max(statistics.fmean(update.load for update in whole), 1)
        tokens = max(statistics.fmean(update.tokens for update in whole), 1)
        drawn = whole
        if by_batch:
            batches = itertools.islice((batch for update in whole for batch in update.batches), 2 * STEPS_DRAWN)
            drawn = [self._update([batch] * self._world) for batch in batches]
        return [replace(update, load=update.load / load, tokens=update.tokens / tokens) for update in drawn]

    @functools.cached_property
    def _widths(self) -> dict[int, int]:
        """What the collator makes of a few lengths."""
        feed = self._feed
        by_size = {feed.sizes[index]: index for index in feed.scanned[:ORDER_ROWS]}
        sizes = sorted(by_size, reverse=True)[:: math.ceil(len(by_size) / PADDING_SAMPLES)]
        return {size: sample_sizes.width(feed.batch([by_size[size]])) for size in sizes}

    @functools.cached_property
    def _width(self) -> Callable[[int], int]:
        """What the collator makes of a length, where it only cuts it and pads it to a multiple."""
        widths = self._widths
        is_padded = any(width > size for size, width in widths.items())
        multiple = math.gcd(*widths.values()) if is_padded else 1
        widest = max(widths.values())

        def width(size: int) -> int:
            return min(math.ceil(size / multiple) * multiple, widest)

        return width if all(width(size) == seen for size, seen in widths.items()) else int

    def is_padded(self, index: int) -> bool:
        """Even in a batch of its own."""
        return self._width(self._feed.sizes[index]) > self._feed.sizes[index]

    def width_multiple(self) -> int:
        """The largest number that divides the width of every batch."""
        feed = self._feed
        if any(width > size for size, width in self._widths.items()):
            ends = (pick(feed.scanned, key=feed.sizes.__getitem__) for pick in (min, max))
            return math.gcd(*self._widths.values(), *(sample_sizes.width(feed.batch([index])) for index in ends))
        return math.gcd(*{self._width(feed.sizes[index]) for index in feed.scanned})

    def _shape(self, batch: list[int]) -> tuple[int, ...]:
        """Its rows, the width of its inputs, and that of its targets if they have their own."""
        feed = self._feed
        sizes = [feed.sizes[index] for index in batch]
        if feed.flattens:
            return 1, sum(sizes)
        targets = max(feed.target_sizes[index] for index in batch) if feed.target_sizes else 0
        return len(batch), self._width(max(sizes)), targets

    def count_shapes(self, micro_batch: int) -> int:
        """About how many a rank meets."""
        starts = range(0, len(self._order), micro_batch * self._world)
        return len({self._shape(self._order[start : start + micro_batch]) for start in starts})
