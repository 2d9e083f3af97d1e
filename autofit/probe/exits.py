"""After how many updates a plain loop would stop, from its own conditions and the live values in them.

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
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from . import expressions
from .expressions import UNKNOWN, number, value_of

_WRAPPERS = ("accelerate", "torch", "tqdm", "rich", "contextlib", "runpy", "hydra", "click", "typer", "fire", "absl")
_EXIT_CALLS = ("exit", "_exit", "quit")
Loop = ast.For | ast.While


@dataclass
class Counter:
    """A number that ends a loop when it reaches zero."""

    where: str
    gap: float


@dataclass
class Level:
    """One of the loops around the fetch."""

    key: tuple[int, int]
    where: str
    length: int | None = None  # of the range that it goes through
    position: float | None = None  # of its variable within that range
    fetches: bool = False  # it iterates over the batches itself
    endless: bool = False


@dataclass
class Snapshot:
    levels: list[Level] = field(default_factory=list)  # outermost first
    counters: dict[tuple[int, int], Counter] = field(default_factory=dict)


@functools.cache
def _tree(filename: str) -> ast.AST | None:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(filename)))
    return None


@functools.cache
def _loops_around(code: CodeType, line: int) -> list[Loop]:
    loops: list[Loop] = []
    node = _tree(code.co_filename)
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


def _leaves(statement: ast.AST, flags: set[str]) -> bool:
    """Whether it ends a loop, or sets one of the flags that do."""
    if isinstance(statement, ast.Raise):
        return any(name in ast.unparse(statement) for name in ("SystemExit", "Stop"))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return expressions.called(statement.value) in _EXIT_CALLS
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
        return any(ast.unparse(target) in flags for target in statement.targets)
    return isinstance(statement, (ast.Break, ast.Return))


def _paths_out(body: list[Any], loops: list[Loop], flags: set[str]) -> Iterator[list[ast.expr]]:
    """For each way out, the conditions that must all hold."""
    for statement in body:
        if _leaves(statement, flags):
            yield []
        elif isinstance(statement, ast.Assign) and any(ast.unparse(target) in flags for target in statement.targets):
            yield [statement.value] if any(isinstance(n, ast.Compare) for n in ast.walk(statement.value)) else []
        elif isinstance(statement, ast.If):
            yield from ([statement.test, *rest] for rest in _paths_out(statement.body, loops, flags))
            opposite = ast.copy_location(ast.UnaryOp(ast.Not(), statement.test), statement.test)
            yield from ([opposite, *rest] for rest in _paths_out(statement.orelse, loops, flags))
        elif isinstance(statement, (ast.With, ast.Try)) or statement in loops:
            yield from _paths_out(statement.body, loops, flags)


@functools.cache
def _ways_out(code: CodeType, line: int) -> list[list[ast.expr]]:
    loops = _loops_around(code, line)
    if not loops:
        return []
    whiles = [[loop.test] for loop in loops if isinstance(loop, ast.While)]
    tests = [test for way in (*whiles, *_paths_out(loops[0].body, loops, set())) for test in way[-1:]]
    flags = {ast.unparse(flag) for test in tests for flag in expressions.flags_in(test)}
    return [*whiles, *filter(None, _paths_out(loops[0].body, loops, flags))]


def _comparisons(test: ast.expr, names: Mapping[str, Any]) -> Iterator[tuple[ast.Compare, Mapping[str, Any]]]:
    """Those in the test, and in a function of the script's that it asks, such as `should_stop(step)`."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare):
            yield node, names
        elif isinstance(node, ast.Call):
            with contextlib.suppress(Exception):  # not Python, no source, or other arguments than it takes
                function = value_of(node.func, names)
                if not _is_wrapper(function.__globals__):
                    given = (value_of(argument, names) for argument in node.args)
                    named = {str(word.arg): value_of(word.value, names) for word in node.keywords}
                    bound = inspect.signature(function).bind(*given, **named)
                    bound.apply_defaults()
                    own = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, **bound.arguments}
                    own["self"] = getattr(function, "__self__", None)
                    yield from ((inner, own) for inner in _comparisons_in(function.__code__))


@functools.cache
def _comparisons_in(code: CodeType) -> list[ast.Compare]:
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    return [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]


