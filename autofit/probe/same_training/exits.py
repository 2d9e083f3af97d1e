"""After how many updates a script's own loop would stop, from its own conditions and the live values in them.

Running it to the end would take the whole training. So the loops and the `break`s around the fetch of a batch are found
in the source, their counters are read after each of a few updates, and each is followed to its limit.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import math
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType

from . import conditions, expressions
from .expressions import Names, number

_EXIT_CALLS = ("exit", "_exit", "quit")
Loop = ast.For | ast.While


@dataclass
class Level:
    """One of the loops around the fetch."""

    key: tuple[int, int]
    where: str
    length: int | None = None  # of the range that it goes through
    position: float | None = None  # of its variable within that range
    fetches: bool = False  # it iterates over the batches itself
    endless: bool = False
    is_unread: bool = False  # it has a length, which could not be worked out


@dataclass
class Snapshot:
    """The loops around the fetch of a batch, as they stand after one update."""

    levels: list[Level] = field(default_factory=list)  # outermost first
    ways: dict[int, conditions.Way] = field(default_factory=dict)  # out of them


@functools.cache
def tree_of(filename: str) -> ast.AST | None:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(filename)))
    return None


@functools.cache
def loops_around(code: CodeType, line: int) -> list[Loop]:
    loops: list[Loop] = []
    node = tree_of(code.co_filename)
    while node is not None:
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            loops.clear()
        elif isinstance(node, (ast.For, ast.While)):
            loops.append(node)
        inside = (child for child in ast.iter_child_nodes(node) if _spans(child, line))
        node = next(inside, None)
    return loops


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", math.inf) <= line <= (getattr(node, "end_lineno", None) or 0)


def _ends_loop(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Raise):
        return any(name in ast.unparse(statement) for name in ("SystemExit", "Stop"))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return expressions.called(statement.value) in _EXIT_CALLS
    return isinstance(statement, (ast.Break, ast.Return))


def _paths_out(body: list[ast.stmt], loops: list[Loop], flags: set[str]) -> Iterator[list[ast.expr]]:
    """For each way out, the conditions that must all hold. Setting one of the flags that end a loop is one."""
    for statement in body:
        if _ends_loop(statement):
            yield []
        elif isinstance(statement, ast.Assign) and any(ast.unparse(target) in flags for target in statement.targets):
            compares = any(isinstance(node, ast.Compare) for node in ast.walk(statement.value))
            yield [statement.value] if compares else []
        elif isinstance(statement, ast.If):
            yield from ([statement.test, *rest] for rest in _paths_out(statement.body, loops, flags))
            opposite = ast.copy_location(ast.UnaryOp(ast.Not(), statement.test), statement.test)
            yield from ([opposite, *rest] for rest in _paths_out(statement.orelse, loops, flags))
        elif isinstance(statement, (ast.With, ast.Try)) or statement in loops:
            yield from _paths_out(statement.body, loops, flags)


@functools.cache
def _ways_out(code: CodeType, line: int) -> list[list[ast.expr]]:
    loops = loops_around(code, line)
    whiles = [[loop.test] for loop in loops if isinstance(loop, ast.While)]
    tests = [test for way in (*whiles, *_paths_out(loops[0].body, loops, set())) for test in way[-1:]]
    flags = {ast.unparse(flag) for test in tests for flag in expressions.flags_in(test)}
    return [*whiles, *filter(None, _paths_out(loops[0].body, loops, flags))]


def _fetches(loop: Loop, frame: FrameType) -> bool:
    """Whether it goes through an epoch's batches: by `for`, or by `next` until StopIteration breaks it."""
    if isinstance(loop, ast.For):
        return frame.f_lineno <= (loop.iter.end_lineno or 0)
    handlers = (handler for node in loop.body if isinstance(node, ast.Try) for handler in node.handlers)
    return any("StopIteration" in ast.unparse(own) and isinstance(own.body[-1], ast.Break) for own in handlers)


def _level(loop: Loop, frame: FrameType, names: Names) -> Level:
    level = Level(key=(id(frame.f_code), loop.lineno), where=_where(frame, loop), fetches=_fetches(loop, frame))
    if isinstance(loop, ast.While):
        level.endless = not level.fetches
        return level
    level.endless = expressions.repeats(loop.iter, names)
    level.length = expressions.length_of(loop.iter, names)
    level.is_unread = level.length is None and expressions.has_bound(loop.iter, names)
    if level.length is not None or level.is_unread:
        variable = next((node for node in ast.walk(loop.target) if isinstance(node, ast.Name)), loop.target)
        level.position = number(names.get(ast.unparse(variable)))
    return level


def _where(frame: FrameType, node: ast.stmt | ast.expr) -> str:
    return f"{os.path.relpath(frame.f_code.co_filename)}:{node.lineno}"


