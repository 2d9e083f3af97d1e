"""The values of expressions in the script's source. Only those that cannot change anything are evaluated."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

Names = Mapping[str, object]  # the variables of a frame
UNKNOWN = object()
_PURE_CALLS = ("len", "int", "float", "min", "max", "round", "abs", "ceil", "floor", "get", "getattr", "item")
_IMPURE = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.comprehension, ast.Starred)
_BOUNDED = ("range", "trange", "islice", "takewhile")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)


def called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def calls(node: ast.AST) -> Iterator[ast.Call]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))


@functools.cache
def _compiled(node: ast.expr) -> CodeType | None:
    if any(isinstance(inner, _IMPURE) for inner in ast.walk(node)):
        return None
    if any(called(call) not in _PURE_CALLS for call in calls(node)):
        return None
    return compile(ast.unparse(node), "<condition>", "eval")


def value_of(node: ast.expr, names: Names) -> Any:
    with contextlib.suppress(Exception):  # a name that is not bound yet, or whatever a property raises
        if code := _compiled(node):
            return eval(code, {}, names)
    return UNKNOWN


def number(value: Any) -> float | None:
    if type(value).__name__ == "Tensor" and value.numel() == 1 and not value.is_floating_point():
        value = value.item()  # a step counter that is kept as a buffer
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def gaps(comparison: ast.Compare, names: Names) -> Iterator[tuple[int, float]]:
    """For each pair of neighbours in it, the difference that is zero where the comparison first turns."""
    if any(isinstance(node, ast.Mod) for node in ast.walk(comparison)):
        return
    sides = [number(value_of(side, names)) for side in (comparison.left, *comparison.comparators)]
    for pair, (operator, left, right) in enumerate(zip(comparison.ops, sides, sides[1:], strict=False)):
        if isinstance(operator, _ORDERINGS) and left is not None and right is not None and math.isfinite(left - right):
            one_later = isinstance(operator, (ast.Gt, ast.LtE)) and isinstance(left - right, int)
            yield pair, left - right - one_later


def index_name(loop: ast.For | ast.While) -> str | None:
    """The `i` of `for i, batch in enumerate(loader)`."""
    if isinstance(loop, ast.While) or not isinstance(loop.target, ast.Tuple):
        return None
    for call in (call for call in calls(loop.iter) if called(call) == "enumerate"):
        starts = [*call.args[1:], *(word.value for word in call.keywords)]
        if all(isinstance(start, ast.Constant) for start in starts):
            return ast.unparse(loop.target.elts[0])
    return None


def compares_name(comparison: ast.Compare, name: str | None) -> bool:
    sides = map(ast.unparse, (comparison.left, *comparison.comparators))
    return name is not None and any(side in (name, f"{name} + 1") for side in sides)


def conjuncts(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return [part for value in test.values for part in conjuncts(value)]
    return [test]


def flags_in(test: ast.expr) -> Iterator[ast.expr]:
    """Names that are tested for their truth, as in `while not done`."""
    if isinstance(test, (ast.Name, ast.Attribute)):
        yield test
    elif isinstance(test, ast.UnaryOp):
        yield from flags_in(test.operand)
    elif isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from flags_in(value)


def repeats(iterable: ast.expr, names: Names) -> bool:
    """Whether a `for` over it goes on past the end of an epoch."""
    kinds = [type(value_of(node, names)).__name__ for node in ast.walk(iterable) if isinstance(node, ast.Name)]
    return any(name in ("cycle", "count", "repeat", "chain") for name in (*kinds, *map(called, calls(iterable))))


def _wrapped_values(iterable: ast.expr, names: Names) -> Iterator[object]:
    """What a `for` goes through, also within tqdm, enumerate or zip."""
    value = value_of(iterable, names)
    yield value.iterable if type(value).__module__.startswith("tqdm") else value
    if isinstance(iterable, ast.Call):
        for argument in iterable.args:
            yield from _wrapped_values(argument, names)


def has_bound(iterable: ast.expr, names: Names) -> bool:
    kinds = [type(value).__name__ for value in _wrapped_values(iterable, names)]
    return any(name in _BOUNDED for name in (*kinds, *map(called, calls(iterable))))


def length_of(iterable: ast.expr, names: Names) -> int | None:
    bound = range_of(iterable, names)
    return None if bound is None else len(bound)


def range_of(iterable: ast.expr, names: Names) -> range | None:
    """The range that bounds a `for`, or one like the islice that does."""
    for call in calls(iterable):
        with contextlib.suppress(TypeError, ValueError):
            if called(call) in ("range", "trange", "islice"):
                arguments = call.args[1:] if called(call) == "islice" else call.args
                return range(*(value_of(argument, names) for argument in arguments))
    return next((value for value in _wrapped_values(iterable, names) if isinstance(value, range)), None)
