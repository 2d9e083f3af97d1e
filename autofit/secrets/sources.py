"""The secrets in a job's environment, command and config files, each with the variable that stands for it."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autofit.secrets.names import is_secret, looks_generated, snake_case
from autofit.secrets.shapes import by_name, by_shape

UNNAMED = "AUTOFIT_SECRET"


class Secret(NamedTuple):
    value: str
    variable: str


def _variable(*names: str) -> str:
    return "_".join([UNNAMED, *filter(None, map(snake_case, names))]).upper()


def _in_text(name: str, text: str) -> Iterator[Secret]:
    """The whole text, and any part of it: a script may print a URL's password without the URL."""
    if is_secret(name, text):
        yield Secret(text, _variable(name))
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            yield from in_data(json.loads(text), name)
    for found in by_shape(text):
        yield Secret(text[found.start : found.end], _variable(name, found.label))
    for found in by_name(text):
        yield Secret(text[found.start : found.end], _variable(found.label))


def in_data(data: Any, name: str = "") -> Iterator[Secret]:
    """Of a parsed config, at any depth. `name` is the keys that lead to it, joined by dots."""
    if isinstance(data, dict):
        if isinstance(data.get("name"), str) and "value" in data:  # a list of variables, as Kubernetes has them
            yield from in_data(data["value"], data["name"])
        for key, value in data.items():
            yield from in_data(value, f"{name}.{key}" if name else str(key))
    elif isinstance(data, list):
        for item in data:
            yield from in_data(item, name)
    elif isinstance(data, str):
        yield from _in_text(name, data)
    elif isinstance(data, int) and is_secret(name, str(data)):
        yield Secret(str(data), _variable(name))


def in_command(command: Sequence[str]) -> Iterator[Secret]:
    flag, is_first = "", False
    for word in command:
        setting = re.fullmatch(r"([-+~]*[\w.@/-]+)=(?!=*$)(.*)", word, re.DOTALL)
        # Words after the first are a list's other values, or no longer the flag's at all.
        is_value = not word.startswith("--") and (is_first or looks_generated(word))
        if is_value and is_secret(flag, word):
            yield Secret(word, _variable(flag))
        if setting:
            yield from _in_text(setting[1], _unquoted(setting[2]))
            flag, is_first = "", False
        elif re.fullmatch(r"--?[A-Za-z][\w.-]*", word):
            flag, is_first = word, True
        else:
            yield from _in_text(flag if is_value else "", word)
            is_first = False


def _unquoted(value: str) -> str:
    """Hydra takes quotes within a word."""
    return value[1:-1] if re.fullmatch(r"""(["']).*\1""", value, re.DOTALL) else value


def whole_variables(environment: Mapping[str, str]) -> Iterator[Secret]:
    """Those whose own name can stand for the secret."""
    for name, value in sorted(environment.items()):
        is_url = re.fullmatch(r"[\w+]+://\S+", value)
        has_shape = any(is_url or found.end - found.start == len(value.rstrip()) for found in by_shape(value))
        if name.isidentifier() and (has_shape or is_secret(name, value)):
            yield Secret(value, name)


def within_variables(environment: Mapping[str, str]) -> Iterator[Secret]:
    for name, value in sorted(environment.items()):
        if not name.startswith("BASH_FUNC_"):  # an exported shell function is code
            yield from _in_text(name, value)
