"""The first task's hold on the others."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from autofit.cluster.channel import Channel
from autofit.cluster.messages import Error, Go, Hello, Message, News, Prepare, Ready, Start, Stop
from autofit.cluster.recipe import Recipe
from autofit.core.errors import NodeError, UsageError
from autofit.core.units import duration
from autofit.run.request import LaunchRequest

if TYPE_CHECKING:
    from autofit.probe.events import Event

SILENCE_SECONDS = 180.0  # longer than a follower waits for its processes and their GPU memory to go
_AGAIN = "run the same command again, or requeue the job; it goes on from the finished trials."


class Member:
    """A follower, as the leader sees it."""

    def __init__(self, index: int, channel: Channel, hello: Hello) -> None:
        self.index = index
        self.channel = channel
        self.hello = hello
        self.node = hello.node
        self.heard_at = 0.0
        self.clock_lag_seconds = math.inf  # the least by which a message has arrived after its own stamp

    def __str__(self) -> str:
        return f"task {self.index} on {self.node.name}"

    def events_in(self, message: Message) -> Iterator[Event]:
        """With this task's number, and in the leader's time."""
        from autofit.run.trial.records import parse  # a reused result does not wait for it

        for data in message.events if isinstance(message, News) else ():
            if event := parse(data | {"task": self.index, "time": data["time"] + self.clock_lag_seconds}):
                yield event


class Leader:
    """Gives orders to the followers, of which a job with one task has none. It is a Runner's `OtherNodes`."""

    def __init__(self, members: Sequence[Member] = (), silence_seconds: float = SILENCE_SECONDS) -> None:
        self.members = members
        self._silence_seconds = silence_seconds
        self._inbox: queue.SimpleQueue[tuple[Member, Message | None]] = queue.SimpleQueue()
        for member in members:
            threading.Thread(target=self._listen, args=(member,), daemon=True).start()

    def _listen(self, member: Member) -> None:
        while message := member.channel.receive():
            member.heard_at = time.monotonic()
            if isinstance(message, News):
                member.clock_lag_seconds = min(member.clock_lag_seconds, time.time() - message.sent_at)
            self._inbox.put((member, message))
        self._inbox.put((member, None))

    def tell(self, order: Message) -> None:
        for member in self.members:
            member.heard_at = time.monotonic()
            with contextlib.suppress(OSError):  # its listener reports the loss
                member.channel.send(order)

    def _next(self, waiting_for: Sequence[Member], wait_seconds: float) -> tuple[Member, Message] | None:
        try:
            member, message = self._inbox.get(timeout=wait_seconds)
        except queue.Empty:
            for member in waiting_for:
                if time.monotonic() - member.heard_at > self._silence_seconds:
                    silence = duration(self._silence_seconds)
                    raise NodeError(f"{member} has not answered for {silence}", _AGAIN) from None
            return None
        if message is None:
            raise NodeError(f"{member} is gone: it was killed, or its node or the network failed", _AGAIN)
        if isinstance(message, Error):
            raise UsageError(f"{member}: {message.message}", message.hint)
        return member, message

    def wait(self) -> list[Event]:
        """Until each member has carried out the last order. Gives the events that came meanwhile."""
        waiting = list(self.members)
        events: list[Event] = []
        while waiting:
            if answer := self._next(waiting, 1.0):
                member, message = answer
                events += member.events_in(message)
                if isinstance(message, Ready):
                    waiting.remove(member)
        return events

    def hand_over(self, training: LaunchRequest | None = None) -> None:
        """In two steps, so that no node starts a training that another cannot join. None is the job as given."""
        self.tell(Prepare(Recipe.of(training) if training else None))
        self.wait()
        self.tell(Go())

    def start(self, request: LaunchRequest) -> None:
        self.tell(Start(Recipe.of(request), request.port, request.probe))

    def poll(self) -> list[Event]:
        events: list[Event] = []
        while answer := self._next(self.members, 0):
            member, message = answer
            events += member.events_in(message)
        return events

    def kill(self) -> None:
        self.tell(Stop())
