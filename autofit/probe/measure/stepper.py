"""Makes the job's own loop take one update.

A method that takes steps is a generator of batches. The loop consumes them, and the method goes on when the loop asks
for the next batch, by which time the update before it is finished.
"""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field

from .. import events, ranks
from ..knobs import checkpointing
from ..loops.base import Batch, TrainingLoop
from .feed import Feed
from .new_shapes import shape_of
from .own_feed import OwnFeed

Steps = Generator[Batch, None, None]

LONGEST_WINDOW = 4096


@dataclass(kw_only=True)
class Setting:
    """One point of the sweep, and what the trial has learned about it so far."""

    index: int
    micro_batch: int
    checkpointing: bool | None
    every: int = 1  # with checkpointing, one layer in so many has it
    accumulation: int | None = None  # to extrapolate to; the launch may run a shorter one
    fits: bool = False
    needed_share: float = 0.0  # of the budget, in the last reading
    has_overflowed: bool = False  # the cache alone went over the budget, after the worst step had fitted
    cap: float | None = None  # the share of the card that holds its cache within the budget
    training_cap: float | None = None  # the same, if the training can be given it too
    runs_uncapped: bool = False  # the trial has lifted the cap, since the training will have none
    expected_seconds: float = 0.0  # of an update
    sample_seconds: list[float] = field(default_factory=list)  # of each timed update

    @property
    def recomputed_share(self) -> float:
        return 1 / self.every if self.checkpointing else 0.0


class Stepper:
    """Feeds updates under one of the sweep's settings at a time. The first setting is the job as it was launched."""

    def __init__(self, loop: TrainingLoop, feed: Feed | OwnFeed, first: Setting) -> None:
        self.loop = loop
        self.session = loop.session
        self.feed = feed
        self.settings = [first]
        for index, point in enumerate(self.session.config.settings):
            if index > 0:
                size = point.micro_batch or 1
                setting = Setting(index=index, micro_batch=size, checkpointing=point.checkpointing, every=point.every)
                self.settings.append(setting)
            self.settings[index].accumulation = point.accumulation
        self.current = first
        self.window = 1  # batches in an update
        self.total_updates = math.inf  # of the whole training, once the loop has shown it
        self.updates_left = math.inf  # before a script's own loop ends by itself
        self.shapes_met: set[Hashable] = set()
        self.switchable = checkpointing.switched_on(loop.model)
        self._layers = checkpointing.layers(loop.model) if self.switchable else []
        self._has_input_hook = hasattr(loop.model, "_require_grads_hook")

    def enter(self, phase: events.PhaseName) -> None:
        self.session.emit(events.Phase(phase=phase, setting=self.current.index, micro_batch=self.current.micro_batch))

    def is_hurried(self) -> bool:
        deadline = self.session.config.hurry_after
        return deadline is not None and ranks.largest(self.session, time.time() - deadline)[0] > 0

    def switch(self, setting: Setting) -> None:
        before = self.current
        self.current = setting
        self.session.meter.hold_cache(None if setting.runs_uncapped else setting.cap)
        wanted = bool(setting.checkpointing)
        if setting.recomputed_share == before.recomputed_share:
            return
        for module in self.switchable:
            module.gradient_checkpointing = wanted
        if before.every > 1 or setting.every > 1 or self.settings[0].every > 1:
            for index, layer in enumerate(self._layers):
                layer.gradient_checkpointing = wanted and index % setting.every == 0
        if wanted == bool(before.checkpointing):
            return
        # Checkpointing makes the embeddings' output need a gradient, which costs a LoRA job memory and time.
        if self._has_input_hook and wanted:
            self.loop.model.enable_input_require_grads()
        elif self._has_input_hook:
            self.loop.model.disable_input_require_grads()

    def note_recomputing(self) -> None:
        """A model that calls torch's checkpoint itself shows that only in a backward pass."""
        if not self.current.checkpointing:
            self.current.checkpointing = True
            self.session.emit_once(events.KnobsInForce(knobs={"checkpointing": checkpointing.called_by_model()}))

    def step(self, batches: Iterator[Batch]) -> Generator[Batch, None, int]:
        """Feeds one update, and gives the number of batches that it took."""
        session = self.session
        count = 0
        updates = self.loop.updates()
        if session.before_step:
            session.before_step()
        while self.loop.updates() == updates:
            if count == LONGEST_WINDOW:
                session.give_up(f"no optimizer step followed {count} batches")
            session.heartbeat.progress += 1
            session.has_generated = False
            yield self._hand_over(next(batches))  # without a name, which would keep the batch alive
            count += 1
        self.updates_left -= 1
        return count

    def paced_step(self, batches: Iterator[Batch]) -> Generator[Batch, None, float]:
        """Feeds one update, and gives the seconds that the slowest rank took."""
        meter = self.session.meter
        start = meter.mark()
        self.window = yield from self.step(batches)
        (seconds,) = ranks.largest(self.session, meter.seconds(start, meter.mark()))
        self.session.emit(events.Pace(seconds=seconds, micro_batch=self.current.micro_batch))
        return seconds

    def _hand_over(self, batch: Batch) -> Batch:
        self.shapes_met.add((self.current.index, shape_of(batch)))
        return self.feed.to_device(batch)
