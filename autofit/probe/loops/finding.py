"""Finds the model of a script that hands it to no library: it is whatever holds the weights of its optimizers."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence

import torch
from torch.nn import Module

from ..same_training.optimizer import weights_of

# By the wrapper's class, the attribute that has the model.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_original_module",
}


def weight_ids(optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
    return {id(weight) for optimizer in optimizers for weight in weights_of(optimizer)}


def outermost_modules(weights: set[int]) -> list[Module]:
    """Those that hold any of the weights and are part of no other, largest first."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), Module) and "_modules" in vars(item)]
    parts = {id(part) for module in modules for part in module._modules.values()}
    outermost = [module for module in modules if id(module) not in parts]
    held = {module: weights.intersection(map(id, module.parameters())) for module in outermost}
    found: list[Module] = []
    covered: set[int] = set()
    for module in sorted(outermost, key=lambda module: (-len(held[module]), -len(list(module.modules())))):
        if held[module] - covered:  # a second wrapper of the same model adds nothing
            found.append(module)
            covered |= held[module]
    return found


def unwrapped(module: Module) -> Module:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS:
            return unwrapped(getattr(module, _WRAPPERS[kind.__name__]))
    return module


def as_one(models: Sequence[Module]) -> Module:
    """A GAN, or an encoder with a head of its own, is one model here."""
    return unwrapped(models[0]) if len(models) == 1 else torch.nn.ModuleList(map(unwrapped, models))


def devices_of(models: Sequence[Module]) -> set[torch.device]:
    """Where they compute. The host counts only if nothing else does."""
    devices = {weight.device for model in models for weight in model.parameters()}
    accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
    is_sharded = any(type(part).__name__.startswith(("FSDP", "FullyS")) for one in models for part in one.modules())
    if not accelerators and is_sharded and torch.cuda.is_initialized():  # FSDP has offloaded the weights
        return {torch.device("cuda", torch.cuda.current_device())}
    return accelerators or {torch.device("cpu")}
