"""The clock on one update, and on a block of them."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator

from .. import ranks
from ..events import StepTiming
from ..loops.base import Batch
from ..session import Session
from . import sample_sizes, shapes, typical_updates
from .stepper import Stepper, Steps


class TimedStep:
    """An iterator that passes batches on, and notes when each backward pass ends. It never waits for the device."""

    def __init__(self, session: Session, batches: Iterator[Batch]) -> None:
        self.new_shapes = 0  # the most that any rank met in it
        self._meter = session.meter
        self._batches = batches
        self._tokens = self._count = 0
        self._fetch_seconds = [0.0]
        self._retries_before, _ = self._meter.strain()
        self._marks = [self._meter.mark()]
        session.after_backward = self._after_backward

    def _after_backward(self, *_: object) -> None:
        self._marks.append(self._meter.mark())
        self._fetch_seconds.append(0.0)

    def __iter__(self) -> TimedStep:
        return self

    def __next__(self) -> Batch:
        start = time.perf_counter()
        batch = next(self._batches)
        self._fetch_seconds[-1] += time.perf_counter() - start
        self._tokens += sample_sizes.real_tokens(batch)
        self._count += 1
        return batch

    def finish(self) -> None:
        self._marks.append(self._meter.mark())
        self._retries_after, self._allocated_bytes = self._meter.strain()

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
        self._stepper = stepper
        self._session = stepper.session
        self._batches = batches
        self._warm_up = warm_up
        self._steps: list[TimedStep] = []

    def run(self, count: int) -> Steps:
        if count < 1:
            return
        steps = []
        totals = [len(self._stepper.shapes_met)]
        for _ in range(count):
            steps.append(TimedStep(self._session, self._batches))
            yield from self._stepper.step(steps[-1])
            steps[-1].finish()
            totals.append(len(self._stepper.shapes_met))
        self._session.after_backward = None
        new_shapes = ranks.largest(self._session, *(after - before for before, after in itertools.pairwise(totals)))
        for step, number in zip(steps, new_shapes, strict=True):
            step.new_shapes = int(number)
        self._steps += steps

    @property
    def met_new_shapes(self) -> bool:
        return any(step.new_shapes for step in self._steps)

    def _after_warm_up(self) -> dict[int, TimedStep]:
        return dict(enumerate(self._steps[self._warm_up :], self._warm_up))

    def steady(self) -> dict[int, TimedStep]:
        """By their position in the block."""
        return {position: step for position, step in self._after_warm_up().items() if not step.new_shapes}

    def usual_seconds(self) -> float:
        """The same on every rank."""
        return ranks.largest(self._session, statistics.median(step.seconds for step in self.timings()))[0]

    def new_shape_seconds(self) -> float | None:
        cold = [(step.working_seconds(), step.new_shapes) for step in self._steps if step.new_shapes]
        return shapes.cost_seconds(cold, [step.working_seconds() for step in self.steady().values()])

    def timings(self, loads: tuple[float, float] | None = None) -> list[StepTiming]:
        timings = {position: step.timing() for position, step in (self.steady() or self._after_warm_up()).items()}
        return typical_updates.at_mean_load(timings, loads) if loads else list(timings.values())
