"""What passes through exec between `autofit launch` and the supervisor. Each way, it is JSON in one variable."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from autofit.core.recovery import Crash
from autofit.core.serial import build, fields_of
from autofit.run.processes import become, command_for

T = TypeVar("T")

_ORDER = "AUTOFIT_SUPERVISOR_ORDER"
_RESTART = "AUTOFIT_RESTART"


@dataclass(frozen=True, kw_only=True)
class Order:
    """What one task's supervisor is to do."""

    command: list[str]
    variables: dict[str, str | None]  # in which the training differs from autofit; None removes one
    again: list[str]  # autofit's arguments, for after a crash
    node: str
    restarts: int  # so far
    leads: bool
    links: list[dict[str, Any]]  # to the leader or to the followers, as `Channel.export` gives them
    training: str = ""  # its name, and when it was started: only the leader has these and what follows
    started_at: float = 0.0
    record: str | None = None  # a file to remove when the training has succeeded
    marker: str | None = None  # one to remove when it was seen to end in any way
    held_fds: tuple[int, ...] = ()  # locks that last as long as the training


@dataclass(frozen=True, kw_only=True)
class Restart:
    """Why `autofit launch` runs again."""

    crash: Crash
    restarts: int  # before this one
    training: str
    started_at: float


def _take(name: str, kind: type[T]) -> T | None:
    text = os.environ.pop(name, None)
    return build(kind, json.loads(text)) if text else None


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """How this autofit was started, so that its supervisor can start it again."""

    again: list[str]
    own_variables: dict[str, str]  # that it has taken out of the job's environment

    def become(self, command: list[str], environment: Mapping[str, str], **more: Any) -> NoReturn:
        """`more` are fields of the Order."""
        own = {**os.environ, **self.own_variables}
        variables = {
            name: environment.get(name) for name in {*own, *environment} if own.get(name) != environment.get(name)
        }
        order = Order(command=command, variables=variables, again=self.again, **more)
        become(command_for("autofit.supervise.supervisor"), own | {_ORDER: json.dumps(order, default=fields_of)})


def take_order() -> Order:
    order = _take(_ORDER, Order)
    assert order
    return order


def become_launch(words: Sequence[str], restart: Restart) -> NoReturn:
    # With -m, a file in the working folder could hide a module of the same name.
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), {root!r}]; from autofit.cli.main import main; "
    command = [sys.executable, "-c", f"{code}sys.exit(main())", *words]
    become(command, {**os.environ, _RESTART: json.dumps(restart, default=fields_of)})


def take_restart() -> Restart | None:
    return _take(_RESTART, Restart)
