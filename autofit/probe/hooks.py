"""Connects a Session to torch and accelerate, on which Trainer and plain loops both rest."""

from __future__ import annotations

import atexit
import importlib
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from . import allocator_variable, old_torch, parsers, trackers, trainer_hooks
from .events import CONFIG_VARIABLE, ProbeConfig
from .patching import after_import, around
from .session import Session

ENDLESS = 10**9
UNFED_STEPS = 3  # optimizer steps without a loader of accelerate's before the job counts as out of reach


def install() -> None:
    path = os.environ.get(CONFIG_VARIABLE)
    if not path:
        return
    session = Session(ProbeConfig.load(path))
    session.emit("hello")
    session.heartbeat.report_failures()
    session.overlay.install()
    session.reads.install()
    trackers.silence(session.plan.scratch)
    parsers.watch(session)
    allocator_variable.watch()
    trainer_hooks.install(session)
    after_import("torch", lambda torch: _torch(session, torch))
    after_import("torch", old_torch.watch_fractions)
    after_import("numpy.random", lambda module: module.seed(0))  # `datasets` shuffles and splits by it
    after_import("datasets.arrow_dataset", lambda module: _datasets(session, module))
    after_import("transformers.generation.utils", lambda module: _generation(session, module))
    after_import("vllm.entrypoints.llm", lambda module: _vllm(session, module))
    after_import("peft.tuners.tuners_utils", _peft)
    after_import("accelerate.state", lambda module: _state(session, module))
    after_import("accelerate.accelerator", lambda module: _accelerator(session, module))
    after_import("accelerate.optimizer", lambda module: _optimizer(session, module))
    after_import("accelerate.utils.deepspeed", lambda module: _deepspeed(session, module))
    after_import("accelerate.data_loader", lambda module: _loaders(session, module))


def _late(name: str) -> Any:
    """One of the probe's modules that import torch."""
    return importlib.import_module(f"{__package__}.{name}")


