"""What a trial measures, and in which order. Methods that take steps are generators of batches, as in `stepper`."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator
from dataclasses import replace

from .. import events, knobs, ranks
from ..config import SweepPoint
from ..loops.base import Batch, Loader, TrainingLoop
from ..same_training.loop_check import OVERFLOW_TRIES, LoopCheck
from ..same_training.update_watch import UpdateWatch
from .eval_and_save import evaluate_and_save
from .feed import Feed
from .memory import Peak
from .speed import SpeedTest
from .stepper import Stepper, Steps


class TrialDriver:
    """One rank's trial, from the loop's first fetch of a batch to the end of the process."""

    def __init__(self, loop: TrainingLoop, loader: Loader) -> None:
        session = loop.session
        if session.model is None:
            session.give_up("its model does not go through Trainer or Accelerator.prepare")
        session.emit(events.Phase(phase="scan"))
        feed = Feed(session, loader, session.config.scan_cache)
        if feed.micro_batch is None:
            session.give_up("its data loader has no fixed batch size")
        in_force = knobs.in_force(loop)
        session.emit_once(feed.describe())
        session.emit_once(events.KnobsInForce(knobs={**in_force, "micro_batch": feed.micro_batch}))
        loader.begin()
        if loop.state().course is None:
            session.arguments.lift_step_limits()
        session.reads.take_stock(session.arguments.namespaces)
        session.prepared_data.mark(is_last=True)  # what the job writes from here on is no longer data that it prepares

        self._loop = loop
        self._session = session
        self._config = session.config
        self._meter = session.meter
        self._stepper = Stepper(loop, feed, is_checkpointing=in_force["checkpointing"] != "off")
        self._memory = self._stepper.memory
        self._speed = SpeedTest(self._stepper)
        self._fitting: list[int] = []  # indices of settings
        self._worst_step_seconds = 0.0  # of the last one

    def run(self) -> Steps:
        session = self._session
        loaded = self._memory.read("load")
        self._memory.report(loaded)
        if loaded.fits and self._config.checks_loop:
            yield from self._check_loop()
        if loaded.fits and self._config.settings:
            yield from self._first_update()
            yield from self._climb()
        if self._fitting and self._config.whole_job:
            yield from self._evaluate_and_save()
        self._meter.close()
        if self._config.timed:
            yield from self._speed.take_turns()
        session.reads.take_stock(session.arguments.namespaces)
        ranks.barrier(session)
        session.emit(events.Done(host_bytes=session.heartbeat.peak_host_bytes()))
        ranks.barrier(session)  # the launcher ends every rank as soon as one has left
        session.leave()

    def _check_loop(self) -> Steps:
        self._stepper.enter("loop_check")
        self._stepper.updates_left = yield from LoopCheck(self._stepper).run()
        self._meter.start_afresh()
        self._stepper.shapes_met.clear()  # torch.compile has not seen those

    def _first_update(self) -> Steps:
        """Allocates the optimizer's state, and shows how the job trains."""
        stepper = self._stepper
        stepper.enter("first_step")
        for _ in range(OVERFLOW_TRIES):
            update = UpdateWatch(self._loop)
            with update.watching():
                yield from stepper.paced_step(stepper.feed.uniform(stepper.micro_batch))
            if update.optimizer:
                break
        gradient = update.gradient()
        self._session.emit(replace(gradient, random=gradient.random or stepper.feed.is_random()))
        self._session.emit_once(update.training())
        seen: dict[str, events.KnobValue] = {}
        if update.optimizer:
            seen["optimizer"] = "8bit" if update.optimizer.state_bits == 8 else "own"
        if update.recomputed and not stepper.is_checkpointing:  # the model calls torch's checkpoint itself
            seen["checkpointing"] = "on"
            stepper.is_checkpointing = True
            stepper.settings[0] = replace(stepper.settings[0], checkpointing=True)
        self._session.emit_once(events.KnobsInForce(knobs=seen, stepped=True))

    def _climb(self) -> Steps:
        """Takes each setting's worst step, lightest first."""
        failed: list[SweepPoint] = []
        for index, setting in enumerate(self._stepper.settings):
            if index > 0 and (self._stepper.is_hurried() or self._is_out_of_reach(setting, failed)):
                continue
            self._stepper.switch(index)
            if index > 0:
                self._meter.drop_cache()
            if not (yield from self._worst_step()):
                failed.append(setting)
                continue
            self._fitting.append(index)
            self._session.emit(events.Fits(setting=index))
            self._speed.add(index, self._worst_step_seconds)
            # At once where that is possible: the next setting may end the launch.
            if self._config.timed and not self._meter.slows_steps:
                yield from self._speed.time(index)

    def _is_out_of_reach(self, setting: SweepPoint, failed: list[SweepPoint]) -> bool:
        settings = self._stepper.settings
        size = setting.micro_batch or 1
        if setting.checkpointing != settings[0].checkpointing and not self._stepper.switchable:
            return True
        if any(size >= (bad.micro_batch or 1) and (bad.checkpointing or not setting.checkpointing) for bad in failed):
            return True
        # Running out of memory would end the launch, so stop where the last two sizes point clearly past the edge.
        line = [
            (settings[index].micro_batch or 1, self._memory.needed_shares[index])
            for index in self._fitting
            if settings[index].checkpointing == setting.checkpointing
        ]
        if len(line) < 2:
            return False
        (small, low), (large, high) = line[-2:]
        return high + (high - low) * (size - large) / (large - small) > 1.02

    def _worst_step(self) -> Generator[Batch, None, bool]:
        """Gives whether it fits."""
        self._stepper.enter("worst_step")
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
            if keeps_growing or (peak.fits and self._config.whole_job):
                return (yield from self._worst_step_under_cap())
        self._memory.report(peak)
        return peak.fits

    def _worst_step_under_cap(self) -> Generator[Batch, None, bool]:
        self._memory.hold_cache()
        peak = yield from self._look_at_worst()
        self._memory.report(peak)
        if peak.fits and self._config.whole_job and self._memory.release_unless_training_is_capped():
            yield from self._look_at_worst()
        return peak.fits

    def _look_at_worst(self) -> Generator[Batch, None, Peak]:
        stepper = self._stepper
        self._worst_step_seconds = yield from stepper.paced_step(stepper.feed.worst(stepper.micro_batch))
        if stepper.current == 0:
            self._session.emit_once(events.KnobsInForce(knobs={"accumulation": stepper.window}))
        return self._memory.read("step")

    def _evaluate_and_save(self) -> Steps:
        """With the cache that the steps have left, as the job will. If that overflows, once more under a cap."""
        memory = self._memory

        def forget(phase: str, _: int) -> float:
            memory.read(phase)
            return math.inf

        if self._meter.tries_workspaces():
            evaluate_and_save(self._stepper, forget)
        for is_final in (False, True):
            if memory.has_overflowed:
                memory.has_overflowed = False
                self._stepper.enter("worst_step")
                if not (yield from self._worst_step_under_cap()):
                    return
                if self._config.timed and memory.cap:
                    yield from self._speed.time(self._stepper.current)
            evaluate_and_save(self._stepper, functools.partial(memory.measure, is_final=is_final))
            if not memory.has_overflowed:
                return
