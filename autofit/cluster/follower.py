"""A follower's line to the leader, and its part in a trial."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from autofit.cluster.channel import Channel, Message
from autofit.core.errors import NodeError
from autofit.run.launch import Launch
from autofit.run.runner import POLL_SECONDS

_BEAT_SECONDS = 5.0


class Follower:
    def __init__(self, channel: Channel, index: int) -> None:
        self.index, self._channel = index, channel
        self._orders: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while order := self._channel.receive():
            self._orders.put(order)
        self._orders.put(None)

    def send(self, kind: str, /, **values: Any) -> None:
        with contextlib.suppress(OSError):  # the listener reports the loss
            self._channel.send(kind, sent=time.time(), **values)

    def order(self) -> Message:
        order = self._orders.get()
        if order is None:
            raise NodeError("task 0, which leads the search, is gone", "run the same command again to go on.")
        return order

    def wait_for_leader_to_end(self) -> None:
        """With --kill-on-bad-exit, a task that failed sooner would cut off the leader's last lines."""
        with contextlib.suppress(queue.Empty):
            self._orders.get(timeout=10)

    def attend(
        self, start: Callable[[], contextlib.AbstractContextManager[Launch]], after: Callable[[], object]
    ) -> None:
        """Reports on a launch until the leader has a new order, which is to stop or to leave."""
        with start() as launch:
            told = 0.0
            while self._orders.empty():
                if (records := launch.news(POLL_SECONDS)) or time.monotonic() - told > _BEAT_SECONDS:
                    self.send("news", records=records)
                    told = time.monotonic()
            last = [*launch.news(0), launch.account()]
        after()
        self.send("stopped", records=last)
