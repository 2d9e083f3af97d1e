"""The leader's hold on the other tasks. A job with one task has a team without members."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

from autofit.cluster.channel import Channel, Message
from autofit.core.errors import NodeError, UsageError
from autofit.core.serial import build
from autofit.core.units import duration
from autofit.hardware.node import Node
from autofit.probe.events import Record

SILENCE_SECONDS = 180.0  # longer than a follower waits for its processes and their GPU memory to go
_AGAIN = "run the same command again, or requeue the job; it goes on from the finished trials."


@dataclasses.dataclass
class Member:
    index: int
    channel: Channel
    hello: Message
    node: Node
    heard: float = 0.0
    clock_lag: float = math.inf  # the least by which a message has arrived after its own stamp

    def __str__(self) -> str:
        return f"task {self.index} on {self.node.name}"


class Leader:
    def __init__(self, arrivals: Sequence[tuple[Channel, Message]] = (), silence: float = SILENCE_SECONDS) -> None:
        self.members = [
            Member(index, channel, hello, build(Node, hello["node"]))
            for index, (channel, hello) in enumerate(arrivals, 1)
        ]
        self._silence = silence
        self._inbox: queue.SimpleQueue[tuple[Member, Message | None]] = queue.SimpleQueue()
        for member in self.members:
            threading.Thread(target=self._listen, args=(member,), daemon=True).start()

    def _listen(self, member: Member) -> None:
        while message := member.channel.receive():
            member.heard = time.monotonic()
            member.clock_lag = min(member.clock_lag, time.time() - message["sent"])
            self._inbox.put((member, message))
        self._inbox.put((member, None))

    def tell(self, kind: str, /, **values: Any) -> None:
        for member in self.members:
            member.heard = time.monotonic()
            with contextlib.suppress(OSError):  # its listener reports the loss
                member.channel.send(kind, **values)

    def _next(self, waiting_for: Sequence[Member], wait_seconds: float) -> tuple[Member, Message] | None:
        try:
            member, message = self._inbox.get(timeout=wait_seconds) if wait_seconds else self._inbox.get_nowait()
        except queue.Empty:
            if mute := next((m for m in waiting_for if time.monotonic() - m.heard > self._silence), None):
                raise NodeError(f"{mute} has not answered for {duration(self._silence)}", _AGAIN) from None
            return None
        if message is None:
            raise NodeError(f"{member} is gone: it was killed, or its node or the network failed", _AGAIN)
        if message["kind"] == "error":
            raise UsageError(f"{member}: {message['message']}", message["hint"])
        return member, message

    def _answers(self, kind: str) -> list[tuple[Member, Message]]:
        """All that comes until each member has sent one of this kind."""
        waiting, heard = {member.index: member for member in self.members}, []
        while waiting:
            if answer := self._next(list(waiting.values()), 1.0):
                heard.append(answer)
                if answer[1]["kind"] == kind:
                    del waiting[answer[0].index]
        return heard

    def hand_over(self, **order: Any) -> None:
        """In two steps, so that no node starts a training that another cannot join."""
        self.tell("prepare", **order)
        self._answers("ready")
        self.tell("go")

    # The runner's `Others`.

    def news(self) -> list[Record]:
        records = []
        while answer := self._next(self.members, 0):
            records += _records(*answer)
        return records

    def stop(self) -> None:
        self.tell("stop")

    def last_words(self) -> list[Record]:
        return [record for answer in self._answers("stopped") for record in _records(*answer)]


def _records(member: Member, message: Message) -> list[Record]:
    return [{**r, "task": member.index, "time": r["time"] + member.clock_lag} for r in message.get("records", ())]
