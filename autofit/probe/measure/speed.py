"""Times updates: the clock on each, how many of them a setting gets, and the order in which settings take turns."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

from .. import events, ranks
from ..loops.base import Batch
from . import batch_form, close_calls, data_wait, memory, new_shapes, sample_sizes, typical_updates
from .feed import Feed
from .fillers import Window
from .stepper import Setting, Stepper, Steps

BLOCK_SECONDS = 0.4  # of one setting's turn in a sweep
ALONE_SECONDS = 4.0  # of a setting that is measured alone
MOST_STEPS = 60
MOST_OWN_STEPS = 20  # of a script that feeds itself, whose data may run out
LONG_STEP_SECONDS = 3.0  # steps this long are too dear to discard, and steady enough not to repeat
PLANNING_SECONDS = 0.25  # a worst step that took this much more than its size explains has met a new shape
MOST_ROUNDS = 12
TURNS_SHARE = 0.5  # the most that further rounds may add to the launch's time


class TimedStep:
    """One update, with a mark at the end of each backward pass. It never waits for the device."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._meter = stepper.session.meter
        self._window = Window(stepper)
        self._tokens: list[int] = []
        self._flops: list[float] = []
        self._fetch_seconds = [0.0]
        self._fetch_marks: list[tuple[Any, Any]] = []

    def run(self, batches: Iterator[Batch]) -> Steps:
        stepper = self._stepper
        shapes_before = len(stepper.shapes_met)
        saves_before = stepper.session.saves
        self._retries_before, _ = self._meter.strain()
        self._marks = [self._meter.mark()]
        stepper.session.after_backward = self._after_backward
        with self._window.of_one_update():
            self._count = yield from stepper.step(self._fetch(batches) for _ in itertools.count())
        stepper.session.after_backward = None
        self._marks.append(self._meter.mark())
        self._retries_after, self._allocated_bytes = self._meter.strain()
        self.new_shapes = len(stepper.shapes_met) - shapes_before
        self.has_saved = stepper.session.saves > saves_before

    def _after_backward(self) -> None:
        self._marks.append(self._meter.mark())
        self._fetch_seconds.append(0.0)

    def _fetch(self, batches: Iterator[Batch]) -> Batch:
        before = self._meter.mark()
        start = time.perf_counter()
        batch = next(batches)
        self._fetch_seconds[-1] += time.perf_counter() - start
        self._fetch_marks.append((before, self._meter.mark()))
        self._tokens.append(sample_sizes.real_tokens(batch))
        arithmetic = self._stepper.session.arithmetic
        self._flops.append(arithmetic.of_samples(batch_form.sample_lengths(batch) or ()) if arithmetic else 0.0)
        return batch

    def _starved_seconds(self) -> float | None:
        """By the device's clock: a fetch costs nothing while a GPU still has work in its queue."""
        if not isinstance(self._stepper.feed, Feed):  # the script makes its batches where the probe cannot see it
            return None
        return sum(self._meter.seconds(*marks) for marks in self._fetch_marks)

    def waiting_seconds(self) -> float:
        return sum(self._fetch_seconds)

    def working_seconds(self) -> float:
        """Without the wait for batches."""
        return self._meter.seconds(self._marks[0], self._marks[-1]) - self.waiting_seconds()

    def timing(self, position: int) -> events.StepTiming:
        marks = self._marks
        seconds = self._meter.seconds(marks[0], marks[-1])
        # What one more batch in the window would cost: neither the first, which allocates, nor the last, which syncs.
        # Where the window has fillers, that is one of them.
        middle = 1 if len(marks) > 4 else 0
        batch_seconds = max(self._meter.seconds(marks[middle], marks[middle + 1]) - self._fetch_seconds[middle], 0)
        if not self._window.has_fillers:
            batch_seconds += self.waiting_seconds() / self._count
        real_tokens = list(itertools.compress(self._tokens, itertools.cycle(self._window.is_real)))
        real_flops = list(itertools.compress(self._flops, itertools.cycle(self._window.is_real)))
        return events.StepTiming(
            seconds=seconds,
            batch_seconds=batch_seconds,
            batches=self._count,
            tokens=statistics.fmean(real_tokens) * self._count,
            retries=self._retries_after - self._retries_before,
            allocated_bytes=self._allocated_bytes,
            flops=statistics.fmean(real_flops) * self._count if all(real_flops) else 0.0,
            starved_seconds=self._starved_seconds(),
            position=position,
        )


