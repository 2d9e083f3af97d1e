"""Lets the script run to its end, and reports its memory and what ran.

Scripts evaluate and save on some ranks only, and end by leaving their process group. So from the moment that the script
is let go, no rank waits for another here.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.nn import Module

from .. import events, ranks
from ..loops.base import END_OF_EPOCH, Batch, Loader
from ..measure import memory
from ..measure.eval_and_save import SaveFolder
from ..measure.feed import Feed
from ..measure.stepper import Stepper, Steps
from ..patching import Original, around
from ..same_training.samples import copied
from ..sandbox import network
from . import saves
from .evaluation import Evaluation
from .steering import Stage, Steering

UPDATES_PER_STAGE = {Stage.PERIODIC: 2, Stage.LAST_ROUND: 4, Stage.LEAVING: 6}
UPDATES_PER_EPOCH = 2  # the second has any optimizer state that the first has made
EVAL_SECONDS = 180.0  # of all evaluations together
_CHECKPOINT_BYTES = 16  # for each weight: itself, two moments of the optimizer, and a second file of the weights


class Ending:
    """One rank's ending."""

    def __init__(self, stepper: Stepper) -> None:
        session = self._session = stepper.session
        self._stepper = stepper
        self._steering = Steering(
            stepper.window, stepper.total_updates * stepper.window, lambda: self._finish(has_ended=True)
        )
        self._evaluation = Evaluation(session, stepper.current.expected_seconds / stepper.window)
        self._phase: events.PhaseName = "worst_step"
        self._phase_began = time.monotonic()
        self._eval_seconds = 0.0
        self._eval_forwards = 0
        self._open_loaders = 0  # other than the one that is fed
        self._passes_at_fetch = -1
        self._has_gathered = False  # the script has asked for its model's weights
        self._wholes: set[Module] = set()
        self._saved: events.Saved | None = None
        weights = sum(map(math.prod, session.shapes_to_save.values()))
        self._lack_of_room = SaveFolder(session).lack_of_room(weights * _CHECKPOINT_BYTES)
        # It cannot be run again under a cap, so it gets one at once. The training gets it if the allocator meets it.
        self._cap = stepper.current.training_cap
        if stepper.current.cap is None and session.config.confirms:
            cap, can_be_given = memory.agree_on_cap(session)
            self._cap = cap if can_be_given else None
            session.meter.hold_cache(self._cap)
        self._context_bytes = session.meter.describe(ranks.world_size()).context_bytes
        self._retries, _ = session.meter.strain()

    def run(self) -> Steps:
        session = self._session
        stepper = self._stepper
        feed = stepper.feed
        batches = feed.worst(stepper.current.micro_batch)
        if isinstance(feed, Feed):  # made now, since the data may be on a server
            batches = map(copied, itertools.repeat(next(batches)))
        ranks.barrier(session)
        network.cut(session.config.has_other_tasks)
        session.emit(events.Ending(cannot_stop=network.cannot_stop()))
        session.emit(events.OwnPhase(phase=self._phase))
        session.ending = self
        self._watch_script()
        for stage, updates in UPDATES_PER_STAGE.items():
            self._steering.stage = stage
            if stage is Stage.LAST_ROUND:
                stepper.loop.wind_down(stepper.window)
            for count in range(1, updates + 1):
                yield from stepper.step(self._training(batches))
                if stage > Stage.PERIODIC and count % UPDATES_PER_EPOCH == 0 and isinstance(feed, Feed):
                    yield END_OF_EPOCH
        self._finish(why="its loop could not be brought to its end")

    def _training(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            self._enter("worst_step")
            self._passes_at_fetch = self._session.backward_passes
            yield next(batches)

    def _watch_script(self) -> None:
        session = self._session
        model = self._stepper.loop.model
        self._wholes = {*self._stepper.loop.state().models, model}  # a script may call its model past the wrapper
        # A LightningModule's steps call its parts, and some scripts evaluate a copy that averages the weights.
        parts = [part for part in model.children() if any(weight.requires_grad for weight in part.parameters())]
        copies = [item for item in gc.get_objects() if type(item) is type(model)] if session.fed_loader else []
        for module in {*self._wholes, *parts, *copies}:
            module.register_forward_pre_hook(self._before_forward)

        @around(Module, "state_dict")
        def state_dict(original: Original, *args: Any, **kwargs: Any) -> object:
            self._has_gathered = True
            self._enter("save")
            return original(*args, **kwargs)

        most_passes = session.backward_passes + 8 * sum(UPDATES_PER_STAGE.values()) * self._stepper.window

        def after_backward() -> None:
            if session.backward_passes > most_passes:
                self._finish(why="it goes on training, from other data or with another model")

        session.after_backward = after_backward
        self._steering.start()

    def _before_forward(self, module: Module, _inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._session.heartbeat.progress += 1
        if torch.is_grad_enabled() and module.training:
            self._enter("worst_step")
            if module in self._wholes:  # the batch may be from a loader that is not fed
                self._passes_at_fetch = self._session.backward_passes
        elif self._evaluates(module):
            self._enter("eval")
            self._eval_forwards += 1
            if self._eval_seconds + time.monotonic() - self._phase_began > EVAL_SECONDS:
                self._evaluation.partial = f"it was stopped after {EVAL_SECONDS:.0f} s"
                self._finish(why="its evaluation took too long")

    def _evaluates(self, module: Module) -> bool:
        """Within a training step, a teacher or a frozen part runs in eval mode and without gradients too."""
        if module not in self._wholes and self._passes_at_fetch == self._session.backward_passes:
            return False
        has_other_loader = self._open_loaders > 0 and self._session.fed_loader is not None
        return has_other_loader or not (module.training or torch.is_grad_enabled())

    @property
    def ends_epochs(self) -> bool:
        return self._steering.stage > Stage.PERIODIC

    def watched(self, loader: Loader, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches of a loader that the probe does not feed."""
        session = self._session
        evaluation = self._evaluation
        forwards = self._eval_forwards
        first_bytes = 0
        self._open_loaders += 1
        try:
            for count, batch in enumerate(batches, 1):
                passes = session.backward_passes
                yield batch
                if session.backward_passes == passes and self._eval_forwards != forwards:
                    evaluation.micro_batch = evaluation.micro_batch or loader.micro_batch(ranks.world_size())
                    first_bytes = first_bytes or session.meter.strain()[1]
                    if count == evaluation.most_batches and count < (loader.epoch_batches() or math.inf):
                        yield from evaluation.rest(loader, first_bytes)
                        return
        finally:
            self._open_loaders -= 1

    @contextlib.contextmanager
    def saving(self, saved: object) -> Iterator[None]:
        """The script writes a file within this."""
        shapes = self._session.shapes_to_save
        engine = self._stepper.loop.engine
        empty = saves.empty_weight(saved, shapes) if engine and engine.zero_optimization_stage() == 3 else None
        may_be_weights = self._has_gathered or isinstance(saved, Module)
        if not (may_be_weights and (empty or saves.has_weights(saved, shapes))):  # such as its history
            yield
            return
        self._enter("save")
        if self._lack_of_room:
            self._saved = events.Saved(unchecked=self._lack_of_room)
            self._finish(why=self._lack_of_room)
        yield
        if self._saved is None or empty:
            self._saved = events.Saved(fault=empty and f"the script saved {empty} without its weights")
            self._session.emit_once(self._saved)

    def _enter(self, phase: events.PhaseName) -> None:
        if phase != self._phase and threading.current_thread() is threading.main_thread():
            self._close_phase()
            self._phase = phase
            self._session.emit(events.OwnPhase(phase=phase))

    def _close_phase(self) -> None:
        session = self._session
        evaluation = self._evaluation
        setting = self._stepper.current
        usage = session.meter.peak("step" if self._phase == "worst_step" else self._phase, setting.index)
        budget_bytes = (usage.capacity_bytes or math.inf) * (1 - session.config.headroom)
        needed_bytes = usage.allocated_bytes + usage.context_bytes
        if self._cap and (setting.training_cap or session.meter.strain()[0] > self._retries):
            usage = replace(usage, cache_held=True, cap=self._cap)
            if usage.held_bytes > budget_bytes >= needed_bytes:
                # The cap keeps the headroom free for just this: what NCCL or cuBLAS takes late, beside a full cache.
                usage = replace(usage, held_bytes=usage.held_bytes - (usage.context_bytes - self._context_bytes))
        elif usage.held_bytes > budget_bytes >= needed_bytes:  # without a cap, that only tells the card's size
            usage = replace(usage, cache_held=True, held_bytes=needed_bytes)
        if self._phase == "eval":
            beyond_cache_bytes = max(needed_bytes + evaluation.projected_bytes - usage.held_bytes, 0)
            usage = replace(usage, projected_bytes=beyond_cache_bytes)
            self._eval_seconds += time.monotonic() - self._phase_began
            session.emit_once(events.Evaluated(micro_batch=evaluation.micro_batch, partial=evaluation.partial))
        session.emit(replace(usage, host_bytes=session.heartbeat.peak_host_bytes()))
        self._phase_began = time.monotonic()

    def report_refusals(self) -> None:
        if servers := network.refused():
            self._session.emit(events.Refused(servers=servers))

    def _finish(self, has_ended: bool = False, why: str = "") -> NoReturn:
        """Waits to be stopped: the launcher would end the other ranks, and Lightning's first rank is their parent."""
        session = self._session
        self._close_phase()
        saved = self._saved
        if saved is None:
            saved = events.Saved(unchecked=why or "the script ran to its end, and no saving of its weights was seen")
        elif why and not saved.unchecked:
            saved = replace(saved, partial=f"it saved, but the code after its training did not all run: {why}")
        session.emit_once(saved)
        self.report_refusals()
        host_bytes = session.heartbeat.peak_host_bytes()
        session.emit(events.Done(host_bytes=host_bytes, has_ended=has_ended, ends_trial=not has_ended))
        threading.Event().wait()
        session.leave()