def _is_switched_off(way: list[ast.expr], names: Mapping[str, Any]) -> bool:
    """As in `if args.debug and step > 10`. The last test of a way is the counter's own, unless it has other parts."""
    parts = [part for test in way for part in expressions.conjuncts(test)]
    settings = (part for part in parts if expressions.is_setting(part))
    return len(parts) > 1 and any((value := value_of(part, names)) is not UNKNOWN and not value for part in settings)


def _level(loop: Loop, frame: FrameType, names: Mapping[str, Any]) -> Level:
    level = Level(key=(id(frame.f_code), loop.lineno), where=_where(frame, loop))
    if isinstance(loop, ast.While):
        level.endless = True
        return level
    level.fetches = frame.f_lineno <= (loop.iter.end_lineno or 0)
    level.endless = expressions.repeats(loop.iter, names)
    if (steps := expressions.range_in(loop.iter, names)) is not None:
        level.length = len(steps)
        variable = next((node for node in ast.walk(loop.target) if isinstance(node, ast.Name)), loop.target)
        level.position = number(names.get(ast.unparse(variable)))
    return level


def _where(frame: FrameType, node: ast.stmt | ast.expr) -> str:
    return f"{os.path.relpath(frame.f_code.co_filename)}:{node.lineno}"


def _is_wrapper(module: Mapping[str, Any]) -> bool:
    return str(module.get("__name__")).partition(".")[0] in (*_WRAPPERS, __package__)


def look() -> Snapshot:
    """Called while the loop is fetching a batch."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not _is_wrapper(frame.f_globals):
            frames.insert(0, frame)
        frame = frame.f_back
    snapshot = Snapshot()
    for frame in frames:
        if loops := _loops_around(frame.f_code, frame.f_lineno):
            names = {**frame.f_globals, **frame.f_locals}
            snapshot.levels += [_level(loop, frame, names) for loop in loops]
            _read_counters(snapshot, frame, names)
            # Before Python 3.13 the frame keeps the copy that f_locals made, and with it the last step's tensors.
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
                frame.f_locals.clear()
    return snapshot


def _read_counters(snapshot: Snapshot, frame: FrameType, names: Mapping[str, Any]) -> None:
    for way in _ways_out(frame.f_code, frame.f_lineno):
        if _is_switched_off(way, names):
            continue
        for test in way:
            for comparison, scope in _comparisons(test, names):
                if (gap := expressions.gap(comparison, scope)) is not None:
                    snapshot.counters[id(test), id(comparison)] = Counter(_where(frame, test), gap)


@dataclass(frozen=True)
class Stop:
    updates: int | None  # None: no counter of batches or updates ends it
    where: str = ""
    understood: bool = True


def _crossings(snapshots: list[Snapshot], done: int) -> dict[tuple[int, int], Stop]:
    found = {}
    for key, counter in snapshots[-1].counters.items():
        gaps = [snapshot.counters[key].gap for snapshot in snapshots if key in snapshot.counters]
        if len(gaps) < 2 or not (slope := gaps[-1] - gaps[-2]):
            continue
        # A loss or a clock moves too, but not in even steps.
        if isinstance(slope, float) and (len(gaps) < 3 or not math.isclose(gaps[-2] - gaps[-3], slope, rel_tol=1e-6)):
            continue
        found[key] = Stop(math.floor(done - gaps[-1] / slope + 1e-6), counter.where)
    return found


def _by_ranges(before: Snapshot, last: Snapshot, window: int, epoch_updates: int | None) -> Stop | None:
    """The outermost loop that moves with the batches, times the loops around it, which count epochs."""
    earlier = {level.key: level.position for level in before.levels}
    epochs, is_endless = 1, False
    for index, level in enumerate(last.levels):
        start = earlier.get(level.key)
        moved = 0 if level.position is None or start is None else level.position - start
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
    ahead = {key for key, found in _crossings(lifted, done).items() if (found.updates or 0) >= done}
    stops = [found for key, found in _crossings(own, done).items() if key in ahead]
    if by_ranges := _by_ranges(own[-2], own[-1], window, epoch_updates):
        stops.append(by_ranges)
    if stops:
        return min(stops, key=lambda found: found.updates or 0)
    # A limit on epochs or on time is the same under any split. So is the end of a stream.
    levels = own[-1].levels
    return Stop(None, understood=bool(own[-1].counters) or (bool(levels) and not any(lv.endless for lv in levels)))
