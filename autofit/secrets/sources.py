"""The secrets in a job's environment, command and config files, each with the variable that stands for it."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from autofit.secrets.names import is_secret, looks_generated, snake_case
from autofit.secrets.shapes import by_name, by_shape

UNNAMED = "AUTOFIT_SECRET"

Secret = tuple[str, str]  # its value, and the variable that it asks for


def variables(command: Sequence[str], environment: Mapping[str, str], configs: Iterable[object]) -> dict[str, str]:
    """A variable for each secret. Two that ask for the same one are numbered in their order."""
    # A value takes the first name found, so a variable that the user has set already comes first.
    found = [*_whole_variables(environment), *in_command(command), *_in_data(list(configs))]
    for name, value in sorted(environment.items()):
        if not name.startswith("BASH_FUNC_"):  # an exported shell function is code
            found += _in_text(name, value)
    chosen: dict[str, str] = {}
    taken: set[str] = set()
    for value, wanted in found:
        if value not in chosen:
            numbered = (f"{wanted}_{number}" for number in itertools.count(2))
            chosen[value] = next(name for name in itertools.chain([wanted], numbered) if name not in taken)
            taken.add(chosen[value])
    return chosen


def _variable(*names: str) -> str:
    return "_".join([UNNAMED, *filter(None, map(snake_case, names))]).upper()


def _in_text(name: str, text: str) -> Iterator[Secret]:
    """The whole text, and any part of it: a script may print a URL's password without the URL."""
    if is_secret(name, text):
        yield text, _variable(name)
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            yield from _in_data(json.loads(text), name)
    for found in by_shape(text):
        yield text[found.start : found.end], _variable(name, found.label)
    for found in by_name(text):
        yield text[found.start : found.end], _variable(found.label)


def _in_data(data: object, name: str = "") -> Iterator[Secret]:
    """Of a parsed config, at any depth. `name` is the keys that lead to it, joined by dots."""
    if isinstance(data, dict):
        if isinstance(data.get("name"), str) and "value" in data:  # a list of variables, as Kubernetes has them
            yield from _in_data(data["value"], data["name"])
        for key, value in data.items():
            yield from _in_data(value, f"{name}.{key}" if name else str(key))
    elif isinstance(data, list):
        for item in data:
            yield from _in_data(item, name)
    elif isinstance(data, str):
        yield from _in_text(name, data)
    elif isinstance(data, int) and is_secret(name, str(data)):
        yield str(data), _variable(name)


def in_command(command: Sequence[str]) -> Iterator[Secret]:
    flag = ""
    for previous, word in itertools.pairwise(["", *command]):
        # Words after a flag's first are a list's other values, or no longer the flag's at all.
        is_value = not word.startswith("--") and (previous == flag or looks_generated(word))
        if is_value and is_secret(flag, word):
            yield word, _variable(flag)
        # Hydra takes quotes around the value, within the word.
        if setting := re.fullmatch(r"""([-+~]*[\w.@/-]+)=(?!=*$)(["']?)(.*)\2""", word, re.DOTALL):
            yield from _in_text(setting[1], setting[3])
            flag = ""
        elif re.fullmatch(r"--?[A-Za-z][\w.-]*", word):
            flag = word
        else:
            yield from _in_text(flag if is_value else "", word)


def _whole_variables(environment: Mapping[str, str]) -> Iterator[Secret]:
    """Those whose own name can stand for the secret."""
    for name, value in sorted(environment.items()):
        is_url = re.fullmatch(r"[\w+]+://\S+", value)
        has_shape = any(is_url or found.end - found.start == len(value.rstrip()) for found in by_shape(value))
        if name.isidentifier() and (has_shape or is_secret(name, value)):
            yield value, name
