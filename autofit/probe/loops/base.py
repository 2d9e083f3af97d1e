"""What the probe needs of a training loop and of its data loaders, and how it takes over the feeding."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .. import events
from ..facts import Record
from ..patching import unhooked
from ..session import Session

if TYPE_CHECKING:
    import torch

    from ..measure.feed import Feed
    from ..measure.own_feed import OwnFeed
    from .packing import Packs

Batch = Any  # whatever the job's collator makes
DeepSpeedEngine = Any  # DeepSpeed is not installed where types are checked
END_OF_EPOCH = object()  # a trial gives this in place of a batch


class NoLoaderError(Exception):
    """The job trains without a loader that the probe feeds."""


class Loader:
    """One of the job's torch DataLoaders. A loop that wraps its loaders subclasses this."""

    is_dealt_by_first_rank = False  # rank 0 reads the batches of all ranks

    def __init__(self, given: torch.utils.data.DataLoader) -> None:
        self.given = given  # what the job iterates
        self.base = given  # without the loop's wrapper
        self.sampler = given.batch_sampler  # of batches, before the loop deals them out among the ranks
        self.dataset = given.dataset  # likewise

    def micro_batch(self, world_size: int) -> int | None:
        return getattr(self.base.batch_sampler, "batch_size", None)

    def epoch_batches(self) -> int | None:
        """On each rank. None for a stream without a length."""
        with contextlib.suppress(TypeError):
            return int(unhooked(type(self.given).__len__)(self.given))
        return None

    def to_device(self, batch: Batch) -> Batch:
        """Moves a batch as the loader would. A bare one leaves that to the script."""
        return batch

    def begin(self) -> None:
        """Tells the loop's library that an epoch begins, as iterating would."""

    def end(self) -> None:
        """Tells it that the epoch is over."""


class Course(Record):
    """The length and the schedule that a library's loop declares. It must step its scheduler once for each update."""

    max_updates: int  # 0 or less where the epochs decide
    epochs: float
    accumulation: int
    settings: dict[str, float]  # that must not follow the split of the batch


class LoopState(Record):
    """How a loop stands, once it has begun to fetch batches."""

    models: Sequence[torch.nn.Module]  # as their engine has wrapped them; the first one trains
    optimizers: Sequence[torch.optim.Optimizer]
    accumulation: int = 1  # by which the backward pass divides the loss; 1 if the script accumulates by hand
    ends_epoch_with_update: bool = False  # also when that accumulation's last window is short
    skipped_update: bool = False  # the last one, for fp16 overflow
    offloads_activations: bool = False
    course: Course | None = None  # None if the script has the loop: its source then tells when it stops


