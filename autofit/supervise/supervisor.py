"""The supervisor's one loop. It ends as the training did, or becomes `autofit launch` again."""

import contextlib
import dataclasses
import math
import os
import queue
import signal
import time
from pathlib import Path
from typing import NoReturn

from autofit.cluster.messages import Ended, Recover
from autofit.core.recovery import Crash
from autofit.run.processes import shell_status
from autofit.supervise import crashes, order, signals
from autofit.supervise.peers import Peers
from autofit.supervise.training import Training

_RECENT_SECONDS = 300.0  # an error that was printed longer before the end has not caused it
_LOOK_SECONDS = 2.0
_ENDING_SECONDS = 600.0  # a job that still trains this long after a signal has chosen to go on
_DYING_SECONDS = 30.0  # that a rank gets for its exit handlers, after an error that it did not catch


class Supervisor:
    """Watches this task's training."""

    def __init__(self, told: order.Order) -> None:
        self._order = told
        self._inbox: queue.SimpleQueue[int] = queue.SimpleQueue()  # a signal's number, or 0 for any other news
        self._status: int | None = None  # the launcher's
        self._has_reported = False
        self._told_to_end_at = -math.inf
        self._dying_since: float | None = None
        self._kills = crashes.KernelKills()
        self._peers = Peers(told, self._wake)
        variables = {**os.environ, **told.variables}
        environment = {name: value for name, value in variables.items() if value is not None}
        self._training = Training(told.command, environment, self._note_end)
        self._signals = signals.Signals(self._inbox.put)

    def _wake(self) -> None:
        self._inbox.put(0)

    def _note_end(self, status: int) -> None:
        self._status = status
        self._wake()

    def run(self) -> NoReturn:
        while True:
            self._take_signals()
            status = self._status
            if not self._has_reported and (ended := self._how_it_ended(status)):
                self._has_reported = True
                self._peers.report(ended)
            is_ending = time.monotonic() - self._told_to_end_at < _ENDING_SECONDS
            decision = self._peers.decision(may_recover=not is_ending)
            if isinstance(decision, Recover):
                self._recover(decision.crash)
            if decision and status is not None:
                self._leave(status)

    def _take_signals(self) -> None:
        with contextlib.suppress(queue.Empty):
            number = self._inbox.get(timeout=_LOOK_SECONDS)
            while True:
                if self._signals.asks_to_end(number):
                    self._told_to_end_at = time.monotonic()
                if number == signal.SIGWINCH:
                    self._training.output.copy_size()
                elif number and self._status is None and not self._signals.has_reached_all():
                    self._training.signal(number)
                number = self._inbox.get_nowait()

    def _how_it_ended(self, status: int | None) -> Ended | None:
        """None while it trains."""
        output = self._training.output
        if status == 0:
            return Ended(status=0)
        if status is None:
            self._kills.look()
            if self._dying_since is None and crashes.has_dying_rank(output.tails()):
                self._dying_since = time.monotonic()
            if self._dying_since is None or time.monotonic() - self._dying_since < _DYING_SECONDS:
                return None
            self._dying_since = None
        else:
            output.catch_up()
        shown = shell_status(status or 1)
        crash, is_own_error = crashes.read(
            output.tails(_RECENT_SECONDS), shown, self._kills.has_just_risen(), self._order.node
        )
        return Ended(status=shown, crash=crash, is_own_error=is_own_error) if crash or status else None

    def _recover(self, crash: Crash) -> NoReturn:
        self._signals.close()
        self._training.kill()
        self._training.output.drain()
        errors = self._training.output.tails()[0]
        if errors and not errors.endswith(b"\n"):  # a progress bar
            with contextlib.suppress(OSError):
                os.write(2, b"\n")
        crash = dataclasses.replace(crash, bars=crashes.last_bars(errors))  # only the first rank draws them
        for fd in self._order.held_fds:
            os.close(fd)
        told = self._order
        restart = order.Restart(crash=crash, restarts=told.restarts, training=told.training, started_at=told.started_at)
        order.become_launch(told.again, restart)

    def _leave(self, status: int) -> NoReturn:
        self._signals.close()
        self._training.release()
        self._training.output.drain()
        # A task that is gone may have been killed for memory, which the next launch finds out.
        finished = [] if self._peers.has_lost_one and status else [self._order.marker]
        for path in filter(None, [*finished, None if status else self._order.record]):
            with contextlib.suppress(OSError):
                Path(path).unlink()
        signals.end_as(status)


def main() -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    Supervisor(order.take_order()).run()
