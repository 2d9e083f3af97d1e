"""Replaces secrets in text, in records, in shell scripts and in the lines of a config that are shown."""

import dataclasses
import json
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

from autofit.secrets import sources
from autofit.secrets.names import is_secret, is_secret_name, looks_generated
from autofit.secrets.shapes import Found, by_shape, in_output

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
_HIDDEN = "…"
_KEY = re.compile(r"""(?<![\w.-])([\w.-]+)["'“”‘’]?\s*([:=])\s*""")
_QUOTED = r""""(?:[^"\\]|\\.)*"(?![^\s,}\]])|'(?:[^']|'')*'(?![^\s,}\]])|["'“‘].*"""
_SHOWS_NOTHING = re.compile(r"""["']?\$\{|[{|>…]|(?:true|false|null|none)\b""", re.IGNORECASE)


class Secrets:
    """A job's secrets. Each is written as a reference to an environment variable, which run.sh reads when it runs."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], configs: Iterable[object] = ()) -> None:
        """`configs` is the parsed contents of the job's config files."""
        self._typed = {value for value, _ in sources.in_command(command)}
        self._variables = sources.variables(command, environment, configs)  # by the secret that each stands for
        self._spellings = {text: name for value, name in self._variables.items() for text in _spellings(value)}
        self._spellings |= self._variables

    def hide(self, text: str) -> str:
        """Also hides what looks like a secret and is not among the job's: a script may have it from anywhere."""
        found = [*self._known(text), *(other._replace(label=sources.UNNAMED) for other in in_output(text))]
        return "".join(f"${{{variable}}}" if variable else part for part, variable in _split(text, found))

    def hide_within(self, value: T) -> T:
        """A copy of a record, a list or a dataclass, with `hide` applied to all its text."""
        hidden: object = value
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
        value = match[0]
        text = match.string
        is_weak = len(value) < _SHORTEST or _COMMON.fullmatch(value)
        is_plain = len(value) <= _LONGEST_WORD and (value.isalpha() or value.isdigit())
        if not is_weak and not is_plain:
            return True
        before = text[max(match.start() - 80, 0) : match.start()]
        after = text[match.end() : match.end() + 2]
        if re.search(r"(?:(?<!\\)\w|\d\.)\Z", before) or re.match(r"\w|\.\d", after):
            return False
        if not is_weak or (value == text and value in self._typed):
            return True
        return bool(re.search(_INTRODUCED, before))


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


def hide_in_config(line: str) -> str:
    """A line of a config file, to be shown to people. It need not parse, and hiding too much costs little."""
    position = 0
    while key := _KEY.search(line, position):
        position = key.end()
        value = _value_at(line, key)
        bare = value.partition(" #")[0].strip("\"'“”‘’, ")
        if value and not _SHOWS_NOTHING.match(value) and (is_secret_name(key[1]) or is_secret(key[1], bare)):
            line = line[:position] + _HIDDEN + line[position + len(value) :]
    for value in sorted((line[found.start : found.end] for found in by_shape(line)), key=len, reverse=True):
        line = line.replace(value, _HIDDEN)
    return line


def hide_in_broken_line(line: str) -> str:
    """The colon may be what is missing, or the key may stand on the line before."""
    without_colon = re.match(r"""[\s{-]*["']?([\w.-]+)["']?\s+(?=[^\s:=])""", line)
    if without_colon and is_secret(without_colon[1], line[without_colon.end() :].strip("\"', ")):
        return without_colon[0] + _HIDDEN
    return re.sub(r"[\w+=-]{16,}", lambda run: _HIDDEN if looks_generated(run[0]) else run[0], hide_in_config(line))


def _value_at(line: str, key: re.Match[str]) -> str:
    if "{" in line[: key.start()]:
        bare = r"[^,}]*"
    elif key[2] == "=":
        bare = r"[^\s&]*"
    else:
        bare = r".*"
    value = re.compile(f"{_QUOTED}|{bare}").match(line, key.end())
    return value[0].rstrip() if value else ""