class Block:
    """Timed updates of one setting. The speed is from those after the warm-up with no new shape and no save."""

    def __init__(self, stepper: Stepper, batches: Iterator[Batch], warm_up: int) -> None:
        self.steps: list[TimedStep] = []
        self._stepper = stepper
        self._batches = batches
        self._warm_up = set(range(warm_up))  # positions

    def run(self, count: int) -> Steps:
        if count < 1:
            return
        for _ in range(count):
            self.steps.append(TimedStep(self._stepper))
            yield from self.steps[-1].run(self._batches)
        most = ranks.largest(self._stepper.session, *(step.new_shapes for step in self.steps))
        for step, number in zip(self.steps, most, strict=True):
            step.new_shapes = int(number)  # one rank's new shape holds up all of them
        saved = ranks.largest(self._stepper.session, *(step.has_saved for step in self.steps))
        for step, has_saved in zip(self.steps, saved, strict=True):
            step.has_saved = bool(has_saved)

    def top_up(self, count: int) -> Steps:
        """Runs on until so many steps are steady."""
        stepper = self._stepper
        missing = count - len(self.steady())
        # Reading the clock has emptied the GPU's queue, so the next fetch has no work to hide behind.
        fetches_in_line = isinstance(stepper.feed, Feed) and not stepper.feed.loader.base.num_workers
        if missing > 0 and self._warm_up and fetches_in_line and stepper.session.meter.device.type == "cuda":
            self._warm_up.add(len(self.steps))
            missing += 1
        yield from self.run(int(min(missing, stepper.updates_left - 2)))

    def _after_warm_up(self) -> dict[int, TimedStep]:
        return {position: step for position, step in enumerate(self.steps) if position not in self._warm_up}

    def steady(self) -> dict[int, TimedStep]:
        """By their position in the block."""
        steps = {position: step for position, step in self._after_warm_up().items() if not step.new_shapes}
        return {position: step for position, step in steps.items() if not step.has_saved} or steps

    def timings(self, loads: typical_updates.Loads | None = None) -> list[events.StepTiming]:
        steps = self.steady() or self._after_warm_up()
        timings = {position: step.timing(position) for position, step in steps.items()}
        return typical_updates.at_mean_load(timings, loads) if loads else list(timings.values())


def take_turns(stepper: Stepper) -> Steps:
    """Times the settings that fit in turns, so that a machine that slows down for a while slows all of them."""
    for setting in stepper.settings:
        if setting.fits and not setting.sample_seconds:
            yield from measure(stepper, setting)
    rivals = [setting for setting in stepper.settings if not _recomputes_in_vain(setting, stepper.settings)]
    started = time.monotonic()
    for turn in range(MOST_ROUNDS):
        undecided = close_calls.undecided({setting.index: setting.sample_seconds for setting in rivals})
        (spent,) = ranks.largest(stepper.session, (time.monotonic() - started) / (started - stepper.session.started))
        if not undecided or stepper.is_hurried() or spent > TURNS_SHARE or stepper.updates_left < 4 * len(undecided):
            return
        for index in sorted(undecided, reverse=turn % 2 == 0):
            yield from measure(stepper, stepper.settings[index])


def _recomputes_in_vain(setting: Setting, settings: list[Setting]) -> bool:
    """It checkpoints some layers, and the same batch fits with fewer or none, which cannot be slower."""
    same_batch = (other for other in settings if other.fits and other.micro_batch == setting.micro_batch)
    return setting.every > 1 and any(other.recomputed_share < setting.recomputed_share for other in same_batch)


def _steps_to_time(stepper: Stepper, fewest: int = 1) -> int:
    seconds = max(stepper.current.expected_seconds, 1e-4)
    usual_fewest = 3
    block_seconds = ALONE_SECONDS
    spare = stepper.updates_left - 2  # the loop must come back for a batch after the last timed step
    if len(stepper.settings) > 1:
        usual_fewest = 2
        block_seconds = BLOCK_SECONDS
        spare /= 2 * len(stepper.settings)  # other settings need their turns
    if seconds > LONG_STEP_SECONDS:
        usual_fewest -= 1
    count = max(fewest, usual_fewest, math.ceil(block_seconds / seconds))
    most = MOST_STEPS if stepper.session.fed_loader else MOST_OWN_STEPS
    return int(max(min(count, most, spare), 1))