def _torch(session: Session, torch: Any) -> None:
    # A script without a seed still has to start from the same weights in each trial, or gradients cannot be compared.
    torch.default_generator.manual_seed(0)
    random.seed(0)

    def stepped(*_: Any) -> None:
        session.optimizer_steps += 1
        if not session.feeding and session.optimizer_steps >= UNFED_STEPS:
            session.give_up("it does not train from a data loader that Trainer or Accelerator.prepare has wrapped")

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)

    def first_forward(*_: Any) -> None:
        """A loop that the probe does not feed has no phases otherwise."""
        if not torch.compiler.is_compiling():
            hook.remove()
            session.emit("forward")

    hook = torch.nn.modules.module.register_module_forward_pre_hook(first_forward)

    # SequentialLR and ChainedScheduler do not call their base class's __init__.
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):

        @around(getattr(torch.optim.lr_scheduler, name), "__init__")
        def make_scheduler(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            session.schedulers.append(scheduler)

    @around(torch.nn.utils, "clip_grad_norm_")
    def clip(original: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        norm = original(parameters, max_norm, *args, **kwargs)
        if session.on_clip:
            session.on_clip(max_norm, norm)
        return norm


def _datasets(session: Session, module: Any) -> None:
    def from_cache(original: Any, *args: Any, **kwargs: Any) -> Any:
        """A job that rebuilds its cache at every start (overwrite_cache) has done so in the first trial."""
        rebuilds = session.plan.has_caches and kwargs.get("load_from_cache_file") is False
        return original(*args, **{**kwargs, "load_from_cache_file": True} if rebuilds else kwargs)

    around(module.Dataset, "map")(from_cache)


def _generation(session: Session, module: Any) -> None:
    @around(module.GenerationMixin, "generate")
    def generate(original: Any, *args: Any, **kwargs: Any) -> Any:
        session.generated = True
        return original(*args, **kwargs)


def _vllm(session: Session, module: Any) -> None:
    @around(module.LLM, "__init__")
    def init(*_: Any, **__: Any) -> None:
        session.give_up("it runs vLLM beside the training, which cannot be vetted")


def _peft(module: Any) -> None:
    @around(module.BaseTuner, "inject_adapter")
    def inject(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Engines draw different amounts of random numbers while they load.
        sys.modules["torch"].manual_seed(0)
        return original(*args, **kwargs)


def _state(session: Session, module: Any) -> None:
    @around(module.PartialState, "__init__")
    def init(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        original(state, *args, **kwargs)
        # accelerate's launcher and logger make a state too. With no backend they are no rank.
        if session.meter is None and (state.backend or "accelerate.commands.launch" not in sys.modules):
            session.emit.rank = state.process_index
            session.heartbeat.start()
            session.meter = _late("meters").start(session, state)
            atexit.register(_ended_by_itself, session, os.getpid())
        elif session.meter is not None and session.meter.device.type != state.device.type:
            session.meter.close()  # TrainingArguments(use_cpu=True) has replaced an earlier state
            session.meter = _late("meters").start(session, state)


def _ended_by_itself(session: Session, pid: int) -> None:
    if os.getpid() == pid:
        session.meter.close()  # an interpreter that exits with torch's profiler on dies of SIGSEGV


def _accelerator(session: Session, module: Any) -> None:
    accelerator_class = module.Accelerator

    @around(accelerator_class, "__init__")
    def init(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **{**kwargs, **({"log_with": None} if "log_with" in kwargs else {})})
        session.accelerator = accelerator
        parallelism = getattr(accelerator.state, "parallelism_config", None)
        if any(getattr(parallelism, f"{kind}_size", 1) > 1 for kind in ("tp", "cp", "sp")):
            session.give_up("it uses tensor or context parallelism, which cannot be vetted")
        if accelerator.num_processes == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            session.give_up("its ranks each train alone; on CPU, ranks join only with use_cpu or ACCELERATE_USE_CPU")
        session.fact("accelerator", **_late("live").planned(accelerator))

    @around(accelerator_class, "prepare")
    def prepare(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules["torch"]
        session.accelerator = accelerator
        for item in args:
            if isinstance(item, torch.nn.Module) and session.model is None:
                _late("model").adopt(session, item)
            elif isinstance(item, torch.optim.Optimizer):
                session.fact("own_optimizer", optimizer=_late("check").describe_optimizer(item))
        return original(accelerator, *args, **kwargs)

    @around(accelerator_class, "prepare_data_loader")
    def prepare_data_loader(original: Any, *args: Any, **kwargs: Any) -> Any:
        session.loaders.append(original(*args, **kwargs))
        return session.loaders[-1]

    @around(accelerator_class, "backward")
    def backward(original: Any, accelerator: Any, loss: Any, **kwargs: Any) -> None:
        if session.generated and session.feeding:
            session.give_up("it generates while it trains, which cannot be vetted")
        session.in_backward = True
        original(accelerator, loss, **kwargs)
        session.in_backward, session.trained = False, session.feeding
        session.heartbeat.progress += 1
        if session.after_backward:
            session.after_backward(loss, kwargs)

    @around(accelerator_class, "clip_grad_norm_")
    def clip(original: Any, accelerator: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        listener, session.on_clip = session.on_clip, None  # it calls torch's, which is hooked too
        norm = original(accelerator, parameters, max_norm, *args, **kwargs)
        session.on_clip = listener
        if listener:
            listener(max_norm, norm)
        return norm


def _optimizer(session: Session, module: Any) -> None:
    @around(module.AcceleratedOptimizer, "step")
    def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer.gradient_state.sync_gradients:
            if session.before_update:
                session.before_update()
            session.wrapper_steps += 1
        return original(optimizer, *args, **kwargs)


def _deepspeed(session: Session, module: Any) -> None:
    @around(module.DeepSpeedOptimizerWrapper, "step")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        session.wrapper_steps += 1
        return original(*args, **kwargs)


def _loaders(session: Session, module: Any) -> None:
    def iterate(original: Any, loader: Any) -> Iterator[Any]:
        if session.evaluating:
            yield from session.evaluating(loader)
            return
        # A loop that only peeks at a loader leaves it before any backward pass.
        undecided = not session.trained and session.trainer is None
        if loader is not session.fed_loader and (
            (session.feeding and not undecided) or not _trains_on(session, loader)
        ):
            for batch in _pass_through(session, original, loader):
                updates = session.updates()
                yield batch
                if session.updates() != updates:
                    break  # a loop that trains without calling model.train()
            else:
                return
            if session.trained and session.feeding:
                session.give_up("it trains from more than one data loader")
        if loader is not session.fed_loader or not session.trained:
            session.fed_loader, session.batches = loader, _late("driver").TrialDriver(session, loader).run()
        for batch in session.batches:
            yield batch

    def length(original: Any, loader: Any) -> Any:
        # Trainer counts the updates of an epoch beforehand, and would end a trial at the last one.
        return ENDLESS if loader is session.train_loader else original(loader)

    for loader_class in (module.DataLoaderShard, module.DataLoaderDispatcher):
        around(loader_class, "__iter__")(iterate)
        around(loader_class, "__len__")(length)


def _pass_through(session: Session, original: Any, loader: Any) -> Iterator[Any]:
    for batch in original(loader):
        session.heartbeat.progress += 1
        yield batch


def _trains_on(session: Session, loader: Any) -> bool:
    if session.trainer is not None:
        return loader is session.train_loader
    return session.model is not None and session.model.training and sys.modules["torch"].is_grad_enabled()
