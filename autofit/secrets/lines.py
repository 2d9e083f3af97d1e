"""Lines of a config file that are shown to people. They need not parse, and hiding too much costs little."""

from __future__ import annotations

import re

from autofit.secrets.names import is_secret, is_secret_name, looks_generated
from autofit.secrets.shapes import by_shape

_HIDDEN = "…"
_KEY = re.compile(r"""(?<![\w.-])([\w.-]+)["'“”‘’]?\s*([:=])\s*""")
_QUOTED = r""""(?:[^"\\]|\\.)*"(?![^\s,}\]])|'(?:[^']|'')*'(?![^\s,}\]])|["'“‘].*"""
_SHOWS_NOTHING = re.compile(r"""["']?\$\{|[{|>…]|(?:true|false|null|none)\b""", re.IGNORECASE)


def _value_at(line: str, key: re.Match[str]) -> str:
    if "{" in line[: key.start()]:
        bare = r"[^,}]*"
    elif key[2] == "=":
        bare = r"[^\s&]*"
    else:
        bare = r".*"
    value = re.compile(f"{_QUOTED}|{bare}").match(line, key.end())
    return value[0].rstrip() if value else ""


def hide_in_config(line: str) -> str:
    """A line of a config file, without the secrets that it may hold."""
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
