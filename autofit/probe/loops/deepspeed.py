"""A loop on `deepspeed.initialize`. Lightning's and Fabric's engines are seen here too."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from .. import events
from ..patching import Original, around
from .base import DeepSpeedEngine
from .plain import TorchLoop

if TYPE_CHECKING:
    import torch

_ENGINE = "deepspeed.runtime.engine"


class DeepSpeedLoop(TorchLoop):
    kind = "deepspeed"

    def install(self) -> None:
        session = self.session

        # By then the engine has its config and its device, and the model has not moved.
        @around(_ENGINE, "DeepSpeedEngine._configure_distributed_model")
        def configure(original: Original, engine: DeepSpeedEngine, model: torch.nn.Module) -> object:
            if type(session.loop) is TorchLoop:  # the script has evaluated first
                session.loop = self
            loop = self.in_charge()
            if loop and (engine.client_optimizer or engine.optimizer_name()):  # a reference model has neither
                session.loop = loop
                _take_engine(loop, engine, model)
            return original(engine, model)

        @around(_ENGINE, "DeepSpeedEngine.backward")
        def backward(original: Original, engine: DeepSpeedEngine, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.in_charge() is None:
                return original(engine, loss, *args, **kwargs)
            with session.backward(loss, kwargs):
                return original(engine, loss, *args, **kwargs)

        @around(_ENGINE, "DeepSpeedEngine.step")
        def step(original: Original, engine: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
            if self.in_charge() and engine.is_gradient_accumulation_boundary():
                if engine.zero_optimization_stage():  # only the engine has the gradients
                    session.script_steps += 1
                else:
                    session.update_begins()
            return original(engine, *args, **kwargs)


def _take_engine(loop: TorchLoop, engine: DeepSpeedEngine, model: torch.nn.Module) -> None:
    from ..knobs import sharding
    from ..same_training.exits import script_frames

    session = loop.session
    if engine.mpu is not None or getattr(engine, "autotp_size", int)() > 1 or getattr(engine, "mesh_device", None):
        session.give_up("it uses tensor, sequence or pipeline parallelism, which cannot be vetted")
    if loop.engine is not None and not session.ending:
        session.give_up("it trains with more than one DeepSpeed engine, which cannot be vetted")
    loop.deepspeed_engine = engine
    session.start_rank(engine.device, engine.global_rank, engine.world_size)
    caller = script_frames()[0]
    loop.report(
        engine_where=f"{os.path.relpath(caller.f_code.co_filename)}:{caller.f_lineno}",
        engine_micro_batch=engine.train_micro_batch_size_per_gpu(),
    )
    precisions = {"bf16": engine.bfloat16_enabled(), "fp16": engine.fp16_enabled()}
    plan = events.EnginePlan(
        knobs=sharding.of_engine(engine)._asdict(),
        accumulation=engine.gradient_accumulation_steps(),
        engine_clipping=float(engine.gradient_clipping()),
        mixed_precision=next((name for name, is_on in precisions.items() if is_on), None),
    )
    session.emit_once(plan)
    loop.before_wrapping(model, engine.client_optimizer)
