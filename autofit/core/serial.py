"""Dataclasses to JSON and back."""

import dataclasses
import enum
import functools
import json
import types
import typing
from typing import Any, TypeVar

from autofit.core.candidate import Candidate, Value

T = TypeVar("T")

_PLAIN = {str, int, float, bool, Any}  # JSON gives these as they are
_NUMBER = (int, float)
_SHAPES: dict[Any, Any] = {list: list, tuple: list, str: str, type(None): type(None)}
_SHAPES |= dict.fromkeys((int, float, bool), _NUMBER)


def build(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`. Unknown keys are passed over, so later versions may add some."""
    value: T = _convert(kind, data)
    return value


def check(kind: Any, data: Any, name: str = "it") -> None:
    """Raises ValueError, with the key, where JSON that a person may have edited does not have the type's shape."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if _has_shape(option, data)]
        check((options or arguments)[0], data, name)
    elif not _has_shape(kind, data):
        raise ValueError(f"{name} cannot be {json.dumps(data)[:40]}")
    elif dataclasses.is_dataclass(kind):
        _check_fields(kind, data, name)
    elif origin in (list, tuple):
        for item in data:
            check(arguments[0], item, f"an item of {name}")
    elif origin is dict or kind is Candidate:
        for key, item in data.items():
            check(arguments[1] if arguments else Value, item, f"{name}.{key}")


def _check_fields(kind: Any, data: dict[str, Any], name: str) -> None:
    for key, hint in _field_types(kind).items():
        if key in data:
            check(hint, data[key], key if name == "it" else f"{name}.{key}")


def _has_shape(kind: Any, data: Any) -> bool:
    plain = typing.get_origin(kind) or kind
    if dataclasses.is_dataclass(kind) or plain in (dict, Candidate):
        return isinstance(data, dict)
    if isinstance(kind, enum.EnumMeta):
        return data in [member.value for member in kind]  # type: ignore[var-annotated]
    return isinstance(data, _SHAPES.get(plain, object))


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
