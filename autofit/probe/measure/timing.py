"""The clock on one update, and on a block of them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

from .. import ranks
from ..events import StepTiming
from ..loops.base import Batch
from . import sample_sizes, typical_updates
from .stepper import Stepper, Steps


class TimedStep:
    """One update, with a mark at the end of each backward pass. It never waits for the device."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._meter = stepper.session.meter
        self._tokens = 0
        self._fetch_seconds = [0.0]

    def run(self, batches: Iterator[Batch]) -> Steps:
        stepper = self._stepper
        shapes_before = len(stepper.shapes_met)
        self._retries_before, _ = self._meter.strain()
        self._marks = [self._meter.mark()]
        stepper.session.after_backward = self._after_backward
        self._count = yield from stepper.step(self._fetch(batches) for _ in itertools.count())
        stepper.session.after_backward = None
        self._marks.append(self._meter.mark())
        self._retries_after, self._allocated_bytes = self._meter.strain()
        self.new_shapes = len(stepper.shapes_met) - shapes_before

    def _after_backward(self, *_: object) -> None:
        self._marks.append(self._meter.mark())
        self._fetch_seconds.append(0.0)

    def _fetch(self, batches: Iterator[Batch]) -> Batch:
        start = time.perf_counter()
        batch = next(batches)
        self._fetch_seconds[-1] += time.perf_counter() - start
        self._tokens += sample_sizes.real_tokens(batch)
        return batch

    def working_seconds(self) -> float:
        """Without the wait for batches."""
        return self._meter.seconds(self._marks[0], self._marks[-1]) - sum(self._fetch_seconds)

    def timing(self) -> StepTiming:
        marks = self._marks
        seconds = self._meter.seconds(marks[0], marks[-1])
        # What one more batch in the window would cost: neither the first, which allocates, nor the last, which syncs.
        middle = 1 if len(marks) > 4 else 0
        batch_seconds = self._meter.seconds(marks[middle], marks[middle + 1]) - self._fetch_seconds[middle]
        return StepTiming(
            seconds=seconds,
            batch_seconds=max(batch_seconds, 0) + sum(self._fetch_seconds) / self._count,
            batches=self._count,
            tokens=self._tokens,
            retries=self._retries_after - self._retries_before,
            allocated_bytes=self._allocated_bytes,
        )


class Block:
    """Timed updates of one setting. Only those that meet no new shape, after the warm-up, give the speed."""

    def __init__(self, stepper: Stepper, batches: Iterator[Batch], warm_up: int) -> None:
        self.steps: list[TimedStep] = []
        self._stepper = stepper
        self._batches = batches
        self._warm_up = warm_up

    def run(self, count: int) -> Steps:
        if count < 1:
            return
        for _ in range(count):
            self.steps.append(TimedStep(self._stepper))
            yield from self.steps[-1].run(self._batches)
        most = ranks.largest(self._stepper.session, *(step.new_shapes for step in self.steps))
        for step, number in zip(self.steps, most, strict=True):
            step.new_shapes = int(number)  # one rank's new shape holds up all of them

    def _after_warm_up(self) -> dict[int, TimedStep]:
        return dict(enumerate(self.steps[self._warm_up :], self._warm_up))

    def steady(self) -> dict[int, TimedStep]:
        """By their position in the block."""
        return {position: step for position, step in self._after_warm_up().items() if not step.new_shapes}

    def timings(self, loads: typical_updates.Loads | None = None) -> list[StepTiming]:
        timings = {position: step.timing() for position, step in (self.steady() or self._after_warm_up()).items()}
        return typical_updates.at_mean_load(timings, loads) if loads else list(timings.values())
