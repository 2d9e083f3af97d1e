"""Writes autofit/result.schema.json from the dataclasses:  python -m scripts.write_schema"""

from __future__ import annotations

import dataclasses
import enum
import json
import types
import typing
from pathlib import Path
from typing import Any

from autofit.core.candidate import Candidate
from autofit.core.result import CHECKS, FORMAT, Result

PATH = Path(__file__).resolve().parents[1] / "autofit/result.schema.json"
_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FOR_REUSE = ("fingerprint", "adopted", "steering", "facts", "edits")  # their inner keys may change
_PROMISED = (
    *("format", "status", "knobs", "global_batch", "world_size", "command", "env", "samples_per_second"),
    *("tokens_per_second", "peak_device_bytes", "peak_host_bytes", "changes_training", "checked", "unchecked"),
    *("proposals", "launches", "tuning_seconds"),
)


def _of(kind: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if all(option in _PLAIN for option in arguments):
            return {"type": [_PLAIN[option] for option in arguments]}
        return {"anyOf": list(map(_of, arguments))}
    if origin in (list, tuple):
        return {"type": "array", "items": _of(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of(arguments[1])}
    if dataclasses.is_dataclass(kind) or kind is Candidate:
        hints = {name: hint for name, hint in typing.get_type_hints(kind).items() if not name.startswith("_")}
        own = {name: {"type": ["object", "null"]} if name in _FOR_REUSE else _of(hint) for name, hint in hints.items()}
        if "checked" in own:
            own["checked"]["items"] = {"enum": list(CHECKS)}
        return {"type": "object", "properties": own}
    return {"enum": [member.value for member in kind]} if issubclass(kind, enum.Enum) else {"type": _PLAIN[kind]}


def text() -> str:
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "autofit's result.json",
        **_of(Result),
    }
    schema["properties"]["format"] = {"const": FORMAT}
    lines = [f"    {json.dumps(name)}: {json.dumps(own)}" for name, own in schema.pop("properties").items()]
    head = json.dumps(schema | {"required": _PROMISED}, indent=2).removesuffix("\n}")
    return head + ',\n  "properties": {\n' + ",\n".join(lines) + "\n  }\n}\n"


if __name__ == "__main__":
    PATH.write_text(text())
