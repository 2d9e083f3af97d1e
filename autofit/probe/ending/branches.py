"""The branches in a script's source that a short run does not take: those for every so many steps, and its exits."""

from __future__ import annotations

import ast
import copy
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

from ..same_training import exits, expressions
from ..same_training.expressions import Names

_COUNTER = re.compile(r"(?i)step|iter|epoch|update|batch")
_JUMPS = (ast.Break, ast.Return, ast.Continue, ast.Raise)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.cache
def statements(code: CodeType) -> list[ast.stmt]:
    """The body of a function or a module. Empty if it has no source."""
    tree = exits.tree_of(code.co_filename)
    if isinstance(tree, ast.Module) and code.co_name == "<module>":
        return tree.body
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, _FUNCTIONS) and node.name == code.co_name:  # noqa: SIM102
            if code.co_firstlineno in (part.lineno for part in (node, *node.decorator_list)):
                return node.body
    return []


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return []
    return [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]


def _walk(body: Sequence[ast.stmt], enters: Callable[[ast.stmt], bool] = bool) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        for block in _blocks(statement) if enters(statement) else ():
            yield from _walk(block, enters)


def _remainder(node: ast.AST) -> ast.BinOp | None:
    """The `step % 100` of `step % 100 == 0` or of `not step % 100`."""
    inner = None
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
        inner = node.left
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        inner = node.operand
    return inner if isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Mod) else None


def periodic(body: Sequence[ast.stmt], needs_name: bool) -> list[ast.If]:
    """Outside the training loop itself, the counter's name must say that it counts steps or epochs."""
    found = []
    for statement in _walk(body):
        if isinstance(statement, ast.If):
            counters = [ast.unparse(one.left) for one in map(_remainder, ast.walk(statement.test)) if one]
            if any(_COUNTER.search(counter) or not needs_name for counter in counters):
                found.append(statement)
    return found


def never_comes(branch: ast.If, names: Names, loops: Sequence[exits.Loop], batches: float) -> bool:
    """Whether its period is longer than the training, of so many batches. That is how people turn an evaluation off."""
    ranges = {
        ast.unparse(one.target): expressions.range_of(one.iter, names) for one in loops if isinstance(one, ast.For)
    }
    for remainder in filter(None, map(_remainder, ast.walk(branch.test))):
        counters = [ranges.get(node.id) for node in ast.walk(remainder.left) if isinstance(node, ast.Name)]
        most = min((rounds[-1] + 1 for rounds in counters if rounds), default=batches)
        if (expressions.number(expressions.value_of(remainder.right, names)) or 0) <= most:
            return False
    return True


def of_one_round(loop: ast.For) -> list[ast.If]:
    """Those such as `if epoch == 3`, where a script may unfreeze its model."""
    branches = (statement for statement in _walk(loop.body) if isinstance(statement, ast.If))
    return [one for one in branches if not any(isinstance(line, _JUMPS) for line in one.body)]


def in_skipped_round(branch: ast.If, loop: ast.For, skipped: range, names: Names) -> ast.expr | None:
    """Its test as it would have been in the one of these rounds that it names."""

    def names_round(node: ast.AST) -> bool:
        if not (isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq)):
            return False
        counter = ast.unparse(loop.target)
        offset = {counter: 0, f"{counter} + 1": 1}.get(ast.unparse(node.left))
        wanted = expressions.value_of(node.comparators[0], names)
        return offset is not None and isinstance(wanted, int) and wanted - offset in skipped

    return _with_true(branch.test, names_round)


def accumulates(branch: ast.If, names: Names, window: int) -> bool:
    """Whether it is the branch that makes the update, which comes by itself."""
    periods = [expressions.value_of(one.right, names) for one in map(_remainder, ast.walk(branch.test)) if one]
    calls = {expressions.called(call) for statement in branch.body for call in expressions.calls(statement)}
    return window in periods and not calls.isdisjoint(("step", "backward", "zero_grad"))


def exits_of(loops: Sequence[exits.Loop]) -> list[ast.If]:
    """The branches that leave these nested loops. Those of other loops within them, such as an evaluation's, do not."""
    inside = _walk(loops[0].body, lambda statement: statement in loops or not isinstance(statement, exits.Loop))
    branches = (statement for statement in inside if isinstance(statement, ast.If))
    return [one for one in branches if any(isinstance(line, (ast.Break, ast.Return)) for line in one.body)]


def _with_true(test: ast.expr, is_due: Callable[[ast.AST], object]) -> ast.expr | None:
    """None if no part of it is replaced."""

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.Constant(True) if is_due(node) else self.generic_visit(node)

    changed = Replacer().visit(copy.deepcopy(test))
    return changed if isinstance(changed, ast.expr) and ast.dump(changed) != ast.dump(test) else None


def when_due(branch: ast.If) -> ast.expr | None:
    """Its test as it will be when its period has come."""
    return _with_true(branch.test, _remainder)


def when_finished(branch: ast.If, names: Names) -> ast.expr | None:
    """Its test as it will be when its counters have reached their limits."""

    def reaches_limit(node: ast.AST) -> bool:
        if not (isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Gt, ast.GtE, ast.Eq))):
            return False
        sides = [expressions.number(expressions.value_of(side, names)) for side in (node.left, node.comparators[0])]
        return isinstance(sides[0], int) and sides[1] is not None and "rank" not in ast.unparse(node)

    return _with_true(branch.test, reaches_limit)


def after(loop: exits.Loop, body: Sequence[ast.stmt]) -> ast.stmt | None:
    """The statement that follows a loop in this body, at whatever depth it lies. None at the end of a function."""
    for at, statement in enumerate(body):
        if loop in _walk([statement]):
            within = (after(loop, block) for block in _blocks(statement) if statement is not loop)
            return next(filter(None, within), None) or next(iter(body[at + 1 :]), None)
    return None
