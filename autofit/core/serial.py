"""Dataclasses to JSON and back."""

import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

from autofit.core.candidate import Candidate

T = TypeVar("T")

_PLAIN = {str, int, float, bool, Any}  # JSON gives these as they are


def build(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`. Unknown keys are passed over, so later versions may add some."""
    value: T = _convert(kind, data)
    return value


def fields_of(instance: Any) -> dict[str, object]:
    """For `json.dumps(default=...)`. `dataclasses.asdict` would copy every item first."""
    return {name: getattr(instance, name) for name in _field_types(instance.__class__)}


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _instance(kind: Any, data: dict[str, Any]) -> Any:
    return kind(**{name: _convert(hint, data[name]) for name, hint in _field_types(kind).items() if name in data})


def _convert(kind: Any, data: Any) -> Any:
    if data is None or kind in _PLAIN:
        return data
    if dataclasses.is_dataclass(kind):
        return _instance(kind, data)
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if option is not type(None)]
        return _convert(options[0], data) if len(options) == 1 else data
    if origin in (list, tuple) and arguments[0] in _PLAIN:
        return origin(data)
    if origin in (list, tuple):
        return origin(_convert(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in data.items()}
    if kind is Candidate:
        return Candidate(data)
    return kind(data) if origin is None and isinstance(kind, enum.EnumMeta) else data
