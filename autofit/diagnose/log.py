"""The first real failure in a log, in one pass and in bounded memory."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from autofit.diagnose import frames
from autofit.diagnose.spellings import SPELLINGS, Cause, Spelling, cause_in
from autofit.diagnose.text import rank_of, split_prefix

_BEFORE, _AFTER = 2**16, 2**13  # characters around a finding: many ranks' tracebacks interleave
_AT_EACH_END = 16  # of a piece's matches for one spelling
_MOST = 256
_BAR = re.compile(r"\| *(\d{1,12}/\d{1,12}) \[")
_LOSS = re.compile(r"loss['\"]?[:=] ?['\"]?(\d[\d.]*)")
_RAISED = re.compile(r"[\w.]*(?:Error|Exception)(?::|$)")
_HANDLED = ("During handling of the above", "The above exception was")
_LAST_RESORTS = (Cause.CANCELLED, Cause.KILLED, Cause.ABORTED)  # how a process ended, which says little of why


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: Cause
    position: int
    line_number: int
    rank: int | None
    line: str  # without its prefixes
    message: str  # with the lines that follow it
    before: str  # the end of what its process had said
    step: str | None  # of the last progress bar
    is_raised: bool  # the last line of a traceback, as against a mention
    went_on: bool = False


class _Progress:
    """A bar is drawn once more when its process dies, so it takes three new values to show that a job went on."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self._first_seen: dict[str, int] = {}

    def read(self, text: str, start: int, end: int, offset: int) -> None:
        for begin in (max(start, end - _BEFORE), start):
            marks: dict[str, int] = {}
            for match in self._pattern.finditer(text, begin, end):
                marks.setdefault(match[1], self._first_seen.get(match[1], offset + match.start()))
            if len(marks) > 3:
                break
        self._first_seen = dict(sorted((self._first_seen | marks).items(), key=lambda mark: mark[1])[-3:])

    def follows(self, position: int) -> bool:
        return len(self._first_seen) == 3 and min(self._first_seen.values()) > position


def _line_at(text: str, at: int) -> tuple[int, int]:
    start, end = text.rfind("\n", max(at - 1000, 0), at), text.find("\n", at, at + 2000)
    return start + 1 if start >= 0 or at <= 1000 else at - 200, end if end >= 0 else min(at + 2000, len(text))


def _own_lines(text: str, prefix: str) -> list[str]:
    parts = map(split_prefix, text.split("\n"))
    return [rest for own, rest in parts if not own or not prefix or own.strip() == prefix.strip()]


def _is_source(line: str, earlier: str) -> bool:
    """Code in a traceback may mention any error without it having happened."""
    if line.startswith("│"):
        return bool(re.match(r"│ +(❱ +)?\d+ ", line))
    is_code = re.match(r" +(except|raise|if|elif|assert|return|and|or|#|[\"'])", line)
    return line.startswith("    ") and bool(is_code or 'File "' in earlier)


def _finding(text: str, at: int, spelling: Spelling, offset: int, lines_before: int) -> Finding | None:
    start, end = _line_at(text, at)
    prefix, line = split_prefix(text[start:end])
    if not spelling.is_sure and _is_source(line, text[_line_at(text, max(start - 1, 0))[0] : start]):
        return None
    later = _own_lines(text[end + 1 : end + _AFTER], prefix)
    rest = itertools.takewhile(lambda own: own.strip() and not own.startswith(("Traceback", "╭")), later[:10])
    message, before = "\n".join([line, *rest]), text[max(start - _BEFORE, 0) : start]
    cause = cause_in(line) if spelling.cause is not Cause.ERROR and spelling.pattern.search(line) else spelling.cause
    if cause is Cause.ERROR and cause_in(line) is not Cause.ERROR:
        return None  # another spelling names it
    own = "\n".join(_own_lines(before, prefix))[-_AFTER * 2 :]
    trace = frames.last_traceback(own)
    if cause is Cause.ERROR and (told := cause_in(message)) and told not in (Cause.ERROR, *_LAST_RESORTS):
        cause = told if told is not Cause.AFTERMATH or "Dist" in line else cause  # NCCL gives its reason below
    if cause is Cause.DEVICE_OOM and "allocate more than 1EB" in " ".join(message.split()[:20]):
        cause = Cause.HANG
    if cause is Cause.DEVICE_OOM and "Tried to" not in message and frames.is_pinning(trace + line):
        cause = Cause.PINNED_OOM
    dropped = any(text.startswith(_HANDLED) for text in later[:3]) or "Exception ignored" in trace[:300]
    steps = _BAR.findall(before + line)
    return Finding(
        cause=cause or spelling.cause,
        position=offset + start,
        line_number=lines_before + text.count("\n", 0, start) + 1,
        rank=rank_of(text[start:end]),
        line=line.rpartition("/s]")[2].rpartition("/it]")[2].strip(" │"),
        message=message,
        before=own,
        step=steps[-1] if steps else None,
        is_raised=bool(trace and _RAISED.match(line)) and not dropped,
    )


