"""Takes the script to the end of its training, as a debugger would: by jumps within its own frames.

First each branch for every so many steps is taken once. Then each loop over a range goes to its last round, with the
branches for single rounds that it has skipped, and each `break` at a limit is taken. Last, any loop that still goes on
is left. Every rank runs the same code, and is steered alike. A jump that Python refuses is simply not made, and the
trial reports only what ran.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import enum
import sys
import traceback
import warnings
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, cast

from ..same_training import conditions, exits, expressions
from . import branches

_MISSING = object()


class Stage(enum.IntEnum):
    PERIODIC = 1
    LAST_ROUND = 2
    LEAVING = 3


class Steering:
    """`on_end` is called when the script has run to its end without an error. An update has `window` batches."""

    def __init__(self, window: int, batches: float, on_end: Callable[[], None]) -> None:
        self.stage = Stage.PERIODIC
        self._window = window
        self._batches = batches  # in the whole training; infinite if that is not known
        self._skipped: dict[ast.For, range] = {}  # the rounds that each loop has left out
        self._taken: set[ast.If] = set()  # of the branches for those rounds
        self._on_end = on_end
        self._loops: dict[CodeType, list[exits.Loop]] = {}  # around the fetch, in each function on the way to it
        self._periodic: dict[CodeType, list[ast.If]] = {}  # the branches that are still to be taken
        self._last_lines: dict[CodeType, int] = {}
        self._undo: Callable[[], None] | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        """Called while the loop is fetching a batch."""
        *_, (self._outermost, _) = traceback.walk_stack(sys._getframe())
        self._outermost.f_trace = self._trace
        for frame in exits.script_frames():
            if loops := exits.loops_around(frame.f_code, frame.f_lineno):
                self._loops[frame.f_code] = loops
                self._last_lines[frame.f_code] = frame.f_lineno
                self._periodic[frame.f_code] = branches.periodic(loops[0].body, needs_name=False)
            if self._branches_in(frame.f_code) or loops:
                frame.f_trace = self._trace
        dynamo = sys.modules.get("torch._dynamo.utils")
        has_compiled = dynamo and dynamo.counters["stats"]["unique_graphs"]
        # torch.compile would try to compile a trace function of Python's. getattr(frame, "call", None) traces nothing.
        sys.settrace(getattr if has_compiled else self._on_call)

    def _branches_in(self, code: CodeType) -> list[ast.If]:
        if code not in self._periodic:
            self._periodic[code] = branches.periodic(branches.statements(code), needs_name=True)
        return self._periodic[code]

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if code in self._loops:
            return self._trace
        is_own = "-packages" not in code.co_filename and not code.co_filename.startswith((sys.base_prefix, "<"))
        if is_own and not conditions.is_library(frame.f_globals) and self._branches_in(code):
            return None if exits.module_calls_under_way() else self._trace  # a model's branches are about its layers
        return None

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._on_line(frame)
        elif event == "exception" and frame is self._outermost:
            self._error = argument[1]
        elif event == "return" and frame is self._outermost:
            has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
            if has_returned or (isinstance(self._error, SystemExit) and not self._error.code):
                self._on_end()
        return self._trace

    def _on_line(self, frame: FrameType) -> None:
        last_line = self._last_lines.get(frame.f_code, 0)
        self._last_lines[frame.f_code] = frame.f_lineno
        if self._undo:
            self._undo()
            return  # before Python 3.13, another look at the locals would drop that change
        loops = self._loops.get(frame.f_code, []) if self.stage > Stage.PERIODIC else []
        for loop in loops:
            first = loop.body[0]
            # An inner loop comes back to its first line in each of its own rounds.
            is_inner_round = isinstance(first, exits.Loop) and first.lineno <= last_line <= (first.end_lineno or 0)
            if _begins(first, frame.f_lineno) and not is_inner_round and self._hurry(loop, frame):
                return
        # Python gives no event for the line that a jump lands on, and that may be another branch.
        while self._take_branch(frame, loops):
            pass

    def _is_wanted(self, branch: ast.If, frame: FrameType) -> bool:
        names = _names(frame)
        if branches.accumulates(branch, names, self._window):
            return False
        return not branches.never_comes(branch, names, self._loops.get(frame.f_code, []), self._batches)

    def _take_branch(self, frame: FrameType, loops: list[exits.Loop]) -> bool:
        pending = self._periodic.get(frame.f_code, [])
        for branch in (branch for branch in pending if _begins(branch, frame.f_lineno)):
            if self._is_wanted(branch, frame) and _holds(branches.when_due(branch), frame):
                pending.remove(branch)
                return _enter(branch, frame)
        for loop, skipped in self._skipped.items():
            for branch in branches.of_one_round(loop) if loop in loops else ():
                is_here = _begins(branch, frame.f_lineno) and branch not in self._taken
                if is_here and _holds(branches.in_skipped_round(branch, loop, skipped, _names(frame)), frame):
                    self._taken.add(branch)
                    return _enter(branch, frame)
        for branch in branches.exits_of(loops) if loops else ():
            if _begins(branch, frame.f_lineno) and _holds(branches.when_finished(branch, _names(frame)), frame):
                return _enter(branch, frame)
        return False

    def _hurry(self, loop: exits.Loop, frame: FrameType) -> bool:
        """At the start of a round. Gives whether it has jumped."""
        names = _names(frame)
        if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name):
            rounds = expressions.range_of(loop.iter, names)
            if rounds and len(rounds) == self._window > 1:  # the batches of one update
                return False
            if rounds and names.get(loop.target.id) in rounds[:-1]:
                self._skipped[loop] = rounds[rounds.index(cast("int", names[loop.target.id])) : -1]
                return self._start_again(loop, frame, rounds[-1:])
            if rounds and names.get(loop.target.id) == rounds[-1]:
                return False
        if self.stage < Stage.LEAVING:
            return False
        if isinstance(loop, ast.For) and self._start_again(loop, frame, range(0)):
            return True
        following = branches.after(loop, branches.statements(frame.f_code))
        if following and _jump(frame, following):
            return True
        if isinstance(loop, ast.While):
            _reach_limit(loop.test, frame)
        return False

    def _start_again(self, loop: ast.For, frame: FrameType, rounds: range) -> bool:
        """A running loop's iterator is out of reach. So the loop starts anew, while a name gives it these rounds."""
        called = [call.func.id for call in expressions.calls(loop.iter) if isinstance(call.func, ast.Name)]
        called = [name for name in called if not rounds or name in ("range", "trange")]
        name = called[0] if called else ast.unparse(loop.iter)
        if not name.isidentifier() or not _jump(frame, loop):
            return False
        is_local = name in frame.f_locals
        scope = frame.f_locals if is_local else frame.f_globals
        own = scope.get(name, _MISSING)

        def undo() -> None:
            self._undo = None
            live = frame.f_locals if is_local else frame.f_globals  # reading f_locals makes Python write them back
            live[name] = own
            if own is _MISSING:  # a builtin
                del live[name]

        def call_once(*_: object, **__: object) -> range:
            if not is_local:  # other functions use that name too
                undo()
            return rounds

        scope[name] = call_once if called else rounds
        self._undo = undo
        return True