def _in_whole_rounds(stepper: Stepper, count: int, block: Block, usual_seconds: float) -> int:
    """Workers that cannot keep up deliver one batch each at the same moment, and fewer steps would miss the wait."""
    workers = stepper.feed.loader.base.num_workers if isinstance(stepper.feed, Feed) else 0
    in_round = max(math.ceil(workers / sum(Window(stepper).is_real)), 1)
    # The first update has waited for as long as a worker takes to make its batch.
    is_behind = block.steps[0].waiting_seconds() > in_round * usual_seconds
    (steps,) = ranks.largest(stepper.session, in_round if is_behind else 1)
    return int(math.ceil(count / steps) * steps)


def measure(stepper: Stepper, setting: Setting) -> Steps:
    """Times one block of the setting's updates, and reports them."""
    session = stepper.session
    feed = stepper.feed
    size = setting.micro_batch
    stepper.switch(setting)
    stepper.enter("timing")
    window = Window(stepper)
    batches, loads = feed.typical(size, sum(window.is_real), _steps_to_time(stepper), setting.accumulation)
    is_short = setting.expected_seconds < LONG_STEP_SECONDS
    fewest = 1
    if loads:  # two updates take turns, and it takes two of each to show a spread
        fewest = 4 if is_short else 2
    count = _steps_to_time(stepper, fewest)
    # Workers and streams take a while to start, and ZeRO-3 learns the order of its gathers anew.
    starts_slowly = feed.starts_slowly or stepper.loop.engine is not None
    warm_up = int(starts_slowly or is_short)
    block = Block(stepper, window.filled(batches), warm_up)
    yield from block.run(warm_up + count)
    # The worst step had a new shape too, so it may have been far slower than these.
    (usual_seconds,) = ranks.largest(session, statistics.median(step.seconds for step in block.timings()))
    if setting.expected_seconds > 2 * usual_seconds + PLANNING_SECONDS:
        setting.expected_seconds = usual_seconds
        count = max(count, _steps_to_time(stepper))
    count = _in_whole_rounds(stepper, count, block, usual_seconds)
    # The batches come round again, so those that had a new shape can now be timed.
    yield from block.top_up(count)
    steps = block.timings(loads)
    session.emit(events.Timing(setting=setting.index, micro_batch=size, steps=steps, cap=setting.training_cap))
    count = setting.accumulation or stepper.window
    whole = [step.seconds + (count - step.batches) * step.batch_seconds for step in steps]
    if isinstance(feed, Feed) and not setting.sample_seconds and (steady := block.steady().values()):
        waits = [step.waiting_seconds() * count / sum(window.is_real) for step in steady]
        if ranks.rank() == 0 and (wait := data_wait.found(feed, waits, whole, count)):
            session.emit(wait)
    setting.sample_seconds += ranks.largest(session, *(seconds / count / size for seconds in whole))
    if len(stepper.settings) == 1:
        _report_shapes_and_memory(stepper, block)


def _report_shapes_and_memory(stepper: Stepper, block: Block) -> None:
    """A sweep's blocks are too short to show these."""
    session = stepper.session
    cold = [(step.working_seconds(), step.new_shapes) for step in block.steps if step.new_shapes]
    steady = [step.working_seconds() for step in block.steady().values()]
    if not steady:
        session.emit_once(events.NewShapes(never_repeat=True))
    elif seconds := new_shapes.cost_seconds(cold, steady):
        in_epoch = stepper.feed.shapes_in_epoch(stepper.current.micro_batch)
        session.emit_once(events.NewShapes(seconds=seconds, count=in_epoch, cause=new_shapes.likely_cause()))
    if cold and session.meter.tries_workspaces():
        memory.read(stepper, "step")  # which starts the next reading without the benchmark's workspace
    elif not session.meter.slows_steps:
        memory.measure(stepper, "step")
