"""A log of any size and encoding, as pieces of plain text."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import IO

PIECE_BYTES = 2**20
_ESCAPES = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))")
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+Z "
# torch's [rank3]:, torchrun's [default3]:, srun's label, pdsh's host, Ray's worker, and a container log's time.
PREFIX = r"\[\w*\d\]: ?| {0,3}\d+: |(?![\w.]*(?:Error|Exception))(?:localhost|[a-z][\w.-]*\d[\w.-]*|[\d.]{7,15}): "
PREFIX += rf"|\(\w+ pid=[^)\n]*\) |{_TIME}"
_PREFIXES = re.compile(f"(?:{_TIME})?((?:{PREFIX})*)")


def _encoding(head: bytes) -> str:
    """PowerShell's redirection writes UTF-16. In any 8-bit encoding, the ASCII that matters here reads the same."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = (head[start:4096:2].count(0) / max(len(head[start:4096:2]), 1) for start in (0, 1))
    return "utf-8-sig" if abs(even - odd) < 0.5 else "utf-16-be" if even > odd else "utf-16-le"


def plain(text: str) -> str:
    text = _ESCAPES.sub("", text) if "\x1b" in text else text
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").replace("\xa0", " ")


def pieces(stream: IO[bytes]) -> Iterator[str]:
    """Each ends with a line, unless the line is longer than a piece."""
    data, rest = stream.read(PIECE_BYTES), ""
    decoder = codecs.getincrementaldecoder(_encoding(data))(errors="replace")
    while data:
        text = rest + decoder.decode(data)
        end = text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1 or len(text)
        yield plain(text[:end])
        data, rest = stream.read(PIECE_BYTES), text[end:]
    yield plain(rest)


def split_prefix(line: str) -> tuple[str, str]:
    match = _PREFIXES.match(line)
    assert match
    return match[1], line[match.end() :]


def rank_of(line: str) -> int | None:
    found = re.search(r"\[[Rr]ank ?(\d{1,6})\]", line[:300])
    return int(found[1]) if found else None
