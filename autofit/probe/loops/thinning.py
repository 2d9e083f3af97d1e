"""Runs a model on one sample of a batch, and gives the script an output of the size that it expects.

That shows how a loop goes on, in a job that does not fit. Nothing is measured in such a call.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn import Module

from ..measure import sample_sizes

Arguments = tuple[Any, ...]


def count_samples(inputs: Any) -> int:
    """By the first dimension of the first tensor. Detection models take a list of pictures. 0 if it cannot be told."""
    first = inputs[0] if isinstance(inputs, tuple) and inputs else None
    if isinstance(first, list) and first and all(getattr(item, "ndim", 0) == 3 for item in first):
        return len(first)
    return next((len(tensor) for tensor in sample_sizes.tensors(inputs) if tensor.dim()), 0)


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value) if value.dim() else value
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key in list(value):
            value[key] = _mapped(value[key], change)
    elif isinstance(value, (list, tuple)):
        items = [_mapped(item, change) for item in value]
        value = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def thin_call(module: Module, args: Arguments, kwargs: dict[str, Any]) -> Arguments:
    """From a forward pre-hook. Changes `kwargs` in place, and gives the new `args`."""
    samples = count_samples(args or kwargs)
    # BatchNorm refuses a single sample, and it keeps the job's micro-batch in any case.
    if samples < 2 or any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in module.modules()):
        return args

    def first_sample(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:1] if len(tensor) == samples else tensor

    def widen(_module: Module, _inputs: object, output: Any) -> Any:
        handle.remove()
        parts = output.values() if isinstance(output, Mapping) else [output]
        # A script that gets its loss hardly uses the logits, which are large, so a view will do.
        has_loss = any(tensor.dim() == 0 for tensor in sample_sizes.tensors(list(parts)))

        def repeated(tensor: torch.Tensor) -> torch.Tensor:
            if has_loss and len(tensor) == 1:
                return tensor.expand(samples, *tensor.shape[1:])
            return torch.cat([tensor] * samples)

        return _mapped(output, repeated)

    handle = module.register_forward_hook(widen)
    kwargs.update(_mapped(kwargs, first_sample))
    return tuple(_mapped(args, first_sample))
