"""The first task's hold on the others."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import queue
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autofit.cluster.channel import Channel, encode
from autofit.cluster.messages import Detached, Error, Go, Hello, Message, News, Prepare, Ready, Recipe, Start, Stop
from autofit.core.errors import NodeError, UsageError
from autofit.core.options import Options
from autofit.core.units import duration
from autofit.run.request import LaunchRequest
from autofit.store.fingerprint import digest

if TYPE_CHECKING:
    from autofit.probe.events import Event

SILENCE_SECONDS = 180.0  # longer than a follower waits for its processes and their GPU memory to go
_AGAIN = "run the same command again, or requeue the job; it goes on from the finished trials."


@dataclasses.dataclass(eq=False)
class Member:
    """A follower, as the leader sees it."""

    index: int
    channel: Channel
    hello: Hello
    heard_at: float = 0.0
    clock_lag_seconds: float = math.inf  # the least by which a message has arrived after its own stamp

    def __str__(self) -> str:
        return f"task {self.index} on {self.hello.node.name}"

    def events_in(self, news: News) -> list[Event]:
        """With this task's number, and in the leader's time."""
        from autofit.run.trial.records import parse  # imported late, to keep reusing a result fast

        own = (data | {"task": self.index, "time": data["time"] + self.clock_lag_seconds} for data in news.events)
        return list(filter(None, map(parse, own)))


class Leader:
    """Gives orders to the followers, of which a job with one task has none. It is a Runner's `OtherNodes`."""

    def __init__(self, members: Sequence[Member] = (), silence_seconds: float = SILENCE_SECONDS) -> None:
        self.members = members
        self._busy = list(members)  # they have not yet answered the last order with Ready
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
            if isinstance(message, Detached):
                return
        self._inbox.put((member, None))

    def tell(self, order: Message) -> None:
        self._busy = list(self.members)
        body = encode(order)
        for member in self.members:
            member.heard_at = time.monotonic()
            with contextlib.suppress(OSError):  # its listener reports the loss
                member.channel.send_encoded(body)

    def start(self, request: LaunchRequest) -> None:
        self.tell(Start(recipe=_recipe(request), port=request.port, probe=request.probe))

    def poll(self, wait_seconds: float = 0.0) -> list[Event]:
        """Takes messages until none comes within `wait_seconds`, or all members are ready."""
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            while self._busy:
                match self._inbox.get(timeout=wait_seconds):
                    case member, None:
                        raise NodeError(f"{member} is gone: it was killed, or its node or the network failed", _AGAIN)
                    case member, Error(message=message, hint=hint):
                        raise UsageError(f"{member}: {message}", hint)
                    case member, Ready() | Detached():
                        self._busy.remove(member)
                    case member, News() as news:
                        events += member.events_in(news)
        for member in self._busy:
            if time.monotonic() - member.heard_at > self._silence_seconds:
                raise NodeError(f"{member} has not answered for {duration(self._silence_seconds)}", _AGAIN)
        return events

    def kill(self) -> None:
        self.tell(Stop())

    def wait(self) -> list[Event]:
        """Until each member has carried out the last order. Gives the events that came meanwhile."""
        events: list[Event] = []
        while self._busy:
            events += self.poll(wait_seconds=1.0)
        return events

    def hand_over(self, training: LaunchRequest | None = None, restarts: int | None = None) -> list[dict[str, Any]]:
        """In two steps, so that no node starts a training that another cannot join. None is the job as given.

        With a count of `restarts` it is supervised, and this gives the channels for the supervisor.
        """
        self.tell(Prepare(recipe=_recipe(training)))
        self.wait()
        self.tell(Go(restarts=restarts))
        if restarts is None:
            return []
        self.wait()
        return [member.channel.export() for member in self.members]


def _recipe(request: LaunchRequest | None) -> Recipe | None:
    """None for the job as given."""
    if request is None or request.candidate is None or request.problem is None:
        return None
    facts = request.problem.facts.without_lengths()
    return Recipe(
        candidate=request.candidate,
        problem=dataclasses.replace(
            request.problem, facts=facts, options=Options(), resumed=None, late_failures=(), only=None
        ),
        memory_fraction=request.memory_fraction,
        resume=request.resume,
        folder=str(request.job.folder),
        files_digest=digest(request.job.files),
    )
