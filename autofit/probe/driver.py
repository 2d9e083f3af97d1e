"""What a trial measures, and in which order.

Each method that takes steps is a generator of batches. The job's own loop consumes them, and the method goes on when
the loop asks for the next batch, by which time the update before it is finished.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from . import check, contest, eval_and_save, live, parsers, ranks, shapes
from .events import SweepPoint
from .feed import Feed
from .loop_check import OVERFLOW_TRIES, LoopCheck
from .memory import Memory, Peak
from .session import Session
from .timing import Block

Steps = Generator[Any, None, None]

LONGEST_WINDOW = 4096
BLOCK_SECONDS = 0.4  # of one setting's turn in a sweep
ALONE_SECONDS = 4.0  # of a setting that is measured alone
MOST_STEPS = 60
LONG_STEP_SECONDS = 3.0  # steps this long are too dear to discard, and steady enough not to repeat
PLANNING_SECONDS = 0.25  # a worst step that took this much more than its size explains has met a new shape
ROUNDS = 12  # at most
TURNS_SHARE = 0.5  # the most that they may add to the launch


class TrialDriver:
    def __init__(self, session: Session, loader: Any) -> None:
        self._session, self._loader, self._plan = session, loader, session.plan
        self._meter = session.meter
        self._window = 1
        self._current = 0
        self._updates_left = math.inf  # before a plain loop ends by itself
        self._memory = Memory(session)
        self._has_overflowed = False  # the cache alone went over the budget, after the worst step had fitted
        self._shapes = shapes.Shapes()
        self._fitting: list[int] = []
        self._sample_seconds: dict[int, list[float]] = {}
        self._guess: dict[int, float] = {}  # by setting: how long its worst step took
        self._settings = [SweepPoint()]

    def run(self) -> Steps:
        session = self._session
        self._begin()
        loaded = self._memory.read("load")
        self._memory.report(loaded)
        loads = loaded.fits
        if loads and self._plan.checks_loop:
            yield from self._check_loop()
        if loads and self._plan.settings:
            yield from self._first_update()
            yield from self._climb()
        if self._fitting and self._plan.whole_job:
            yield from self._evaluate_and_save()
        self._meter.close()
        if self._plan.timed:
            yield from self._take_turns()
        session.reads.take_stock(session.parsed)
        ranks.barrier(session)
        session.emit("done", host_bytes=session.heartbeat.peak_host_bytes())
        ranks.barrier(session)  # the launcher ends every rank as soon as one has left
        session.leave()

    def _begin(self) -> None:
        session = self._session
        if session.model is None:
            session.give_up("its model does not go through Trainer or Accelerator.prepare")
        self._phase("scan")
        self._feed = Feed(session, self._loader, self._plan.scan_cache)
        if self._feed.micro_batch is None:
            session.give_up("its data loader has no fixed batch size")
        self._switchable = live.checkpointed(session.model)
        self._has_input_hook = hasattr(session.model, "_require_grads_hook")
        knobs = live.in_force(session)
        self._checkpointing = knobs["checkpointing"] != "off"
        self._settings = list(self._plan.settings) or [SweepPoint()]
        self._settings[0] = replace(
            self._settings[0], micro_batch=self._feed.micro_batch, checkpointing=self._checkpointing
        )
        session.fact("data", **self._feed.describe())
        session.fact("live", knobs={**knobs, "micro_batch": self._feed.micro_batch})
        self._loader.begin()
        if session.trainer is None:
            parsers.lift_step_limit(session)
        session.reads.take_stock(session.parsed)
        session.overlay.training_begins()

    @property
    def _micro_batch(self) -> int:
        return self._settings[self._current].micro_batch or 1

    def _phase(self, name: str) -> None:
        self._session.emit("phase", phase=name, setting=self._current, micro_batch=self._micro_batch)

    def _step(self, batches: Iterator[Any]) -> Generator[Any, None, int]:
        """Feeds one update, and gives the number of batches that it took."""
        session, count = self._session, 0
        updates = session.updates()
        if session.before_step:
            session.before_step()
        while session.updates() == updates:
            if count == LONGEST_WINDOW:
                session.give_up(f"no optimizer step followed {count} batches")
            session.heartbeat.progress += 1
            session.generated = False
            yield self._hand_over(next(batches))
            count += 1
        self._updates_left -= 1
        return count

    def _paced_step(self, batches: Iterator[Any]) -> Steps:
        start = self._meter.mark()
        self._window = yield from self._step(batches)
        (self._seconds,) = ranks.largest(self._session, self._meter.seconds(start, self._meter.mark()))
        self._session.emit("pace", seconds=self._seconds, micro_batch=self._micro_batch)

    def _hand_over(self, batch: Any) -> Any:
        self._shapes.meet(batch, self._current)
        return self._feed.to_device(batch)

    def _check_loop(self) -> Steps:
        self._phase("loop_check")
        loop = LoopCheck(self._session, self._feed, self._step)
        yield from loop.run()
        self._updates_left = loop.updates_left
        self._meter.start_afresh()
        self._shapes = shapes.Shapes()  # torch.compile has not seen those

    def _first_update(self) -> Steps:
        """Allocates the optimizer's state, and shows how the job trains."""
        session = self._session
        self._phase("first_step")
        for _ in range(OVERFLOW_TRIES):
            update = check.FirstUpdate(session)
            with update.watching():
                yield from self._paced_step(self._feed.uniform(self._micro_batch))
            if update.stepped:
                break
        gradient = update.gradient()
        session.emit("gradient", **{**gradient, "random": gradient["random"] or self._feed.is_random()})
        session.fact(
            "training", **update.training(), learning_rate=check.learning_rate(session), stepped=update.stepped
        )
        knobs = {"optimizer": "8bit" if update.optimizer.get("state_bits") == 8 else "own"} if update.stepped else {}
        if update.recomputed and not self._checkpointing:  # the model calls torch's checkpoint itself
            knobs["checkpointing"] = "on"
            self._checkpointing, self._settings[0] = True, replace(self._settings[0], checkpointing=True)
        session.fact("live", knobs=knobs, stepped=True)

    def _switch(self, index: int) -> None:
        self._current, model = index, self._session.model
        self._memory.switch(index)
        wanted = bool(self._settings[index].checkpointing)
        if wanted == self._checkpointing:
            return
        self._checkpointing = wanted
        for module in self._switchable:
            module.gradient_checkpointing = wanted
        # Checkpointing makes the embeddings' output need a gradient, which costs a LoRA job memory and time.
        if self._has_input_hook:
            model.enable_input_require_grads() if wanted else model.disable_input_require_grads()

    def _climb(self) -> Steps:
        """Takes each setting's worst step, lightest first."""
        failed: list[SweepPoint] = []
        for index, setting in enumerate(self._settings):
            if index > 0 and (self._hurried() or self._is_out_of_reach(setting, failed)):
                continue
            self._switch(index)
            if index > 0:
                self._meter.drop_cache()
            if not (yield from self._worst_step()):
                failed.append(setting)
                continue
            self._fitting.append(index)
            self._sample_seconds[index] = []
            self._session.emit("fits", setting=index)
            self._guess[index] = self._seconds
            # At once where that is possible: the next setting may end the launch.
            if self._plan.timed and not self._meter.slows_steps:
                yield from self._time(index)

    def _worst_step(self) -> Generator[Any, None, bool]:
        self._phase("worst_step")
        if self._meter.tries_workspaces():  # cuDNN's benchmark takes the largest that there is room for, once
            yield from self._look_at_worst()
        peak = yield from self._look_at_worst()
        if peak.is_only_cache:
            self._meter.drop_cache()
            peak = yield from self._look_at_worst()
            # Blocks that another stream has used (FSDP, activation offload) are freed late, so the cache grows for as
            # long as the card has room. What such a step needs shows only when it is given less.
            keeps_growing = peak.is_only_cache and peak.is_roomy
            # A sweep's cache had other settings' blocks in it. This one was the job's own, and nothing will empty it.
            if keeps_growing or (peak.fits and self._plan.whole_job):
                return (yield from self._worst_step_under_cap())
        self._memory.report(peak)
        return peak.fits

    def _worst_step_under_cap(self) -> Generator[Any, None, bool]:
        self._memory.hold_cache()
        peak = yield from self._look_at_worst()
        self._memory.report(peak)
        if peak.fits and self._plan.whole_job and self._memory.release_unless_training_is_capped():
            yield from self._look_at_worst()
        return peak.fits

    def _look_at_worst(self) -> Generator[Any, None, Peak]:
        yield from self._paced_step(self._feed.worst(self._micro_batch))
        if self._current == 0:
            self._session.fact("live", knobs={"accumulation": self._window})
        return self._memory.read("step")

    def _measure(self, phase: str, projected_bytes: int = 0, is_final: bool = False) -> float:
        """Reports the peak since the last reading, unless a cap could mend it. Gives its share of the budget."""
        peak = self._memory.read(phase, projected_bytes)
        if peak.is_only_cache and not is_final:
            self._has_overflowed = True
        else:
            self._memory.report(peak)
        return peak.held_share

    def _evaluate_and_save(self) -> Steps:
        """With the cache that the steps have left, as the job will."""

        def forget(phase: str, *_: int) -> float:
            self._memory.read(phase)
            return math.inf

        if self._meter.tries_workspaces():
            eval_and_save.evaluate_and_save(self._session, self._loader, self._phase, forget)
        for is_final in (False, True):
            if self._has_overflowed:
                self._has_overflowed = False
                self._phase("worst_step")
                if not (yield from self._worst_step_under_cap()):
                    return
                if self._plan.timed and self._memory.cap:
                    yield from self._time(self._current)
            measure = functools.partial(self._measure, is_final=is_final)
            eval_and_save.evaluate_and_save(self._session, self._loader, self._phase, measure)
            if not self._has_overflowed:
                return

    def _is_out_of_reach(self, setting: SweepPoint, failed: list[SweepPoint]) -> bool:
        size = setting.micro_batch or 1
        if setting.checkpointing != self._settings[0].checkpointing and not self._switchable:
            return True
        if any(size >= (bad.micro_batch or 1) and (bad.checkpointing or not setting.checkpointing) for bad in failed):
            return True
        # Running out of memory would end the launch, so stop where the last two sizes point clearly past the edge.
        line = [
            (self._settings[index].micro_batch or 1, self._memory.needed_shares[index])
            for index in self._fitting
            if self._settings[index].checkpointing == setting.checkpointing
        ]
        if len(line) < 2:
            return False
        (small, low), (large, high) = line[-2:]
        return high + (high - low) * (size - large) / (large - small) > 1.02

    def _hurried(self) -> bool:
        deadline = self._plan.hurry_after
        return deadline is not None and ranks.largest(self._session, time.time() - deadline)[0] > 0

    def _take_turns(self) -> Steps:
        """In turns, so that a machine that slows down for a while slows all of them."""
        for index in self._fitting:
            if not self._sample_seconds[index]:
                yield from self._time(index)
        started = time.monotonic()
        for turn in range(ROUNDS):
            settings = contest.undecided(self._sample_seconds)
            (spent,) = ranks.largest(self._session, (time.monotonic() - started) / (started - self._session.started))
            if not settings or self._hurried() or spent > TURNS_SHARE or self._updates_left < 4 * len(settings):
                return
            for index in settings if turn % 2 else reversed(settings):
                yield from self._time(index)

    def _steps_to_time(self, index: int, fewest: int = 1) -> int:
        alone, guess = len(self._settings) == 1, max(self._guess[index], 1e-4)
        fewest = max(fewest, (3 if alone else 2) - (guess > LONG_STEP_SECONDS))
        count = min(MOST_STEPS, max(fewest, math.ceil((ALONE_SECONDS if alone else BLOCK_SECONDS) / guess)))
        # The loop must come back for a batch after the last timed step, and other settings need their turns.
        spare = (self._updates_left - 2) / (1 if alone else 2 * len(self._settings))
        return int(max(min(count, spare), 1))

    def _time(self, index: int) -> Steps:
        session, meter, alone = self._session, self._meter, len(self._settings) == 1
        self._switch(index)
        self._phase("timing")
        selection = self._feed.select(self._micro_batch, self._window, self._steps_to_time(index))
        is_short = self._guess[index] < LONG_STEP_SECONDS
        of_each = 2 if is_short else 1  # of two updates that take turns; it takes two to show a spread
        count = self._steps_to_time(index, fewest=2 * of_each if selection.loads else 1)
        # Workers and streams take a while to start, and ZeRO-3 learns the order of its gathers anew.
        starts_slowly = self._feed.streams or self._loader.num_workers or session.engine is not None
        warm_up = int(bool(starts_slowly or is_short))
        block = Block(session, self._step, self._shapes, self._feed.load(selection), warm_up)
        yield from block.run(warm_up + count)
        # The worst step had a new shape too, so it may have been far slower than these.
        usual = block.usual_seconds()
        if self._guess[index] > 2 * usual + PLANNING_SECONDS:
            self._guess[index] = usual
            count = max(count, self._steps_to_time(index))
        # The batches come round again, so those that had a new shape can now be timed.
        yield from block.run(int(min(count - len(block.steady()), self._updates_left - 2)))
        if alone and not block.steady():
            session.fact("new_shapes", never_repeat=True)
        elif alone and (seconds := block.new_shape_seconds()):
            in_epoch = self._feed.shapes_in_epoch(self._micro_batch)
            session.fact("new_shapes", seconds=seconds, count=in_epoch, cause=shapes.likely_cause())
        records = block.records(selection.loads)
        session.emit("timing", setting=index, micro_batch=self._micro_batch, steps=records, cap=self._memory.cap)
        window = self._settings[index].accumulation or self._window
        whole = (record["seconds"] + (window - record["batches"]) * record["batch_seconds"] for record in records)
        self._sample_seconds[index] += ranks.largest(session, *(each / window / self._micro_batch for each in whole))
        if not meter.slows_steps and alone:
            if meter.tries_workspaces() and block.met_new_shapes:
                self._memory.read("step")  # which starts the next reading without the benchmark's workspace
            else:
                self._measure("step")
