"""How many updates of each setting are timed, and in which order."""

from __future__ import annotations

import math
import time

from .. import events, ranks
from . import close_calls, shapes
from .stepper import Stepper, Steps
from .timing import Block

BLOCK_SECONDS = 0.4  # of one setting's turn in a sweep
ALONE_SECONDS = 4.0  # of a setting that is measured alone
MOST_STEPS = 60
LONG_STEP_SECONDS = 3.0  # steps this long are too dear to discard, and steady enough not to repeat
PLANNING_SECONDS = 0.25  # a worst step that took this much more than its size explains has met a new shape
MOST_ROUNDS = 12
TURNS_SHARE = 0.5  # the most that further rounds may add to the launch's time


class SpeedTest:
    """Times the settings that fit. Its dicts are by the setting's index."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._session = stepper.session
        self._is_alone = len(stepper.settings) == 1
        self._expected_seconds: dict[int, float] = {}  # of an update
        self._sample_seconds: dict[int, list[float]] = {}  # of each timed update

    def add(self, index: int, worst_step_seconds: float) -> None:
        self._expected_seconds[index] = worst_step_seconds
        self._sample_seconds[index] = []

    def take_turns(self) -> Steps:
        """In turns, so that a machine that slows down for a while slows all settings."""
        for index, seconds in self._sample_seconds.items():
            if not seconds:
                yield from self.time(index)
        started = time.monotonic()
        for turn in range(MOST_ROUNDS):
            undecided = close_calls.undecided(self._sample_seconds)
            (spent,) = ranks.largest(self._session, (time.monotonic() - started) / (started - self._session.started))
            if not undecided or self._stepper.is_hurried():
                return
            if spent > TURNS_SHARE or self._stepper.updates_left < 4 * len(undecided):
                return
            for index in sorted(undecided, reverse=turn % 2 == 0):
                yield from self.time(index)

    def _steps_to_time(self, index: int, fewest: int = 1) -> int:
        seconds = max(self._expected_seconds[index], 1e-4)
        usual_fewest = 3 if self._is_alone else 2
        if seconds > LONG_STEP_SECONDS:
            usual_fewest -= 1
        block_seconds = ALONE_SECONDS if self._is_alone else BLOCK_SECONDS
        count = min(MOST_STEPS, max(fewest, usual_fewest, math.ceil(block_seconds / seconds)))
        spare = self._stepper.updates_left - 2  # the loop must come back for a batch after the last timed step
        if not self._is_alone:
            spare /= 2 * len(self._stepper.settings)  # other settings need their turns
        return int(max(min(count, spare), 1))

    def time(self, index: int) -> Steps:
        stepper = self._stepper
        feed = stepper.feed
        stepper.switch(index)
        stepper.enter("timing")
        selection = feed.select(stepper.micro_batch, stepper.window, self._steps_to_time(index))
        is_short = self._expected_seconds[index] < LONG_STEP_SECONDS
        fewest = 1
        if selection.loads:  # two updates take turns, and it takes two of each to show a spread
            fewest = 4 if is_short else 2
        count = self._steps_to_time(index, fewest)
        # Workers and streams take a while to start, and ZeRO-3 learns the order of its gathers anew.
        starts_slowly = feed.streams or feed.loader.base.num_workers > 0 or stepper.loop.engine is not None
        warm_up = int(starts_slowly or is_short)
        block = Block(stepper, feed.load(selection), warm_up)
        yield from block.run(warm_up + count)
        # The worst step had a new shape too, so it may have been far slower than these.
        usual_seconds = block.usual_seconds()
        if self._expected_seconds[index] > 2 * usual_seconds + PLANNING_SECONDS:
            self._expected_seconds[index] = usual_seconds
            count = max(count, self._steps_to_time(index))
        # The batches come round again, so those that had a new shape can now be timed.
        yield from block.run(int(min(count - len(block.steady()), stepper.updates_left - 2)))
        if self._is_alone:
            self._report_new_shapes(block)
        self._report(index, block.timings(selection.loads))
        if self._is_alone and not self._session.meter.slows_steps:
            if self._session.meter.tries_workspaces() and block.met_new_shapes:
                stepper.memory.read("step")  # which starts the next reading without the benchmark's workspace
            else:
                stepper.memory.measure("step")

    def _report_new_shapes(self, block: Block) -> None:
        if not block.steady():
            self._session.emit_once(events.NewShapes(never_repeat=True))
        elif seconds := block.new_shape_seconds():
            in_epoch = self._stepper.feed.shapes_in_epoch(self._stepper.micro_batch)
            self._session.emit_once(events.NewShapes(seconds=seconds, count=in_epoch, cause=shapes.likely_cause()))

    def _report(self, index: int, steps: list[events.StepTiming]) -> None:
        stepper = self._stepper
        micro_batch = stepper.micro_batch
        self._session.emit(events.Timing(setting=index, micro_batch=micro_batch, steps=steps, cap=stepper.memory.cap))
        window = stepper.settings[index].accumulation or stepper.window
        whole = (step.seconds + (window - step.batches) * step.batch_seconds for step in steps)
        self._sample_seconds[index] += ranks.largest(self._session, *(each / window / micro_batch for each in whole))
