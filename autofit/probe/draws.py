"""Makes a random loss the same under any split: every sample gets the same draw of noise, masks and time steps."""

from __future__ import annotations

import contextlib
import math
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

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


def _uniform_row(name: str, like: Any) -> Any:
    """A longer row begins like a shorter one, so padding does not change what a sample draws."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    shape = like.shape[1:]
    return _rand(math.prod(shape), generator=generator, device="cpu", dtype=torch.float32).reshape(shape)


def _normal(row: Any, *_: Any, **__: Any) -> Any:
    return torch.special.ndtri(row.clamp(1e-6, 1 - 1e-6))


def _scaled_normal(row: Any, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Any:
    return torch.as_tensor(mean).cpu() + torch.as_tensor(std).cpu() * _normal(row)


def _integer(row: Any, *args: Any, **kwargs: Any) -> Any:
    bounds = [bound for bound in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(bound, int)]
    low, high = [0, *bounds][-2:]
    return (low + row.double() * (high - low)).floor()


def _bernoulli(row: Any, chances: Any, p: float | None = None, **_: Any) -> Any:
    return row < (chances.cpu() if p is None else p)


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


def _same_for_each_sample(name: str, original: Any) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        drawn = original(*args, **kwargs)
        with torch.no_grad(), contextlib.suppress(TypeError, ValueError, RuntimeError):  # it then stays random
            drawn.copy_(_FROM_UNIFORM[name](_uniform_row(name, drawn), *args, **kwargs))
        return drawn

    return draw


@contextlib.contextmanager
def alike() -> Iterator[None]:
    originals = {name: getattr(torch, name) for name in _FROM_UNIFORM}
    dropout = torch.nn.functional.dropout
    for name, original in originals.items():
        setattr(torch, name, _same_for_each_sample(name, original))
    torch.nn.functional.dropout = lambda input, *_, **__: input
    try:
        yield
    finally:
        torch.nn.functional.dropout = dropout
        for name, original in originals.items():
            setattr(torch, name, original)