def script_frames() -> list[FrameType]:
    """Those of the script's own code that lead to this call, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if not conditions.is_library(frame.f_globals)]


def module_calls_under_way() -> int:
    return sum(frame.f_code.co_name == "_call_impl" for frame, _ in traceback.walk_stack(sys._getframe()))


def is_in_loop() -> bool:
    return any(loops_around(frame.f_code, frame.f_lineno) for frame in script_frames())


def fetches_to_train() -> bool:
    """Whether the loop that is fetching a batch makes updates. Others count labels, fill a cache or show a picture."""
    for frame in script_frames():
        loops = loops_around(frame.f_code, frame.f_lineno)
        if loops and not (frame.f_code.co_flags & inspect.CO_GENERATOR):  # which only hands its batches on
            loop = loops[-1] if _fetches(loops[-1], frame) else loops[0]
            trains = conditions.makes_updates(loop, {**frame.f_globals, **frame.f_locals})
            release_locals(frame)
            return trains
    return False


def look() -> Snapshot:
    """Called while the loop is fetching a batch."""
    snapshot = Snapshot()
    for frame in reversed(script_frames()):
        if loops := loops_around(frame.f_code, frame.f_lineno):
            names = {**frame.f_globals, **frame.f_locals}
            snapshot.levels += [_level(loop, frame, names) for loop in loops]
            index = expressions.index_name(loops[-1]) if snapshot.levels[-1].fetches else None
            for tests in _ways_out(frame.f_code, frame.f_lineno):
                snapshot.ways[id(tests)] = conditions.read(tests, names, index, _where(frame, tests[-1]))
            release_locals(frame)
    return snapshot


def release_locals(frame: FrameType) -> None:
    """Before Python 3.13 the frame keeps the copy that f_locals made, and with it the last step's tensors."""
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
        copy = frame.f_locals
        if sys.getrefcount(copy) <= 3:  # the frame, this name and the call; more after `config = locals()`
            copy.clear()


@dataclass(frozen=True)
class Stop:
    """When the training ends, and the line that ends it."""

    updates: int | None  # None: no counter of batches or updates ends it
    where: str = ""
    understood: bool = True


def _by_ranges(before: Snapshot, last: Snapshot, window: int, epoch_updates: int | None) -> Stop | None:
    """The outermost loop that moves with the batches, times the loops around it, which count epochs."""
    earlier = {level.key: level.position for level in before.levels}
    epochs = 1
    is_endless = False
    for index, level in enumerate(last.levels):
        start = earlier.get(level.key)
        moved = 0 if level.position is None or start is None else level.position - start
        if level.is_unread and (moved or level.fetches):
            return Stop(None, level.where, understood=False)
        if level.length is not None and moved > 0 and not level.fetches:
            return Stop(epochs * math.floor(level.length / moved), level.where)
        if level.fetches:
            inner = last.levels[index + 1 :]  # in a generator of the script's
            repeats = math.prod(each.length for each in inner if each.length and not each.fetches)
            lengths = [] if level.length is None else [level.length // window]
            if epoch_updates is not None and not (is_endless or any(each.endless for each in (level, *inner))):
                lengths.append(epoch_updates * repeats)
            return Stop(epochs * min(lengths), level.where) if lengths else None
        epochs *= level.length or 1
        is_endless |= level.endless
    return None


def stop(own: list[Snapshot], lifted: list[Snapshot], done: int, window: int, epoch_updates: int | None) -> Stop:
    """`own` has the job's step limits, and `lifted` those with which the loop has really come this far."""
    by_ranges = _by_ranges(own[-2], own[-1], window, epoch_updates)
    levels = own[-1].levels
    if by_ranges and not by_ranges.understood:
        return by_ranges
    stops = [by_ranges] if by_ranges else []
    # The index of a batch starts again with each epoch.
    fetching = next((at for at, level in enumerate(levels) if level.fetches), len(levels))
    epoch = None if any(level.endless for level in levels[fetching:]) else epoch_updates
    for key, way in own[-1].ways.items():
        if way.is_unread:
            return Stop(None, way.where, understood=False)
        updates, with_lifted = (conditions.when(_history(key, seen), done, epoch) for seen in (own, lifted))
        if updates is not None and (with_lifted or 0) >= done:
            stops.append(Stop(updates, way.where))
    if stops:
        return min(stops, key=lambda found: found.updates or 0)
    # A limit on epochs or on time is the same under any split. So is the end of a stream.
    has_limit = any(part.gaps for way in own[-1].ways.values() for part in way.parts)
    return Stop(None, understood=has_limit or (bool(levels) and not any(level.endless for level in levels)))


def _history(key: int, snapshots: list[Snapshot]) -> list[conditions.Way]:
    return [snapshot.ways[key] for snapshot in snapshots if key in snapshot.ways]
