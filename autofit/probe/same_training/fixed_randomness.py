"""Makes a random loss the same under any split: every sample gets the same draw of noise, masks and time steps."""

from __future__ import annotations

import contextlib
import math
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..patching import Original

_rand = torch.rand


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """For loading and collating, which draw in more ways than can be replaced."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _uniform_row(name: str, like: Tensor) -> Tensor:
    """A longer row begins like a shorter one, so padding does not change what a sample draws."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    shape = like.shape[1:]
    return _rand(math.prod(shape), generator=generator, device="cpu", dtype=torch.float32).reshape(shape)


def _normal(row: Tensor, *_: object, **__: object) -> Tensor:
    return torch.special.ndtri(row.clamp(1e-6, 1 - 1e-6))


def _scaled_normal(
    row: Tensor, mean: Tensor | float = 0.0, std: Tensor | float = 1.0, *_: object, **__: object
) -> Tensor:
    return torch.as_tensor(mean).cpu() + torch.as_tensor(std).cpu() * _normal(row)


def _integer(row: Tensor, *args: object, **kwargs: object) -> Tensor:
    bounds = [bound for bound in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(bound, int)]
    low, high = [0, *bounds][-2:]
    return (low + row.double() * (high - low)).floor()


def _bernoulli(row: Tensor, chances: Tensor, p: float | None = None, **_: object) -> Tensor:
    chance = chances.cpu() if p is None else p
    return row < chance


# How to make the result of each of torch's random functions from uniform numbers.
_FROM_UNIFORM: dict[str, Any] = {
    "rand": lambda row, *_, **__: row,
    "rand_like": lambda row, *_, **__: row,
    "randn": _normal,
    "randn_like": _normal,
    "normal": _scaled_normal,
    "randint": _integer,
    "randint_like": _integer,
    "bernoulli": _bernoulli,
}


def _same_for_each_sample(name: str, original: Original) -> Original:
    def draw(*args: object, **kwargs: object) -> Tensor:
        drawn = original(*args, **kwargs)
        with torch.no_grad(), contextlib.suppress(TypeError, ValueError, RuntimeError):  # it then stays random
            drawn.copy_(_FROM_UNIFORM[name](_uniform_row(name, drawn), *args, **kwargs))
        return drawn

    return draw


@contextlib.contextmanager
def alike() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch.nn.functional, "dropout", lambda input, *_, **__: input))
        for name in _FROM_UNIFORM:
            undo.enter_context(mock.patch.object(torch, name, _same_for_each_sample(name, getattr(torch, name))))
        yield
