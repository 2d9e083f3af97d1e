"""Starts, watches and stops one launch on all its nodes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from autofit.probe.events import Event, Exit, Failure
from autofit.run.launch import Launch
from autofit.run.request import LaunchRequest


class OtherNodes(Protocol):
    """The other tasks' launches, if there are any. Each of their events has its `task`, and this machine's time."""

    def start(self, request: LaunchRequest) -> None: ...

    def poll(self) -> list[Event]: ...

    def kill(self) -> None:
        """Does not wait."""

    def wait(self) -> list[Event]:
        """Until nothing of the launch is left on any node. Gives their last events."""


@dataclass(frozen=True, kw_only=True)
class LaunchResult:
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
