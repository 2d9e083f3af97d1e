"""A launch's first updates, which show what the loop does under its split and leave the weights as they are.

They come before anything that could run out of memory, so that the job as given shows them even if it does not fit.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import check, draws, exits, parsers, ranks, schedule
from .feed import Feed
from .samples import Samples
from .session import Session

LEAD_UPDATES = 2  # of a plain loop, for its counters to show their pace
THIN_BATCH = 2  # for those, where samples cannot be shortened. Losses and norms may refuse a single one
OVERFLOW_TRIES = 20  # fp16 halves its loss scale at each skipped update

Step = Callable[[Iterator[Any]], Generator[Any, None, int]]


class LoopCheck:
    def __init__(self, session: Session, feed: Feed, step: Step) -> None:
        self._session, self._feed, self._step = session, feed, step
        self._hidden: list[tuple[Any, Any]] = []
        self._rate: float | None = None  # of the update that is being made
        self._rates: dict[int, float] = {}  # by the number of updates before
        self._settings: dict[str, float] = {}
        self._own: list[exits.Snapshot] = []
        self._lifted: list[exits.Snapshot] = []
        self._scheduler_steps: list[dict[int, int]] = []
        self.updates_left: float = math.inf  # before the loop ends by itself

    def run(self) -> Generator[Any, None, None]:
        session, size = self._session, self._feed.micro_batch or 1
        with draws.alike(), self._weights_held(), _uncompiled():
            samples = Samples(self._feed, session.plan.shrinks_check)
            is_thin = session.plan.shrinks_check and not samples.is_short and size > THIN_BATCH
            if session.trainer is not None:
                self._report_trainer()
            else:
                for _ in range(LEAD_UPDATES):
                    yield from self._update(samples.batches(THIN_BATCH if is_thin else size))
            for _ in range(OVERFLOW_TRIES):
                update = yield from self._update(samples.batches(size))
                if not self._skipped(update):
                    break
            facts = {
                "samples": samples.digest(),
                "shortened": samples.is_short,
                "unevenness": samples.unevenness,
                "blank": update.is_blank(),
            }
        session.emit("split_gradient", **update.gradient(), **facts)

    def _skipped(self, update: check.FirstUpdate) -> bool:
        return not update.stepped or bool(self._session.accelerator.optimizer_step_was_skipped)

    def _update(self, batches: Iterator[Any]) -> Generator[Any, None, check.FirstUpdate]:
        session, update = self._session, check.FirstUpdate(self._session)
        self._rate = None
        with update.watching():
            window = yield from self._step(batches)
        if self._rate is not None and not self._skipped(update):
            self._rates[len(self._rates)] = self._rate
            self._settings["gradient clipping"] = update.training()["clipping"]
        if session.trainer is None:
            self._look_at_loop()
            if len(self._own) >= LEAD_UPDATES:
                self._report_plain(window)
        else:
            stop = {"stop": self._stop, "stop_understood": True}
            session.fact("loop", rates=self._rates, settings=self._settings, batches=window, **stop)
        return update

    @contextlib.contextmanager
    def _weights_held(self) -> Iterator[None]:
        """An optimizer passes over weights without a gradient, and makes no state for them."""

        def hide(optimizer: Any, *_: Any) -> None:
            self._rate = max(self._rate or 0.0, schedule.rate_of(optimizer))
            self._settings.update(schedule.settings_of(optimizer))
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                if weight.grad is not None:
                    self._hidden.append((weight, weight.grad))
                    weight.grad = None

        def restore(*_: Any) -> None:
            while self._hidden:
                weight, gradient = self._hidden.pop()
                weight.grad = gradient

        with register_optimizer_step_pre_hook(hide), register_optimizer_step_post_hook(restore):
            yield

    def _epoch_updates(self, window: int) -> int | None:
        if (batches := self._feed.epoch_batches()) is None:
            return None
        accelerator = self._session.accelerator
        by_accelerate = accelerator.gradient_accumulation_steps == window
        # Trainer and Accelerator.accumulate end an epoch with a short update. A loop that counts by hand does not.
        if self._session.trainer is not None or (by_accelerate and accelerator.gradient_state.sync_with_dataloader):
            return math.ceil(batches / window)
        return batches // window

    def _report_trainer(self) -> None:
        """Trainer steps its scheduler once for each update, so all is known before the first."""
        session, asked = self._session, self._session.asked
        arguments, stop = session.trainer.args, asked["max_steps"]
        if stop <= 0:
            in_epoch = self._epoch_updates(asked["gradient_accumulation_steps"])
            stop = in_epoch and math.ceil(asked["num_train_epochs"] * in_epoch)
        for name in ("learning_rate", "warmup_steps", "warmup_ratio"):
            self._settings[name] = float(getattr(arguments, name, None) or 0)
        self._stop = stop
        rates: dict[int, float] = {}
        for scheduler in session.schedulers[-1:]:
            rates = schedule.preview(scheduler, 0, 1)
        session.fact("loop", rates=rates, settings=self._settings, stop=stop, stop_understood=True)

    def _look_at_loop(self) -> None:
        session = self._session
        self._lifted.append(exits.look())
        with parsers.own_step_limits(session):
            self._own.append(exits.look())
        self._scheduler_steps.append({id(scheduler): _steps_of(scheduler) for scheduler in session.schedulers})

    def _report_plain(self, window: int) -> None:
        session, done, in_epoch = self._session, len(self._own), self._epoch_updates(window)
        stop = exits.stop(self._own, self._lifted, done, window, in_epoch)
        ending = exits.stop(self._lifted, self._lifted, done, window, None).updates  # a trial's epoch has no end
        self.updates_left = -ranks.largest(session, -math.inf if ending is None else done - ending)[0]
        before, after = self._scheduler_steps[-2:]
        later: dict[int, float] = {}
        for scheduler in session.schedulers:  # one that holds others is made after them
            if steps := after.get(id(scheduler), 0) - before.get(id(scheduler), 0):
                later = schedule.preview(scheduler, len(self._rates), steps)
        session.fact(
            "loop",
            rates=later | self._rates,
            settings=self._settings,
            batches=window,
            stop=stop.updates,
            stop_where=stop.where,
            stop_understood=stop.understood,
        )


def _steps_of(scheduler: Any) -> int:
    return int(getattr(scheduler, "last_epoch", 0))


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
