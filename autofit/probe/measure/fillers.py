"""Lets a launch that accumulates measure a setting that accumulates less, or not at all.

The loop takes as many batches for each update as it was launched with. Those that the setting would not have are
fillers: one short sample, whose time is taken off again.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..loops.base import Batch
from ..same_training.samples import copied, short_tokens, shortened
from .feed import Feed

if TYPE_CHECKING:
    from .stepper import Stepper


class Window:
    """Which of the batches in an update of the current setting are real."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        size = stepper.window
        wanted = stepper.current.accumulation or size
        self.is_real = [True] * size
        # Without accumulation no gradient is alive during the forward pass. DeepSpeed keeps its own, so the real
        # batch goes first. Elsewhere it goes last, where DDP reduces beside the backward pass, and they are dropped.
        self._drops_gradients = False
        if wanted < size and len(stepper.settings) > 1 and isinstance(stepper.feed, Feed):
            self._drops_gradients = wanted == 1 and stepper.loop.engine is None
            first = 0 if self._drops_gradients else max(wanted - 1, 1)
            self.is_real = [at < first or at >= first + size - wanted for at in range(size)]

    @property
    def has_fillers(self) -> bool:
        return not all(self.is_real)

    def filled(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if not self.has_fillers:
            return batches
        filler = self._filler()
        return (next(batches) if is_real else copied(filler) for is_real in itertools.cycle(self.is_real))

    def _filler(self) -> Batch:
        feed = self._stepper.feed
        assert isinstance(feed, Feed)
        dynamo = sys.modules.get("torch._dynamo.utils")
        is_compiled = dynamo and dynamo.counters["stats"]["unique_graphs"]  # another length would be compiled anew
        sample = feed.rows[feed.shortest]
        if feed.session.config.shrinks_check and not is_compiled:
            sample = shortened(sample, short_tokens(feed.session)) or sample
        return feed.collate([copied(sample)])

    @contextlib.contextmanager
    def of_one_update(self) -> Iterator[None]:
        """Chains itself before any other listener to the backward passes."""
        session = self._stepper.session
        listener = session.after_backward
        positions = itertools.cycle(self.is_real)

        def after_backward() -> None:
            if not next(positions) and self._drops_gradients:
                for model in self._stepper.loop.state().models:
                    model.zero_grad(set_to_none=True)
            if listener:
                listener()

        session.after_backward = after_backward
        yield
        session.after_backward = listener
