"""The values of expressions in the script's source. Only those that cannot change anything are evaluated."""

from __future__ import annotations

import ast
import contextlib
import functools
import numbers
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

UNKNOWN = object()
_PURE_CALLS = ("len", "int", "float", "min", "max", "round", "abs", "ceil", "floor", "get", "getattr", "item")
_IMPURE = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.comprehension, ast.Starred)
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


def value_of(node: ast.expr, names: Mapping[str, Any]) -> Any:
    with contextlib.suppress(Exception):  # a name that is not bound yet, or whatever a property raises
        if code := _compiled(node):
            return eval(code, {}, names)
    return UNKNOWN


def number(value: Any) -> float | None:
    if getattr(type(value), "__name__", "") == "Tensor" and value.numel() == 1 and not value.is_floating_point():
        value = value.item()  # a step counter that is kept as a buffer
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def gap(comparison: ast.Compare, names: Mapping[str, Any]) -> float | None:
    """Its last two sides' difference, which is zero where the comparison first turns."""
    operator = comparison.ops[-1]
    if not isinstance(operator, _ORDERINGS) or any(isinstance(node, ast.Mod) for node in ast.walk(comparison)):
        return None
    left, right = (number(value_of(side, names)) for side in [comparison.left, *comparison.comparators][-2:])
    if left is None or right is None or abs(left - right) == float("inf") or left != left or right != right:
        return None
    one_later = isinstance(operator, (ast.Gt, ast.LtE)) and isinstance(left - right, int)
    return left - right - one_later


def conjuncts(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return [part for value in test.values for part in conjuncts(value)]
    return [test]


def is_setting(test: ast.expr) -> bool:
    """Whether it asks only for an option, as `args.debug` and `args.limit is not None` do."""
    if isinstance(test, ast.Compare):
        return isinstance(test.ops[0], (ast.Is, ast.IsNot))
    return isinstance(test, ast.Attribute) and test.attr not in ("sync_gradients", "is_main_process")


def flags_in(test: ast.expr) -> Iterator[ast.expr]:
    """Names that are tested for their truth, as in `while not done`."""
    if isinstance(test, (ast.Name, ast.Attribute)):
        yield test
    elif isinstance(test, ast.UnaryOp):
        yield from flags_in(test.operand)
    elif isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from flags_in(value)


def repeats(iterable: ast.expr, names: Mapping[str, Any]) -> bool:
    """Whether a `for` over it goes on past the end of an epoch."""
    kinds = [type(value_of(node, names)).__name__ for node in ast.walk(iterable) if isinstance(node, ast.Name)]
    return any(name in ("cycle", "count", "repeat", "chain") for name in (*kinds, *map(called, calls(iterable))))


def range_in(iterable: ast.expr, names: Mapping[str, Any]) -> range | None:
    """The range that bounds a `for`, also within tqdm, enumerate, zip or islice."""
    for node in ast.walk(iterable):
        with contextlib.suppress(TypeError, ValueError):
            if isinstance(node, ast.Call) and called(node) in ("range", "trange", "islice"):
                arguments = node.args[1:] if called(node) == "islice" else node.args
                return range(*(value_of(argument, names) for argument in arguments))
    outer = [iterable, *iterable.args] if isinstance(iterable, ast.Call) else [iterable]
    for node in outer:
        value = value_of(node, names)
        value = value.iterable if type(value).__module__.startswith("tqdm") else value
        if isinstance(value, range):
            return value
    return None
