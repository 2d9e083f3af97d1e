"""A loop of plain torch, on one device or under DDP or FSDP. DeepSpeed's API and Lightning run on these hooks too.

Updates are the optimizer's steps, and the accumulation is the backward passes between them. The probe feeds a
DataLoader if the script takes one batch for each backward pass from it. Otherwise the script feeds itself.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from .. import events
from ..patching import after_import
from ..session import Session
from . import torch_hooks
from .base import END_OF_EPOCH, Batch, DeepSpeedEngine, Loader, LoopState, TrainingLoop
from .steps import StepCounter

if TYPE_CHECKING:
    from torch.nn import Module

    from .model_calls import ModelCalls


class TorchLoop(TrainingLoop):
    kind = "torch"
    _calls: ModelCalls  # one for all loops, once torch is imported

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.steps = StepCounter(session)
        self.feeds_itself = False
        self.loader_batch: int | None = None  # of a loader that was fed, and then left to the script
        self.deepspeed_engine: DeepSpeedEngine | None = None
        self._models: list[Module] = []  # as they are wrapped
        self._fetches = 0  # from the loader that is fed
        self._open_epochs = 0

    def install(self) -> None:
        def watch_calls(_torch: object) -> None:
            from .model_calls import ModelCalls

            TorchLoop._calls = ModelCalls(self.session, self.in_charge)
            TorchLoop._calls.watch()

        after_import("torch", watch_calls)
        torch_hooks.install(self.session, self.in_charge)

    def state(self) -> LoopState:
        optimizers = [optimizer for reference in self.session.optimizers if (optimizer := reference())]
        return LoopState(models=self._models, optimizers=optimizers, skipped_update=self.steps.has_overflowed)

    def evaluate(self) -> tuple[events.Evaluated, int]:
        return events.Evaluated(unchecked="the trial did not reach any evaluation in the script"), 0

    def save(self) -> events.Saved:
        return events.Saved(unchecked="the trial did not reach any saving in the script")

    @property
    def engine(self) -> DeepSpeedEngine | None:
        return self.deepspeed_engine

    def count_updates(self) -> int:
        """Unlike `updates`, it rises by one, however many optimizers step."""
        return self.steps.updates if self.engine is None else self.updates()

    def measure_gradient(self) -> None:
        parts = (part for model in self._models for part in model.modules())
        if sharded := [part for part in parts if type(part).__name__ == "FullyShardedDataParallel"]:
            sharded[0].clip_grad_norm_(math.inf)  # torch's function would give the norm of this rank's shards
        else:
            super().measure_gradient()

    # Finding the model.

    def in_charge(self) -> TorchLoop | None:
        """The job's loop if it runs on these hooks. Until a library claims the job, that is this one."""
        loop = self.session.loop or self
        return loop if isinstance(loop, TorchLoop) else None

    def is_in_loop(self) -> bool:
        from ..same_training.exits import is_in_loop

        return is_in_loop()

    def trains(self, module: Module) -> bool:
        from .finding import weight_ids

        weights = weight_ids(self.state().optimizers)
        if self.session.model is not None:  # an engine's optimizer has flat copies
            weights.update(id(weight) for weight in self.model.parameters() if weight.requires_grad)
        return not weights.isdisjoint(map(id, module.parameters()))

    def find_models(self) -> list[Module]:
        from . import finding

        if self.engine is not None:
            return [self.engine]
        return finding.outermost_modules(finding.weight_ids(self.state().optimizers))

    def take_charge(self) -> bool:
        """Starts the rank with the model that the script has by now. Gives whether it has one."""
        from .. import ranks
        from . import finding

        session = self.session
        self._models = self.find_models()
        if not self._models:
            return False
        session.loop = self
        devices = {session.meter.device} if self.engine else finding.devices_of(self._models)
        spreads = any(type(model).__name__ == "DataParallel" and model.device_ids[1:] for model in self._models)
        if len(devices) > 1 or spreads:
            session.give_up("one process drives several GPUs; start one process for each GPU, with DDP or FSDP")
        if ranks.world_size() == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            session.give_up("its ranks each train alone; they join by torch.distributed.init_process_group")
        session.start_rank(devices.pop(), ranks.rank(), ranks.world_size())
        self.report()
        own_optimizers = self.state().optimizers[:1] if self.engine is None else []
        self.before_wrapping(finding.as_one(self._models), *own_optimizers)
        return True

    # Feeding.

    def trains_on(self, loader: Loader) -> bool:
        from ..same_training.exits import fetches_to_train

        torch = sys.modules["torch"]
        is_main = threading.current_thread() is threading.main_thread()  # or a thread fetches ahead
        if not (self.session.optimizers and torch.is_grad_enabled() and is_main and fetches_to_train()):
            return False
        return self.take_charge() and self._is_training()

    def batches(self, loader: Loader, own_batches: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        session = self.session
        if not (self.feeds_itself or session.has_trained) and self.trains_on(loader):
            self._begin_feeding(loader)
        fed = session.fed_loader
        skipped = 0
        # Some loops make a new loader for each epoch, and some evaluate on the one that they train on.
        if fed and fed.dataset is loader.dataset and sys.modules["torch"].is_grad_enabled() and self._is_training():
            fetches = self._fetches
            yield from self._fed_epoch()
            if not self.feeds_itself:
                return
            skipped = self._fetches - fetches  # so that each later update has the samples that it would have had
        has_trained_on_it = False
        while True:
            for batch in itertools.islice(self.passed_on(loader, own_batches), skipped, None):
                updates = self.updates()
                yield batch
                has_trained_on_it |= self.updates() != updates
                if has_trained_on_it and session.has_trained and not (self.feeds_itself or session.ending):
                    session.give_up("it trains from one data loader after another")
            if session.ending or not (self.feeds_itself and has_trained_on_it):  # a trial's epoch has no end
                return
            skipped = 0

    def _is_training(self) -> bool:
        return any(model.training for model in self._models)

    def _begin_feeding(self, loader: Loader) -> None:
        from .. import ranks
        from ..measure.feed import Feed

        session = self.session
        rows = math.inf if isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset) else 0
        with contextlib.suppress(TypeError):
            rows = rows or len(loader.dataset)
        most, fewest = ranks.largest(session, rows, -rows)
        # It draws on two loaders at once, or has batches of its own making, or each rank has other data.
        if self._open_epochs or not loader.micro_batch(ranks.world_size()) or not rows or most != -fewest:
            self._leave_to_script()
            return
        self._calls.stop()
        session.fed_loader = loader
        session.emit(events.Phase(phase="scan"))
        self._fetches = session.backward_passes
        self.begin_trial(Feed(self, loader, session.config.scan_cache))

    def _leave_to_script(self) -> None:
        session = self.session
        if session.fed_loader:
            self.loader_batch = session.fed_loader.micro_batch(1)
        session.batches = iter(())
        session.fed_loader = None
        self.feeds_itself = True
        self._calls.watch()

    def _fed_epoch(self) -> Iterator[Batch]:
        session = self.session
        self._open_epochs += 1
        try:
            while not self.feeds_itself:
                # A prefetcher would give an update the batch that was meant for the next.
                if self.count_updates() == 1 and self._fetches > session.backward_passes:
                    self._leave_to_script()
                elif (batch := [next(session.batches)])[0] is END_OF_EPOCH:
                    return
                else:
                    self._fetches += 1
                    yield batch.pop()  # a name would keep the batch alive
        finally:
            self._open_epochs -= 1
