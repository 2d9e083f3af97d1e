"""One way out of a loop: its conditions as they stand after an update, and when they will all hold."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from . import expressions
from .expressions import UNKNOWN, Names, value_of

_LIBRARIES = (
    *("accelerate", "torch", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning", "tqdm", "rich"),
    *("contextlib", "runpy", "multiprocessing", "hydra", "click", "typer", "fire", "absl", "jsonargparse"),
)
_PROBE = __name__.partition(".")[0]
_DEEPEST = 3  # functions that ask each other


@dataclass
class Part:
    """One of the conditions that must all hold. It turns when any of its gaps reaches zero."""

    gaps: dict[tuple[int, int], float] = field(default_factory=dict)
    of_index: set[tuple[int, int]] = field(default_factory=set)  # those that compare the batch's place in the epoch
    blocks: bool = False  # it is false now. Unless a counter turns it, the way is shut or waits on the data


@dataclass
class Way:
    """One way out of a loop."""

    where: str  # file and line
    parts: list[Part]
    is_unread: bool = False  # it asks a function of the script's, in which no number could be read


def is_library(module: Names) -> bool:
    return str(module.get("__name__")).partition(".")[0] in (*_LIBRARIES, _PROBE)


@functools.cache
def _source_of(code: CodeType) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(code)))


def _asked(node: ast.AST, names: Names) -> tuple[ast.AST, Names] | None:
    """The source and the names of the script's own function or property that this calls."""
    with contextlib.suppress(Exception):  # not Python, no source, or other arguments than it takes
        if isinstance(node, ast.Call):
            function = value_of(node.func, names)
            if not inspect.isroutine(function):
                function = function.__call__
            given = [value_of(argument, names) for argument in node.args]
            named = {str(word.arg): value_of(word.value, names) for word in node.keywords}
        elif isinstance(node, ast.Attribute):
            owner = value_of(node.value, names)
            function = getattr(type(owner), node.attr).fget.__get__(owner)
            given = []
            named = {}
        else:
            return None
        if not is_library(function.__globals__) and "site-packages" not in function.__code__.co_filename:
            bound = inspect.signature(function).bind(*given, **named)
            bound.apply_defaults()
            own = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, **bound.arguments}
            return _source_of(function.__code__), {**own, "self": getattr(function, "__self__", None)}
    return None


def makes_updates(tree: ast.AST, names: Names, depth: int = 0) -> bool:
    """Whether it calls for a backward pass or a step, itself or through the script's own functions."""
    for call in expressions.calls(tree):
        if any(word in expressions.called(call) for word in ("backward", "step")):
            return True
        if depth < _DEEPEST and (asked := _asked(call, names)) and makes_updates(*asked, depth + 1):
            return True
    return False


def _comparisons(tree: ast.AST, names: Names, depth: int = 0) -> Iterator[tuple[ast.Compare, Names]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            yield node, names
        elif depth < _DEEPEST and (asked := _asked(node, names)):
            yield from _comparisons(*asked, depth + 1)


def read(tests: list[ast.expr], names: Names, index: str | None, where: str) -> Way:
    way = Way(where, [])
    conjuncts = [conjunct for test in tests for conjunct in expressions.conjuncts(test)]
    for conjunct in conjuncts:
        part = Part()
        found = list(_comparisons(conjunct, names))
        for comparison, scope in found:
            for pair, gap in expressions.gaps(comparison, scope):
                part.gaps[id(comparison), pair] = gap
                if scope is names and expressions.compares_name(comparison, index):
                    part.of_index.add((id(comparison), pair))
        way.is_unread |= not part.gaps and any(scope is not names for _, scope in found)
        part.blocks = len(conjuncts) > 1 and not _comes_and_goes(conjunct) and not _holds(conjunct, names)
        way.parts.append(part)
    return way


def _comes_and_goes(test: ast.expr) -> bool:
    """As `step % 10 == 0` and `accelerator.sync_gradients` do, and a test that only one rank passes."""
    text = ast.unparse(test)
    return any(word in text for word in ("%", "sync_gradients", "main_process", "rank"))


def _holds(test: ast.expr, names: Names) -> bool:
    with contextlib.suppress(Exception):  # a tensor of several numbers has no truth
        value = value_of(test, names)
        return value is not UNKNOWN and bool(value)
    return False


def _crossing(gaps: list[float], done: int) -> int | None:
    if len(gaps) < 2 or not (slope := gaps[-1] - gaps[-2]):
        return None
    # A loss or a clock moves too, but not in even steps.
    if isinstance(slope, float) and (len(gaps) < 3 or not math.isclose(gaps[-2] - gaps[-3], slope, rel_tol=1e-6)):
        return None
    return math.floor(done - gaps[-1] / slope + 1e-6)


def when(history: list[Way], done: int, epoch_updates: int | None) -> int | None:
    """After how many updates the loop leaves by this way. None if no counter takes it there."""
    turns = []
    for at, part in enumerate(history[-1].parts):
        crossings = []
        for key in part.gaps:
            crossing = _crossing([way.parts[at].gaps[key] for way in history if key in way.parts[at].gaps], done)
            epoch_ends_first = key in part.of_index and (crossing or 0) >= (epoch_updates or math.inf) - 1
            if crossing is not None and crossing > 0 and not epoch_ends_first:
                crossings.append(crossing)
        if crossings:
            turns.append(min([crossing for crossing in crossings if crossing >= done] or crossings))
        elif part.blocks:
            return None
    return max(turns, default=None)
