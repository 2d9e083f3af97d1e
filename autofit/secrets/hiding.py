"""Keeps tokens, keys and passwords out of what autofit writes and prints."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from autofit.secrets import sources
from autofit.secrets.lines import hide_in_config
from autofit.secrets.names import is_secret_name
from autofit.secrets.shapes import Found, in_output
from autofit.secrets.sources import UNNAMED, Secret

__all__ = ["Secrets", "hide_in_config", "is_secret_name"]

T = TypeVar("T")

_SHORTEST = 6  # anything shorter turns up by chance
_LONGEST_WORD = 11
# Passwords that are also everyday words of a log.
_COMMON = re.compile(
    r"password|secret|postgres|mlflow|minioadmin|airflow|ubuntu|docker|python|pytorch|testing|training|"
    r"example|offline|disabled|required|optional|private|public|anonymous|include",
    re.IGNORECASE,
)
_INTRODUCED = r"(?i)(?:token|key|secret|pass\w*|pwd?|auth|credentials?|creds)\W{1,6}$|://[^\s/:]*:$"


class Secrets:
    """A job's secrets. Each is written as a reference to an environment variable, which run.sh reads when it runs."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], configs: Iterable[Any] = ()) -> None:
        """`configs` is the parsed contents of the job's config files."""
        typed = list(sources.in_command(command))
        self._typed = {secret.value for secret in typed}
        # A value takes the first name found, so a variable that the user has set already comes first.
        self._variables = _named(
            itertools.chain(
                sources.whole_variables(environment),
                typed,
                *map(sources.in_data, configs),
                sources.within_variables(environment),
            )
        )
        self._spellings = {text: name for value, name in self._variables.items() for text in _spellings(value)}
        self._spellings |= self._variables

    def hide(self, text: str) -> str:
        """Also hides what looks like a secret and is not among the job's: a script may have it from anywhere."""
        found = [*self._known(text), *(other._replace(label=UNNAMED) for other in in_output(text))]
        if not found:
            return text
        return "".join(f"${{{variable}}}" if variable else part for part, variable in _split(text, found))

    def hide_within(self, value: T) -> T:
        """A copy of a record, a list or a dataclass, with `hide` applied to all its text."""
        hidden: Any = value
        if type(value) is str:
            hidden = self.hide(cast(str, value))
        elif isinstance(value, dict):
            hidden = type(value)((key, self.hide_within(item)) for key, item in value.items())
        elif isinstance(value, (list, tuple)):
            hidden = type(value)(map(self.hide_within, value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            hidden = dataclasses.replace(value, **self.hide_within(fields))
        return cast(T, hidden)

    def quote(self, word: str, literal: Callable[[str], str] = shlex.quote) -> str:
        """One word for a shell script. `literal` quotes the parts that are not secret."""
        parts = (
            f'"${{{variable}:?set it to the secret that autofit did not store}}"' if variable else literal(part)
            for part, variable in self._for_shell(word)
        )
        return "".join(parts) or literal(word)

    def needed_by(self, words: Iterable[str]) -> list[str]:
        """The variables that these words read once they are quoted."""
        return sorted({variable for word in words for _, variable in self._for_shell(word) if variable})

    def _for_shell(self, word: str) -> Iterator[tuple[str, str]]:
        for part, variable in _split(word, self._known(word)):
            # The shell puts a value in as it is, so another spelling of it needs a variable of its own.
            is_respelled = variable and part not in self._variables
            yield part, f"{variable}_ESCAPED" if is_respelled else variable

    def _known(self, text: str) -> Iterator[Found]:
        for spelling, variable in self._spellings.items():
            if spelling in text:
                for match in re.finditer(re.escape(spelling), text):
                    if self._is_meant(match):
                        yield Found(*match.span(), variable)

    def _is_meant(self, match: re.Match[str]) -> bool:
        """A short or plain secret may also be part of another word, or a word in its own right."""
        value, text = match[0], match.string
        is_weak = len(value) < _SHORTEST or _COMMON.fullmatch(value)
        is_plain = len(value) <= _LONGEST_WORD and (value.isalpha() or value.isdigit())
        if not is_weak and not is_plain:
            return True
        before, after = text[max(match.start() - 80, 0) : match.start()], text[match.end() : match.end() + 2]
        if re.search(r"(?:(?<!\\)\w|\d\.)\Z", before) or re.match(r"\w|\.\d", after):
            return False
        if not is_weak or (value == text and value in self._typed):
            return True
        return bool(re.search(_INTRODUCED, before))


def _named(secrets: Iterable[Secret]) -> dict[str, str]:
    """A variable for each value. Two values that ask for the same one are numbered in their order."""
    variables: dict[str, str] = {}
    taken: set[str] = set()
    for value, wanted in secrets:
        if value not in variables:
            numbered = (f"{wanted}_{number}" for number in itertools.count(2))
            variables[value] = next(name for name in itertools.chain([wanted], numbered) if name not in taken)
            taken.add(variables[value])
    return variables


def _spellings(value: str) -> set[str]:
    """As JSON, Python, YAML and URLs write it, and line by line, which is how a log is read."""
    forms = {value, value.strip(), repr(value)[1:-1], value.replace("'", "''"), urllib.parse.unquote(value)}
    forms.add(urllib.parse.quote(value, safe="", errors="surrogateescape"))
    forms |= {line.strip() for line in value.splitlines() if len(line.strip()) >= 16 and "-----" not in line}
    for _ in range(2):  # a trial's record is JSON, and may quote JSON
        forms |= {json.dumps(form, ensure_ascii=ascii_only)[1:-1] for form in forms for ascii_only in (True, False)}
    return {form for form in forms if len(form) >= _SHORTEST}


def _split(text: str, found: Iterable[Found]) -> Iterator[tuple[str, str]]:
    """The text in parts, each with its variable, or with "" if it is not secret. Of equal finds, the first counts."""
    position = 0
    for start, end, variable in sorted(found, key=lambda each: (each.start, -each.end)):
        if start > position:
            yield text[position:start], ""
        if end > position:
            yield text[max(start, position) : end], variable
            position = end
    if position < len(text):
        yield text[position:], ""
