"""The hooks on torch's loader, backward pass, optimizers and FSDP, for `plain.TorchLoop` and its subclasses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..patching import Original, after_import, around
from ..session import Session
from .base import Batch, Loader

if TYPE_CHECKING:
    import torch

    from .plain import TorchLoop

    InCharge = Callable[[], TorchLoop | None]  # None where the job's loop has hooks of its own

_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"
_OTHER_PARALLELISM = (
    ("torch.distributed.tensor.parallel.style", "ColwiseParallel._apply"),
    ("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__"),
)


class _Batches:
    """What iterating a DataLoader gives. Like torch's own iterator, it has a length."""

    def __init__(self, loader: torch.utils.data.DataLoader, batches: Iterator[Batch]) -> None:
        self._loader = loader
        self._batches = batches

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def install(session: Session, in_charge: InCharge) -> None:
    _hook_loader(in_charge)
    _hook_updates(session, in_charge)
    _hook_wrappers(session, in_charge)


def _hook_loader(in_charge: InCharge) -> None:
    def lazily(loader: Loader, own_batches: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        """A script may make its iterator before its model, so whose loop it is shows only at the first fetch."""
        loop = in_charge()
        yield from loop.batches(loader, own_batches) if loop else own_batches()

    @around("torch", "utils.data.DataLoader.__iter__")
    def iterate(original: Original, loader: torch.utils.data.DataLoader) -> object:
        from torch.utils.data import get_worker_info

        if in_charge() is None or get_worker_info():
            return original(loader)
        return _Batches(loader, lazily(Loader(loader), functools.partial(original, loader)))


def _hook_updates(session: Session, in_charge: InCharge) -> None:
    @around("torch", "autograd.backward")
    def backward(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        loop = in_charge()
        if loop is None or session.in_backward:  # checkpointing makes passes of its own
            original(tensors, *args, **kwargs)
            return
        with session.backward(loop.steps.unscaled(tensors), {}):
            original(tensors, *args, **kwargs)

    @around("torch", "amp.GradScaler.scale")
    def scale(original: Original, scaler: torch.amp.GradScaler, outputs: object) -> object:
        if (loop := in_charge()) and scaler.is_enabled():
            loop.steps.scaler = scaler
        return original(scaler, outputs)

    @around("torch", "amp.GradScaler.step")
    def scaler_step(original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> object:
        if (loop := in_charge()) and scaler.is_enabled():
            loop.steps.before_scaler_step(scaler, optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    def before_step(_optimizer: object, _args: object, kwargs: dict[str, Any]) -> None:
        # With a closure, the last backward pass is yet to come.
        if (loop := in_charge()) and loop.engine is None and not kwargs.get("closure"):
            loop.steps.before_step()

    after_import("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(before_step))


def _hook_wrappers(session: Session, in_charge: InCharge) -> None:
    @around(_FSDP, "FullyShardedDataParallel.__init__")
    def wrap(original: Original, wrapper: object, *args: Any, **kwargs: Any) -> None:
        from ..model import adopt

        model = args[0] if args else kwargs["module"]
        # It flattens the weights. Its calls for the layers come after the one for the whole, and a script's before.
        if (loop := in_charge()) and (session.model is None or session.model in list(model.modules())[1:]):
            adopt(loop, model)
        original(wrapper, *args, **kwargs)

    @around(_FSDP, "FullyShardedDataParallel.clip_grad_norm_")
    def clip(original: Original, model: object, max_norm: float, *args: Any, **kwargs: Any) -> object:
        return session.clipped(max_norm, original(model, max_norm, *args, **kwargs))

    def refuse(original: Original, *args: Any, **kwargs: Any) -> object:
        if in_charge():
            session.give_up("it uses tensor or pipeline parallelism, which cannot be vetted")
        return original(*args, **kwargs)

    for module, name in _OTHER_PARALLELISM:
        around(module, name, optional=True)(refuse)  # both are private
