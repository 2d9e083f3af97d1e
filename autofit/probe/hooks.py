"""Starts the probe in a process, with the hooks that every kind of training loop needs."""

from __future__ import annotations

import functools
import os
import random
import sys
import weakref
from types import ModuleType
from typing import Any

from . import events, failures, loops, parsers, patching, sandbox
from .config import CONFIG_VARIABLE, ProbeConfig
from .ending import saves
from .loops.base import TrainingLoop
from .measure import allocator_cap, counters
from .patching import Original, after_import, around
from .session import Session

UNFED_STEPS = 3  # optimizer steps that no trial drives, before the job counts as out of reach


def install() -> None:
    path = os.environ.get(CONFIG_VARIABLE)
    if not path:
        return
    session = Session(ProbeConfig.load(path))
    session.emit(events.Hello())
    patching.missing_hook_listeners.append(lambda error: session.give_up(str(error)))
    failures.watch(session)
    sandbox.install(session.config)
    if session.config.resumes:
        from .resumption import Resumption

        after_import("torch", functools.partial(_collect_optimizers, session))
        _use_cached_data(session)
        Resumption(session).install()
        return
    session.reads.install()
    parsers.watch(session)
    allocator_cap.watch()
    counters.watch()
    after_import("torch", functools.partial(_hook_torch, session))
    after_import("numpy.random", lambda module: module.seed(0))  # `datasets` shuffles and splits by it
    _use_cached_data(session)
    _hook_libraries(session)
    saves.watch(session)
    loops.install(session)


def _hook_torch(session: Session, torch: ModuleType) -> None:
    # A script without a seed still has to start from the same weights in each trial, or gradients cannot be compared.
    torch.default_generator.manual_seed(0)
    random.seed(0)

    def stepped(*_: object) -> None:
        session.optimizer_steps += 1
        if not session.is_feeding and session.optimizer_steps >= UNFED_STEPS:
            session.give_up(session.loop.why_unfed if session.loop else TrainingLoop.why_unfed)

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)
    _collect_optimizers(session, torch)

    @around(torch.optim.lr_scheduler, "OneCycleLR.get_lr")
    def get_rate(original: Original, scheduler: Any) -> object:
        """It raises after its last step, and a trial may make more updates than a short job."""
        if scheduler.last_epoch >= scheduler.total_steps:
            return [group["lr"] for group in scheduler.optimizer.param_groups]
        return original(scheduler)

    @around(torch.nn.utils, "clip_grad_norm_")
    def clip(original: Original, parameters: object, max_norm: float, *args: Any, **kwargs: Any) -> object:
        return session.clipped(max_norm, original(parameters, max_norm, *args, **kwargs))


def _collect_optimizers(session: Session, torch: ModuleType) -> None:
    """And their schedulers."""

    @around(torch.optim, "Optimizer.__init__")
    def make_optimizer(original: Original, optimizer: object, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not session.is_feeding:  # the probe makes some itself
            session.optimizers.append(weakref.ref(optimizer))

    # SequentialLR and ChainedScheduler do not call their base class's __init__.
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):

        @around(torch.optim.lr_scheduler, f"{name}.__init__")
        def make_scheduler(original: Original, scheduler: object, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            session.schedulers.append(scheduler)


def _use_cached_data(session: Session) -> None:
    @around("datasets.arrow_dataset", "Dataset.map")
    def from_cache(original: Original, *args: Any, **kwargs: Any) -> object:
        """A job that rebuilds its cache at every start (overwrite_cache) has done so in the first trial."""
        if session.config.has_caches and kwargs.get("load_from_cache_file") is False:
            kwargs["load_from_cache_file"] = True
        return original(*args, **kwargs)


def _hook_libraries(session: Session) -> None:
    @around("transformers.modeling_utils", "PreTrainedModel.post_init")
    def post_init(original: Original, model: object, *args: Any, **kwargs: Any) -> object:
        result = original(model, *args, **kwargs)
        if session.model is None:  # in case that loading the weights is what runs out of memory
            from .model import describe

            session.emit_once(describe(model, provisional=True))
        return result

    @around("transformers.generation.utils", "GenerationMixin.generate")
    def generate(original: Original, *args: Any, **kwargs: Any) -> object:
        session.has_generated = True
        return original(*args, **kwargs)

    @around("vllm.entrypoints.llm", "LLM.__init__")
    def init(*_: object, **__: object) -> None:
        session.give_up("it runs vLLM beside the training, which cannot be vetted")

    @around("peft.tuners.tuners_utils", "BaseTuner.inject_adapter")
    def inject(original: Original, *args: Any, **kwargs: Any) -> object:
        # Engines draw different amounts of random numbers while they load.
        sys.modules["torch"].manual_seed(0)
        return original(*args, **kwargs)
