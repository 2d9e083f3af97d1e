"""Lightning's Trainer, with or without LightningCLI. Its own validation and checkpoints run when the trial ends."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import re
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .. import events
from ..patching import Original, after_import, around, lookup
from .base import Course, Loader, LoopState
from .plain import TorchLoop

if TYPE_CHECKING:
    from torch.nn import Module

_AVERAGES = re.compile(r"EMA|(?<![a-z])ema(?![a-z])")
_COUNTS_UPDATES = re.compile(r"global_step|accumulate")
_MIXED = {"bf16-mixed": "bf16", "16-mixed": "fp16"}


def start_with_strategy(loop: TorchLoop, strategy: Any) -> None:
    """Reports what Trainer's or Fabric's strategy is about to do, for a job that has no room for it."""
    from ..knobs import sharding

    session = loop.session
    classes = {kind.__name__ for kind in type(strategy).__mro__}
    if "DataParallelStrategy" in classes:
        session.give_up("one process drives several GPUs; use the strategy ddp")
    if lookup(strategy, "_start_method") == "fork":
        session.give_up("its ranks are forked; use the strategy ddp")
    session.loop = loop
    session.start_rank(strategy.root_device, lookup(strategy, "global_rank") or 0, lookup(strategy, "world_size") or 1)
    layout = sharding.Layout()
    if "FSDPStrategy" in classes:
        name = sharding.FSDP1_STRATEGIES.get(strategy.sharding_strategy.name, "none")
        layout = sharding.of_fsdp(name, strategy.cpu_offload.offload_params)
    elif "DeepSpeedStrategy" in classes:
        layout = sharding.of_zero(strategy.config.get("zero_optimization", {}))
    precision = lookup(strategy, "precision_plugin.precision") or lookup(strategy, "precision.precision")
    plan = events.EnginePlan(
        knobs={} if "ModelParallelStrategy" in classes else layout._asdict(),  # the script then shards by itself
        accumulation=lookup(strategy, "lightning_module.trainer.accumulate_grad_batches"),
        mixed_precision=_MIXED.get(precision, "no"),
        fsdp_version=1,
    )
    session.emit_once(plan)
    loop.report()


def _periods_in_batches(trainer: Any) -> dict[str, int]:
    """What acts on the training every so many batches, and so would act more often under a smaller micro-batch."""
    periods = {}
    has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
    if isinstance(trainer.val_check_interval, int) and (trainer.early_stopping_callback or has_plateau):
        periods["number of updates between the validations that steer it"] = trainer.val_check_interval
    for owner in (trainer.lightning_module, *trainer.callbacks):
        with contextlib.suppress(OSError, TypeError):  # it has no source
            source = inspect.getsource(owner.on_train_batch_end)
            if _AVERAGES.search(f"{type(owner).__name__} {source}") and not _COUNTS_UPDATES.search(source):
                periods["number of updates between the steps of its weights' average"] = 1
    return periods


class LightningLoop(TorchLoop):
    kind = "lightning"
    why_unfed = "its training_step calls no torch module with the weights that it trains"
    _trainer: Any  # once this is the session's loop
    _course: Course | None = None

    def state(self) -> LoopState:
        return dataclasses.replace(super().state(), course=self._course)

    def find_models(self) -> list[Module]:
        return [self._trainer.strategy.model]

    def is_in_loop(self) -> bool:
        return bool(self._trainer.training)

    def trains_on(self, loader: Loader) -> bool:
        loaders = lookup(self._trainer, "fit_loop._combined_loader.flattened")
        return self.is_in_loop() and loaders == [loader.given] and self.take_charge()

    def _is_training(self) -> bool:
        return self.is_in_loop()

    def prolong(self) -> None:
        trainer = self._trainer
        loop = trainer.fit_loop
        accumulation = trainer.accumulate_grad_batches
        limits = [trainer.max_steps] if trainer.max_steps > 0 else []
        if trainer.max_epochs > 0 and math.isfinite(loop.max_batches):
            limits.append(trainer.max_epochs * math.ceil(loop.max_batches / accumulation))
        periods = {name: batches / accumulation for name, batches in _periods_in_batches(trainer).items()}
        self._course = Course(max_updates=min(limits, default=0), epochs=0, accumulation=accumulation, settings=periods)
        callbacks = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        self.report(thaws_weights="BaseFinetuning" in callbacks)
        self.report(has_host_optimizer=any("DeepSpeedCPU" in type(one).__name__ for one in self.state().optimizers))
        loop.epoch_loop.max_steps = loop.max_epochs = -1
        if not self.feeds_itself:
            self._end_epoch_after(math.inf)

    def _end_epoch_after(self, batches: float) -> None:
        """Counted from the batch that is being fetched. Validation comes at the end, and not before."""
        trainer = self._trainer
        fetcher = trainer.fit_loop._data_fetcher
        fetcher.length = fetcher.fetched + batches
        last = trainer.fit_loop.epoch_loop.batch_progress.current.ready + batches
        trainer.fit_loop.max_batches = trainer.val_check_batch = last
        trainer.limit_train_batches = 1.0
        trainer._val_check_time_interval = None
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1

    def wind_down(self, window: int) -> None:
        trainer = self._trainer
        trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = 0
        trainer.check_val_every_n_epoch = 1
        self._end_epoch_after(window)
        for callback in trainer.checkpoint_callbacks:
            if lookup(callback, "_every_n_train_steps") or lookup(callback, "_train_time_interval"):
                callback._every_n_train_steps = 1
            elif lookup(callback, "_every_n_epochs"):
                callback._every_n_epochs = 1

    def install(self) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            self._hook_package(package)
        after_import("torch.optim.optimizer", self._hook_closures)

    def _hook_package(self, package: str) -> None:
        session = self.session

        # By then the ranks have joined, and the model is whole and not yet wrapped.
        @around(f"{package}.trainer.call", "_call_configure_model")
        def configure_model(original: Original, trainer: Any) -> None:
            if trainer.state.fn != "fit" or session.has_trained:
                original(trainer)
                return
            self._trainer = trainer
            start_with_strategy(self, trainer.strategy)
            self.report(
                optimizes_manually=not trainer.lightning_module.automatic_optimization,
                clips_by_norm=bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm != "value",
            )
            original(trainer)
            self.before_wrapping(trainer.lightning_module)
            if not session.config.confirms:  # this launch must get as far as the loop
                trainer.num_sanity_val_steps = 0

        @around(f"{package}.loops.fit_loop", "_select_data_fetcher")
        def select_fetcher(original: Original, *args: Any, **kwargs: Any) -> object:
            fetcher = original(*args, **kwargs)
            fetcher.prefetch_batches = 0  # it would fetch one ahead from a stream
            return fetcher

        # Its search for a learning rate or a batch size trains too, and would be taken for the training.
        for name in ("lr_find", "scale_batch_size"):

            @around(f"{package}.tuner.tuning", f"Tuner.{name}")
            def tune(*_: object, **__: object) -> None:
                session.give_up("it runs Lightning's Tuner first; give it the value that the Tuner finds")

    def _hook_closures(self, module: ModuleType) -> None:
        """Lightning makes an update's last backward pass within the optimizer's step, after the probe's hooks on it."""

        def closure_first(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            closure = kwargs.get("closure")
            if self.session.loop is self and closure and type(optimizer).__name__ != "LBFGS":
                loss = closure()
                kwargs["closure"] = lambda: loss
                self.steps.before_step()

        module.register_optimizer_step_pre_hook(closure_first)