def _places(text: str, start: int, end: int) -> Iterator[tuple[int, Spelling]]:
    for spelling in SPELLINGS:
        if text.find(spelling.word, start) >= 0:
            found = itertools.takewhile(end.__gt__, map(re.Match.start, spelling.pattern.finditer(text, start)))
            first = list(itertools.islice(found, _AT_EACH_END))
            yield from ((at, spelling) for at in [*first, *collections.deque(found, _AT_EACH_END)])


def findings(pieces: Iterable[str]) -> list[Finding]:
    """In the order of the log: for each rank the first of each cause, before and after the job last went on."""
    # Only bars count for a named cause: losses go to stdout, whose buffer is written out after the traceback.
    bars, losses = _Progress(_BAR), _Progress(_LOSS)
    kept: list[Finding] = []
    text, start, offset, lines_before = "", 0, 0, 0
    for piece in itertools.chain(pieces, [None]):
        text += piece or ""
        end = len(text) if piece is None else max(len(text) - _AFTER, start)
        places = sorted(_places(text, start, end), key=lambda place: place[0])
        if kept or places:
            bars.read(text, start, end, offset)
            losses.read(text, start, end, offset)
        seen = set()
        for at, spelling in places:
            line = text[slice(*_line_at(text, at))]
            repeat = (
                spelling,
                re.sub(r"(?<!rank)\d+", "", line),
                bars.follows(offset + at),
                losses.follows(offset + at),
            )
            if repeat not in seen and (found := _finding(text, at, spelling, offset, lines_before)):
                kept.append(found)
                seen.add(repeat)
        firsts: dict[object, Finding] = {}
        for found in kept:
            went_on = bars.follows(found.position) or (found.cause is Cause.ERROR and losses.follows(found.position))
            key = (found.cause, found.is_raised, went_on, None if went_on or len(firsts) > _MOST else found.rank)
            firsts.setdefault(key, dataclasses.replace(found, went_on=went_on))
        kept, dropped = list(firsts.values()), max(end - _BEFORE, 0)
        lines_before += text.count("\n", 0, dropped)
        text, start, offset = text[dropped:], end - dropped, offset + dropped
    return kept


def first_real(found: list[Finding]) -> Finding | None:
    memory = [f for f in found if f.cause.kind.endswith("oom") and f.cause is not Cause.KILLED]
    named = [f for f in found if f.cause not in (Cause.ERROR, Cause.AFTERMATH, *_LAST_RESORTS)]
    raised = [f for f in found if f.cause is Cause.ERROR and f.is_raised]
    ends = [f for cause in _LAST_RESORTS[:2] for f in found if f.cause is cause and not f.went_on]
    live = sorted((f for f in named + raised if not f.went_on), key=lambda f: f.position)
    if not live:
        mentioned = [f for f in found if f.cause is Cause.ERROR and not f.went_on]
        rest = [f for cause in (Cause.ABORTED, Cause.AFTERMATH) for f in found if f.cause is cause]
        return next(iter([*ends, *named, *raised, *mentioned, *rest]), None)
    first = live[0]
    if first.cause is Cause.HANG:  # the others wait for a rank that has run out of memory, or was killed
        return next(iter([*memory, *(f for f in ends if f.position < first.position)]), first)
    if (
        first.cause is Cause.ERROR
    ):  # a process that fails again had got past it, and only a rank's number tells them apart
        later = (f for f in live if f.cause.kind not in ("hang", "time_limit") and f in named)
        return next((f for f in later if f.rank is None or first.rank in (None, f.rank)), first)
    return first
