"""A loop that the script writes itself around an Accelerator. Trainer runs on these hooks too."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import events
from ..patching import Original, around, lookup
from ..session import Session
from .base import Batch, DeepSpeedEngine, Loader, LoopState, TrainingLoop

if TYPE_CHECKING:
    import torch
    from accelerate import Accelerator, PartialState
    from accelerate.data_loader import DataLoaderAdapter
    from accelerate.optimizer import AcceleratedOptimizer

LOADER_CLASSES = ("DataLoaderShard", "DataLoaderDispatcher")


class PreparedLoader(Loader):
    """A loader that `Accelerator.prepare` has wrapped."""

    def __init__(self, given: DataLoaderAdapter) -> None:
        super().__init__(given.base_dataloader)
        self.given = given
        self.is_dealt_by_first_rank = type(given).__name__ == "DataLoaderDispatcher"
        self.sampler = getattr(self.sampler, "batch_sampler", self.sampler)  # inside a BatchSamplerShard
        if type(self.dataset).__name__ == "IterableDatasetShard":
            self.dataset = self.dataset.dataset

    def micro_batch(self, world_size: int) -> int | None:
        size = super().micro_batch(world_size)
        if size and (lookup(self.base.batch_sampler, "split_batches") or lookup(self.given, "split_batches")):
            return size // world_size
        return size

    def to_device(self, batch: Batch) -> Batch:
        device = self.given.state.device if self.is_dealt_by_first_rank else getattr(self.given, "device", None)
        if device is None:
            return batch
        return sys.modules["accelerate.utils"].send_to_device(batch, device, non_blocking=self.given._non_blocking)

    def begin(self) -> None:
        self.given.begin()

    def end(self) -> None:
        self.given.end()


class AccelerateLoop(TrainingLoop):
    kind = "accelerate"
    why_unfed = "it makes an Accelerator, but does not train from a data loader that Accelerator.prepare has wrapped"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.accelerator: Accelerator = None  # the last that the job has made or prepared something with
        self._prepared_loaders: list[DataLoaderAdapter] = []

    def state(self) -> LoopState:
        accelerator = self.accelerator
        return LoopState(
            models=accelerator._models,
            optimizers=accelerator._optimizers,
            accumulation=accelerator.gradient_accumulation_steps,
            ends_epoch_with_update=accelerator.gradient_state.sync_with_dataloader,
            skipped_update=bool(accelerator.optimizer_step_was_skipped),
        )

    def evaluate(self) -> tuple[events.Evaluated, int]:
        from ..measure.eval_and_save import evaluate_model

        others = [loader for loader in self._prepared_loaders if lookup(loader, "base_dataloader") is not self.loader]
        return evaluate_model(self, others), 0

    def save(self) -> events.Saved:
        from ..measure.eval_and_save import check_gathered

        return check_gathered(self.session, self.accelerator.get_state_dict(self.accelerator._models[0]) or {})

    @property
    def engine(self) -> DeepSpeedEngine | None:
        return lookup(self.accelerator, "deepspeed_engine_wrapped.engine")

    def measure_gradient(self) -> None:
        if self.accelerator._models:
            self.accelerator.clip_grad_norm_(self.accelerator._models[0].parameters(), math.inf)

    def _in_charge(self) -> AccelerateLoop:
        """This loop, unless the job has made a Trainer."""
        if not isinstance(self.session.loop, AccelerateLoop):
            self.session.loop = self
        return self.session.loop

    def install(self) -> None:
        session = self.session

        @around("accelerate.state", "PartialState.__init__")
        def make_state(original: Original, state: PartialState, *args: Any, **kwargs: Any) -> None:
            original(state, *args, **kwargs)
            # accelerate's launcher and logger make a state too. With no backend they are no rank.
            if session.is_rank or state.backend or "accelerate.commands.launch" not in sys.modules:
                session.start_rank(state.device, state.process_index, state.num_processes)

        @around("accelerate.accelerator", "Accelerator.__init__")
        def init(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> None:
            if "log_with" in kwargs:
                kwargs["log_with"] = None
            original(accelerator, *args, **kwargs)
            self._in_charge().accelerator = accelerator
            parallelism = lookup(accelerator.state, "parallelism_config")  # from accelerate 1.10
            if getattr(parallelism, "tp_size", 1) > 1:
                session.give_up("it uses tensor parallelism, which cannot be vetted")
            session.ring_ranks = getattr(parallelism, "cp_size", 1)
            session.ulysses_ranks = getattr(parallelism, "sp_size", 1)
            if accelerator.num_processes == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1:
                cure = "on CPU, ranks join only with use_cpu or ACCELERATE_USE_CPU"
                session.give_up(f"its ranks each train alone; {cure}")
            session.emit_once(_engine_plan(accelerator, session))

        @around("accelerate.accelerator", "Accelerator.prepare")
        def prepare(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> object:
            self._in_charge().accelerator = accelerator
            self._in_charge().before_wrapping(*args)
            return original(accelerator, *args, **kwargs)

        @around("accelerate.accelerator", "Accelerator.prepare_data_loader")
        def prepare_data_loader(original: Original, *args: Any, **kwargs: Any) -> DataLoaderAdapter:
            self._prepared_loaders.append(original(*args, **kwargs))
            return self._prepared_loaders[-1]

        @around("accelerate.accelerator", "Accelerator.backward")
        def backward(original: Original, accelerator: Accelerator, loss: torch.Tensor, **kwargs: Any) -> None:
            with session.backward(loss, kwargs):
                original(accelerator, loss, **kwargs)

        @around("accelerate.accelerator", "Accelerator.clip_grad_norm_")
        def clip(
            original: Original, accelerator: object, parameters: object, max_norm: float, *args: Any, **kwargs: Any
        ) -> object:
            return session.clipped(max_norm, original(accelerator, parameters, max_norm, *args, **kwargs))

        @around("accelerate.optimizer", "AcceleratedOptimizer.step")
        def step(original: Original, optimizer: AcceleratedOptimizer, *args: Any, **kwargs: Any) -> object:
            if optimizer.gradient_state.sync_gradients:
                session.update_begins()
            return original(optimizer, *args, **kwargs)

        @around("accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper.step")
        def deepspeed_step(original: Original, *args: Any, **kwargs: Any) -> object:
            session.script_steps += 1  # the engine has updated already, within the backward pass
            return original(*args, **kwargs)

        def iterate(original: Original, loader: DataLoaderAdapter) -> Iterator[Batch]:
            return self._in_charge().batches(PreparedLoader(loader), functools.partial(original, loader))

        for name in LOADER_CLASSES:
            around("accelerate.data_loader", f"{name}.__iter__")(iterate)


def _engine_plan(accelerator: Accelerator, session: Session) -> events.EnginePlan:
    from ..knobs import sharding

    deepspeed = lookup(accelerator.state, "deepspeed_plugin")
    fsdp = lookup(accelerator.state, "fsdp_plugin")
    layout = sharding.Layout()
    clipping = None
    if deepspeed is not None:
        clipping = deepspeed.deepspeed_config.get("gradient_clipping", "auto")
        layout = sharding.of_zero(deepspeed.deepspeed_config.get("zero_optimization", {}))
    elif fsdp is not None:
        # FSDP2 has a switch where FSDP1 has a strategy, and a policy with `pin_memory` where it has `offload_params`.
        strategy = fsdp.sharding_strategy or getattr(fsdp, "reshard_after_forward", True)
        by_switch = "fsdp_full" if strategy else "fsdp_grad"
        offloads = getattr(fsdp.cpu_offload, "offload_params", hasattr(fsdp.cpu_offload, "pin_memory"))
        layout = sharding.of_fsdp(sharding.FSDP1_STRATEGIES.get(lookup(strategy, "name"), by_switch), offloads)
    return events.EnginePlan(
        knobs={**layout._asdict(), "sequence_split": session.ring_ranks, "ulysses_split": session.ulysses_ranks},
        accumulation=accelerator.gradient_accumulation_steps,
        engine_clipping=clipping,
        mixed_precision=accelerator.mixed_precision,
        fsdp_version=fsdp and getattr(fsdp, "fsdp_version", 1),
    )