class TrainingLoop(abc.ABC):
    """One kind of training loop. A process has one of every kind, and the job's own makes itself `session.loop`."""

    kind: ClassVar[str]  # as results store it
    why_unfed = "its optimizer steps, but no torch module with its weights is called in a loop"
    runs_to_end = True  # a trial ends by letting the script's own code evaluate and save
    saves_to_disk = False  # which takes long, so `save` is left out after an evaluation that does not fit

    def __init__(self, session: Session) -> None:
        self.session = session
        self._script = events.Script(loop=self.kind)

    @abc.abstractmethod
    def install(self) -> None:
        """Hooks the loop's library with `patching.around`, and imports none.

        The hooks call the session's `start_rank`, `backward` and `update_begins`, show the model to
        `self.before_wrapping`, and give the job `self.batches(...)` when it iterates a loader.
        """

    @abc.abstractmethod
    def state(self) -> LoopState: ...

    @abc.abstractmethod
    def evaluate(self) -> tuple[events.Evaluated, int]:
        """Runs a `ShortEvaluation`. Gives what was checked, and the device bytes that the whole set would add."""

    @abc.abstractmethod
    def save(self) -> events.Saved:
        """Saves or gathers the weights, on every rank. Rank 0's answer is reported."""

    @property
    def engine(self) -> DeepSpeedEngine | None:
        return None

    def trains_on(self, loader: Loader) -> bool:
        """Whether the loader that the job begins to iterate has the training data."""
        return self.session.model is not None and self.model.training and sys.modules["torch"].is_grad_enabled()

    def packs(self, loader: Loader) -> Packs | None:
        """The loader's data as packs of samples, if its sampler packs it."""
        return None

    def measure_gradient(self) -> None:
        """Clips the gradient to no limit, so that `session.clipped` hears its norm."""
        sys.modules["torch"].nn.utils.clip_grad_norm_(self.model.parameters(), math.inf)

    def prolong(self) -> None:
        """Makes the loop go on for as long as the trial needs it."""
        self.session.arguments.lift_step_limits()

    def wind_down(self, window: int) -> None:
        """Makes the loop end soon, as it would at the end of the training. An update has `window` batches."""
        self.session.arguments.restore_step_limits()

    # What follows is the same for every loop.

    def report(self, **facts: Any) -> None:
        """Adds to what is known of the script."""
        self._script = dataclasses.replace(self._script, **facts)
        self.session.emit_once(self._script)

    @property
    def model(self) -> torch.nn.Module:
        """The model that trains, without its engine's wrapper."""
        assert self.session.model is not None
        return self.session.model

    @property
    def loader(self) -> torch.utils.data.DataLoader:
        """The training's loader, without the loop's wrapper."""
        if self.session.fed_loader is None:
            raise NoLoaderError
        return self.session.fed_loader.base

    def before_wrapping(self, *items: object) -> None:
        """Takes the model and the optimizer from among the items, before an engine can shard or replace them."""
        import torch

        from ..model import adopt
        from ..same_training.optimizer import describe

        for item in items:
            if isinstance(item, torch.nn.Module) and self.session.model is None:
                adopt(self, item)
            elif isinstance(item, torch.optim.Optimizer):
                self.session.emit_once(events.OwnOptimizer(optimizer=describe(item)))
        self.session.prepared_data.mark()  # an engine may exhaust the host next, and then no rank gets to say more

    def updates(self) -> int:
        """A number that changes with each update, whether or not fp16 overflow made it skip."""
        if (engine := self.engine) is not None:  # torch's hook fires twice a step under ZeRO-3 and offload
            return int(engine.global_steps)
        return self.session.script_steps + self.session.optimizer_steps

    def batches(self, loader: Loader, own_batches: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        """What the job gets from a loader: the probe's batches in training and evaluation, and otherwise its own."""
        session = self.session
        if session.eval_batches:
            yield from session.eval_batches(loader)
            return
        is_fed = session.fed_loader is not None and session.fed_loader.given is loader.given
        # Until there has been a backward pass, the loop may only have peeked at the loader that is being fed.
        if not is_fed and (session.has_trained or not self.trains_on(loader)):
            for batch in self.passed_on(loader, own_batches):
                updates = self.updates()
                yield batch
                if self.updates() != updates and not session.ending:
                    break  # a loop that trains without calling model.train()
            else:
                return
            if session.has_trained:
                session.give_up("it trains from more than one data loader")
        if not session.has_trained:
            from ..measure.feed import Feed

            if session.model is None:
                session.give_up("its model does not go through Accelerator.prepare")
            session.fed_loader = loader
            session.emit(events.Phase(phase="scan"))
            self.begin_trial(Feed(self, loader, session.config.scan_cache))
        for batch in session.batches:  # `yield from` would close the trial when the job leaves an epoch
            if batch is END_OF_EPOCH:
                return
            yield batch

    def passed_on(self, loader: Loader, own_batches: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        """The job's own batches, for as long as the trial's ending has time for them."""
        session = self.session
        batches = own_batches()
        for batch in session.ending.watched(loader, batches) if session.ending else batches:
            session.heartbeat.progress += 1
            updates = self.updates()
            yield batch
            if session.ending and self.updates() != updates:
                if session.fed_loader:
                    self.report(has_other_data=True)
                if session.ending.ends_epochs:
                    return

    def begin_trial(self, feed: Feed | OwnFeed) -> None:
        from ..measure.driver import TrialDriver

        self.session.batches = iter(())  # closes the trial that a peek began, which takes its hooks away
        self.session.is_feeding = True
        self.session.batches = TrialDriver(self, feed).run()
