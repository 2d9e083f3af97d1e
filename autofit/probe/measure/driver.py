"""What a trial measures, and in which order. Methods that take steps are generators of batches, as in `stepper`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator
from dataclasses import replace

from .. import events, knobs, ranks
from ..ending.ending import Ending
from ..knobs import checkpointing
from ..loops.base import Batch, TrainingLoop
from ..same_training.loop_check import OVERFLOW_TRIES, LoopCheck
from ..same_training.update_watch import UpdateWatch
from . import memory, speed
from .feed import Feed
from .fillers import Window
from .own_feed import OwnFeed
from .stepper import Setting, Stepper, Steps


class TrialDriver:
    """One rank's trial, from the loop's first fetch of a batch to the end of the process."""

    def __init__(self, loop: TrainingLoop, feed: Feed | OwnFeed) -> None:
        session = loop.session
        loop.report(feeds_itself=isinstance(feed, OwnFeed))
        if feed.micro_batch is None:
            session.give_up("its data loader has no fixed batch size")
        in_force = knobs.in_force(loop)
        session.emit_once(feed.describe())
        of_feed: dict[str, events.KnobValue] = {"micro_batch": feed.micro_batch, "padding": feed.padding}
        session.emit_once(events.KnobsInForce(knobs=in_force | of_feed))
        if isinstance(feed, Feed):
            feed.epoch.waits_in_each_batch = in_force["sharding"] not in ("none", "zero1")
        feed.begin()
        loop.prolong()
        session.reads.take_stock(session.arguments.namespaces)
        session.prepared_data.mark(is_last=True)  # what the job writes from here on is no longer data that it prepares

        self._loop = loop
        self._session = session
        self._config = session.config
        self._meter = session.meter
        first = Setting(
            index=0,
            micro_batch=feed.micro_batch,
            checkpointing=in_force["checkpointing"] != "off",
            every=checkpointing.one_layer_in(loop.model),
        )
        self._stepper = Stepper(loop, feed, first)

    def run(self) -> Steps:
        session = self._session
        loaded = memory.measure(self._stepper, "eval" if session.has_evaluated_early else "load", is_final=True)
        if loaded.fits and self._config.checks_loop:
            self._stepper.enter("loop_check")
            yield from LoopCheck(self._stepper).run()
            self._meter.start_afresh()
            self._stepper.shapes_met.clear()  # torch.compile has not seen those
        if loaded.fits and self._config.settings:
            yield from self._first_update()
            yield from self._climb()
        checks_rest = self._config.whole_job and any(setting.fits for setting in self._stepper.settings)
        runs_to_end = checks_rest and self._loop.runs_to_end
        if checks_rest:
            yield from self._evaluate_and_save()
        if runs_to_end:
            self._meter.pause()
        else:
            self._meter.close()
        if self._config.timed:
            yield from speed.take_turns(self._stepper)
        session.reads.take_stock(session.arguments.namespaces)
        if runs_to_end:
            self._meter.resume()
            yield from Ending(self._stepper).run()
        ranks.barrier(session)
        session.emit(events.Done(host_bytes=session.heartbeat.peak_host_bytes()))
        ranks.barrier(session)  # the launcher ends every rank as soon as one has left
        session.leave()

    def _first_update(self) -> Steps:
        """Allocates the optimizer's state, and shows how the job trains."""
        stepper = self._stepper
        stepper.enter("first_step")
        for _ in range(OVERFLOW_TRIES):
            update = UpdateWatch(self._loop)
            with update.watching(), self._noting_waits():
                yield from stepper.paced_step(stepper.feed.uniform(stepper.current.micro_batch))
            if update.optimizer:
                break
        gradient = update.gradient()
        if self._session.ring_ranks == self._session.ulysses_ranks == 1:  # or its samples are not those of other splits
            self._session.emit(replace(gradient, random=gradient.random or stepper.feed.is_random()))
        self._session.emit_once(update.training())
        seen: dict[str, events.KnobValue] = {}
        if update.optimizer:
            seen["optimizer"] = "8bit" if update.optimizer.state_bits == 8 else "own"
        if update.recomputed:
            stepper.note_recomputing()
        self._session.emit_once(events.KnobsInForce(knobs=seen, stepped=True))

    @contextlib.contextmanager
    def _noting_waits(self) -> Iterator[None]:
        """A loop may make its ranks meet in every micro-batch, as TRL's does for its metrics."""
        counts: list[int] = []
        self._session.after_backward = lambda: counts.append(ranks.count_collectives())
        yield
        self._session.after_backward = None
        if len(counts) > 2 and counts[1] > counts[0] and isinstance(self._stepper.feed, Feed):
            self._stepper.feed.epoch.waits_in_each_batch = True

    def _climb(self) -> Steps:
        """Takes each setting's worst step, lightest first."""
        stepper = self._stepper
        failed: list[Setting] = []
        for setting in stepper.settings:
            if setting.index > 0:
                if stepper.is_hurried() or self._is_out_of_reach(setting, failed):
                    continue
                stepper.switch(setting)
                self._meter.drop_cache()
            setting.fits = yield from self._worst_step()
            if not setting.fits:
                failed.append(setting)
                continue
            self._session.emit(events.Fits(setting=setting.index))
            # At once where that is possible: the next setting may end the launch.
            if self._config.timed and not self._meter.slows_steps:
                yield from speed.measure(stepper, setting)

    def _is_out_of_reach(self, setting: Setting, failed: list[Setting]) -> bool:
        settings = self._stepper.settings
        size = setting.micro_batch
        share = setting.recomputed_share
        if share != settings[0].recomputed_share and not self._stepper.switchable:
            return True
        if setting.accumulation == 1:  # it holds no gradients beside its activations, so others say little of it
            return any(bad.accumulation == 1 and bad.recomputed_share >= share for bad in failed)
        if any(size >= bad.micro_batch and bad.recomputed_share >= share for bad in failed):
            return True
        # Running out of memory would end the launch, so stop where the last two sizes point clearly past the edge.
        alike = [other for other in settings if other.fits and other.recomputed_share == share]
        if len(alike) < 2:
            return False
        small, large = alike[-2:]
        slope = (large.needed_share - small.needed_share) / (large.micro_batch - small.micro_batch)
        return large.needed_share + slope * (size - large.micro_batch) > 1.02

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
            keeps_growing = peak.is_only_cache and peak.needed_share <= memory.ROOMY_SHARE
            # A sweep's cache had other settings' blocks in it. This one was the job's own, and nothing will empty it.
            if keeps_growing or (peak.fits and self._config.whole_job):
                return (yield from self._worst_step_under_cap())
        self._session.emit(peak.event)
        return peak.fits

    def _worst_step_under_cap(self) -> Generator[Batch, None, bool]:
        setting = self._stepper.current
        memory.hold_cache(self._stepper)
        peak = yield from self._look_at_worst()
        self._session.emit(peak.event)
        # Where the training can get no cap, the rest of the job must pass with the card as full as it will be.
        if peak.fits and self._config.whole_job and setting.training_cap is None and not setting.runs_uncapped:
            setting.runs_uncapped = True
            self._stepper.switch(setting)
            yield from self._look_at_worst()
        return peak.fits

    def _look_at_worst(self) -> Generator[Batch, None, memory.Peak]:
        stepper = self._stepper
        setting = stepper.current
        window = Window(stepper)
        batches = window.filled(stepper.feed.worst(setting.micro_batch, setting.accumulation))
        with window.of_one_update():
            setting.expected_seconds = yield from stepper.paced_step(batches)
        if setting.index == 0:
            accumulation = stepper.window * self._session.ulysses_ranks
            self._session.emit_once(events.KnobsInForce(knobs={"accumulation": accumulation}))
        return memory.read(stepper, "step")

    def _evaluate_and_save(self) -> Steps:
        """With the cache that the steps have left, as the job will. If that overflows, once more under a cap."""
        stepper = self._stepper
        setting = stepper.current
        if self._meter.tries_workspaces():
            self._evaluate_and_save_once(is_warm_up=True)
        for is_final in (False, True):
            if setting.has_overflowed:
                setting.has_overflowed = False
                stepper.enter("worst_step")
                if not (yield from self._worst_step_under_cap()):
                    return
                if self._config.timed and setting.training_cap:
                    yield from speed.measure(stepper, setting)
            self._evaluate_and_save_once(is_final=is_final)
            if not setting.has_overflowed:
                return

    def _evaluate_and_save_once(self, *, is_warm_up: bool = False, is_final: bool = False) -> None:
        read = memory.read if is_warm_up else functools.partial(memory.measure, is_final=is_final)
        modes = {module: module.training for model in self._loop.state().models for module in model.modules()}
        evaluated, projected_bytes = self._loop.evaluate()
        self._session.emit_once(evaluated)
        if not (evaluated.absent or evaluated.unchecked):
            peak = read(self._stepper, "eval", projected_bytes)
            if self._loop.saves_to_disk and (is_warm_up or not peak.fits):
                return
        self._stepper.enter("save")
        saved = self._loop.save()
        self._session.emit_once(saved)
        read(self._stepper, "save")
        for module, is_training in modes.items():
            module.training = is_training
