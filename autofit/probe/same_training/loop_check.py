"""A launch's first updates, which show what the loop does under its split and leave the weights as they are.

They come before anything that could run out of memory, so that the job as given shows them even if it does not fit.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Generator, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import events, ranks
from ..facts import CLIPPING
from ..loops.base import Batch, Course
from ..measure.feed import Feed
from ..measure.own_feed import OwnFeed
from ..measure.stepper import Stepper, Steps
from . import exits, fixed_randomness
from .optimizer import preview, weights_of
from .own_samples import OwnSamples
from .samples import Samples
from .uneven_samples import UnevenSamples
from .update_watch import UpdateWatch

LEAD_UPDATES = 2  # of a script's own loop, for its counters to show their pace
THIN_BATCH = 2  # for those, where samples cannot be shortened. Losses and norms may refuse a single one
OVERFLOW_TRIES = 20  # fp16 halves its loss scale at each skipped update


class LoopCheck:
    """Reports the loop's length, learning rates and optimizer settings, and its gradient on distinct samples."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._loop = stepper.loop
        self._session = stepper.session
        self._course = self._loop.state().course
        self._rates: dict[int, float] = {}  # by the number of updates before
        self._settings: dict[str, float] = {}
        self._stop = exits.Stop(None)
        # Of a script's own loop, after each update:
        self._with_own_limits: list[exits.Snapshot] = []
        self._with_lifted_limits: list[exits.Snapshot] = []
        self._scheduler_steps: list[dict[int, int]] = []

    def run(self) -> Steps:
        size = self._stepper.current.micro_batch
        shrinks = self._session.config.shrinks_check
        with fixed_randomness.alike(), _weights_held(), _uncompiled():
            feed = self._stepper.feed
            samples = OwnSamples(feed) if isinstance(feed, OwnFeed) else Samples(feed, shrinks)
            if self._course:
                self._report_declared(self._course)
            else:
                lead_size = min(size, THIN_BATCH) if shrinks and not samples.is_short else size
                for _ in range(LEAD_UPDATES):
                    yield from self._update(samples.lead_batches(lead_size))
            for _ in range(OVERFLOW_TRIES):
                update = yield from self._update(samples.batches(size))
                if not self._was_skipped(update):
                    break
            event = events.SplitGradient(
                **vars(update.gradient()),
                samples=samples.digest(),
                shortened=samples.is_short,
                unevenness=samples.unevenness,
                blank=update.is_blank(),
            )
            self._session.emit(event)
            if self._course and samples.is_short and isinstance(feed, Feed) and feed.is_text:
                yield from self._check_uneven(UnevenSamples(feed), feed.flattens)

    def _check_uneven(self, samples: UnevenSamples, is_flattened: bool) -> Steps:
        if ranks.largest(self._session, not samples)[0]:
            return
        update = UpdateWatch(self._loop)
        with update.watching():
            yield from self._stepper.step(samples.batches(self._stepper.current.micro_batch))
        self._session.emit(events.UnevenGradient(**vars(update.gradient()), samples=samples.digest()))
        if is_flattened:
            with samples.watching_pairs(self._loop.model) as leaks:
                yield from self._stepper.step(samples.pairs())
            if any(leaks):
                self._session.emit(events.SeesNeighbour())

    def _was_skipped(self, update: UpdateWatch) -> bool:
        return not update.optimizer or self._loop.state().skipped_update

    def _update(self, batches: Iterator[Batch]) -> Generator[Batch, None, UpdateWatch]:
        update = UpdateWatch(self._loop)
        with update.watching():
            window = yield from self._stepper.step(batches)
        self._settings.update(update.settings)
        self._session.emit_once(update.precision())
        if update.recomputed:
            self._stepper.note_recomputing()
        if not self._was_skipped(update):
            self._rates[len(self._rates)] = update.rate
            self._settings[CLIPPING] = update.clipping()
        if self._course:
            self._report(self._rates, window)
        else:
            self._report_observed(window)
        return update

    def _epoch_updates(self, window: int) -> int | None:
        batches = self._stepper.feed.epoch_batches()
        if batches is None:
            return None
        state = self._loop.state()
        # A library that accumulates ends an epoch with a short update. A script that counts by hand does not.
        if self._course or (state.accumulation == window and state.ends_epoch_with_update):
            return math.ceil(batches * self._session.ulysses_ranks / window)
        return batches // window

    def _report(self, rates: dict[int, float], window: int | None) -> None:
        event = events.Loop(
            rates={str(update): rate for update, rate in rates.items()},
            settings=self._settings,
            batches=window and window * self._session.ulysses_ranks,
            stop=self._stop.updates,
            stop_where=self._stop.where,
            stop_understood=self._stop.understood,
        )
        self._session.emit_once(event)

    def _report_declared(self, course: Course) -> None:
        """All is known before the first update."""
        if course.max_updates > 0:
            self._stop = exits.Stop(course.max_updates)
        elif course.epochs and (in_epoch := self._epoch_updates(course.accumulation)) is not None:
            self._stop = exits.Stop(math.ceil(course.epochs * in_epoch))
        self._settings.update(course.settings)
        schedulers = self._session.schedulers
        rates = preview(schedulers[-1], 0, 1) if schedulers else {}
        self._report(rates, None)

    def _report_observed(self, window: int) -> None:
        """A script's own loop shows its course once there are two looks at it to compare."""
        lifted = self._with_lifted_limits
        lifted.append(exits.look())
        with self._session.arguments.own_step_limits():
            self._with_own_limits.append(exits.look())
        schedulers = self._session.schedulers
        self._scheduler_steps.append({id(each): int(getattr(each, "last_epoch", 0)) for each in schedulers})
        done = len(lifted)
        if done < LEAD_UPDATES:
            return
        self._stop = exits.stop(self._with_own_limits, lifted, done, window, self._epoch_updates(window))
        self._stepper.total_updates = self._stop.updates or math.inf
        ending = exits.stop(lifted, lifted, done, window, None).updates  # a trial's epoch has no end
        left = math.inf if ending is None else ending - done
        self._stepper.updates_left = -ranks.largest(self._session, -left)[0]
        before, after = self._scheduler_steps[-2:]
        later: dict[int, float] = {}
        for scheduler in schedulers:  # one that holds others is made after them
            if steps := after.get(id(scheduler), 0) - before.get(id(scheduler), 0):
                later = preview(scheduler, len(self._rates), steps)
        self._report(later | self._rates, window)


@contextlib.contextmanager
def _weights_held() -> Iterator[None]:
    """An optimizer passes over weights without a gradient, and makes no state for them."""
    hidden: dict[torch.Tensor, torch.Tensor] = {}  # the gradients, by weight

    def hide(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight in weights_of(optimizer):
            if weight.grad is not None:
                hidden[weight] = weight.grad
                weight.grad = None

    def restore(*_: object) -> None:
        for weight in list(hidden):
            weight.grad = hidden.pop(weight)

    with register_optimizer_step_pre_hook(hide), register_optimizer_step_post_hook(restore):
        yield


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Other shapes than the job's would make torch.compile build dynamic kernels, which the job will not have."""
    if "torch._dynamo" not in sys.modules:
        yield
    elif hasattr(torch.compiler, "set_stance"):
        with torch.compiler.set_stance("force_eager"):
            yield
    else:  # before torch 2.6 compiling cannot be paused, but the shapes that it saw can be forgotten
        yield
        torch.compiler.reset()
