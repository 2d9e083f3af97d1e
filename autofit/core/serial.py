"""Dataclasses to JSON and back."""

import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

from autofit.core.candidate import Candidate

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def build(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`. Unknown keys are passed over, so later versions may add some."""
    value: T = _convert(kind, data)
    return value


def _convert(kind: Any, data: Any) -> Any:
    if data is None or kind in (str, int, float, bool):
        return data
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if option is not type(None)]
        return _convert(options[0], data) if len(options) == 1 else data
    if origin in (list, tuple):
        return origin(_convert(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in data.items()}
    if kind is Candidate:
        return Candidate(data)
    if dataclasses.is_dataclass(kind):
        hints = _hints(typing.cast(Any, kind))
        names = [field.name for field in dataclasses.fields(kind) if field.name in data]
        return typing.cast(Any, kind)(**{name: _convert(hints[name], data[name]) for name in names})
    return kind(data) if origin is None and isinstance(kind, enum.EnumMeta) else data