def _names(frame: FrameType) -> dict[str, object]:
    return {**frame.f_globals, **frame.f_locals}


def _begins(statement: ast.stmt, line: int) -> bool:
    """A statement that is spread over several lines may begin to run on its second."""
    head = getattr(statement, "test", None) or getattr(statement, "value", None)
    return line in (statement.lineno, getattr(head, "lineno", None))


def _holds(test: ast.expr | None, frame: FrameType) -> bool:
    with contextlib.suppress(Exception):  # a name that is not bound yet
        return test is not None and bool(eval(ast.unparse(test), _names(frame)))
    return False


def _jump(frame: FrameType, statement: ast.stmt) -> bool:
    for line in range(statement.lineno, min(statement.lineno + 2, statement.end_lineno or 0) + 1):
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # from Python 3.12, that unbound names become None
            frame.f_lineno = line  # type: ignore[misc]
            return True
    return False


def _enter(branch: ast.If, frame: FrameType) -> bool:
    """Gives whether it has jumped. A body on the line of its `if` is no place to jump to, but calls can be made."""
    if branch.body[0].lineno != branch.test.end_lineno:
        return _jump(frame, branch.body[0])
    if all(isinstance(statement, ast.Expr) for statement in branch.body):
        exec(compile(ast.Module(branch.body, []), frame.f_code.co_filename, "exec"), _names(frame))
    return False


def _reach_limit(test: ast.expr, frame: FrameType) -> None:
    """For a `while` at the end of its function: sets its counter to its limit, or its flag."""
    for part in expressions.conjuncts(test):
        assignment = None
        if isinstance(part, ast.Compare) and isinstance(part.ops[0], (ast.Lt, ast.LtE)):
            assignment = f"{ast.unparse(part.left)} = {ast.unparse(part.comparators[0])}"
        elif isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.Not):
            assignment = f"{ast.unparse(part.operand)} = True"
        if assignment:
            with contextlib.suppress(Exception):  # it cannot be assigned to
                exec(assignment, frame.f_globals, frame.f_locals)
                return
