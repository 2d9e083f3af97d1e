"""Starts, watches and stops one launch on all its nodes."""

import contextlib
import json
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import IO, Protocol

from autofit.probe.events import Event, Exit, Failure
from autofit.probe.facts import Record
from autofit.run.processes import command_for, shell_status
from autofit.run.request import LaunchRequest

POLL_SECONDS = 0.2


class Launch:
    """One node's part of a launch: a command under its guardian, with autofit's streams. Its one event is an `Exit`."""

    def __init__(
        self, request: LaunchRequest, keep_open: Sequence[int] = (), log: IO[bytes] | None = None, **order: object
    ) -> None:
        """`keep_open` are locks that must outlive autofit for as long as a rank does. `order` is for the guardian."""
        self.status: int | None = None
        self.socket, theirs = socket.socketpair()
        with theirs:
            command = [*command_for("autofit.run.guardian"), str(theirs.fileno())]
            fds = [theirs.fileno(), *keep_open]
            self.guardian = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, pass_fds=fds)
        order = {"command": request.job.command, "environment": request.job.environment, **order}
        self.socket.sendall(json.dumps(order).encode() + b"\n")

    def poll(self, wait_seconds: float = POLL_SECONDS) -> list[Event]:
        """What has happened since the last call."""
        if self.status is not None:
            time.sleep(wait_seconds)
            return []
        try:
            self.status = self.guardian.wait(wait_seconds)
        except subprocess.TimeoutExpired:
            return []
        if self.status < 0 and self.status != -signal.SIGKILL:  # the job was signalled, and the guardian heard first
            raise SystemExit(shell_status(self.status))
        return [Exit(status=self.status)]

    def last_events(self) -> list[Event]:
        """To be taken before any node is stopped, since a rank whose neighbours are killed fails too."""
        return self.poll(0)

    def kill(self) -> None:
        """Does not wait."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kills it, and waits until nothing of it is left."""
        self.kill()
        self.guardian.wait()
        self.socket.close()


class OtherNodes(Protocol):
    """The other tasks' launches, if there are any. Each of their events has its `task`, and this machine's time."""

    def start(self, request: LaunchRequest) -> None: ...

    def poll(self) -> list[Event]: ...

    def kill(self) -> None:
        """Does not wait."""

    def wait(self) -> list[Event]:
        """Until nothing of the launch is left on any node. Gives their last events."""


class LaunchResult(Record):
    """How a launch ended."""

    exit_status: int | None  # the earliest that is not 0, or else 0; None if every launcher had to be stopped
    last_events: list[Event]  # that no poll has given
    seconds: float


class Runner:
    """Runs one launch at a time. `start_here` makes this node's part of it: a plain Launch, or a trial's."""

    def __init__(self, others: OtherNodes, start_here: Callable[[LaunchRequest], Launch] = Launch) -> None:
        self._others = others
        self._start_here = start_here

    def start(self, request: LaunchRequest) -> Launch:
        """A caller that may not get as far as `stop` must close the Launch."""
        self._started = time.monotonic()
        self._exits: list[Exit] = []
        self._others.start(request)
        self._launch = self._start_here(request)
        return self._launch

    def poll(self) -> list[Event]:
        """Waits a moment, and gives what has happened on any node since the last call."""
        events = self._launch.poll() + self._others.poll()
        self._exits += (event for event in events if isinstance(event, Exit))
        return events

    def stop(self) -> LaunchResult:
        """Kills what still runs, on all nodes together, and waits until it is gone."""
        with contextlib.closing(self._launch):
            events = self._launch.last_events()
            stopped_at = time.time()
            self._others.kill()
        for event in self._others.wait():
            if event.time < stopped_at or not isinstance(event, (Failure, Exit)):  # a later one is the stop's doing
                events.append(event)
        self._exits += (event for event in events if isinstance(event, Exit))
        first = min(self._exits, key=lambda event: (event.status == 0, event.time), default=None)
        status = first.status if first else None
        return LaunchResult(exit_status=status, last_events=events, seconds=time.monotonic() - self._started)
