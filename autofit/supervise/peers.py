"""How the supervisors of a job's tasks come to one decision. Each follower tells the leader how its training ended."""

import contextlib
import threading
import time
from collections.abc import Callable

from autofit.cluster.channel import Channel
from autofit.cluster.messages import Ended, Leave, Message, Recover
from autofit.supervise.order import Order

# How long the leader waits for the other tasks after a failure, before it takes that failure for the cause.
_OWN_ERROR_SECONDS = 3.0
_AFTERMATH_SECONDS = 45.0  # the failed node's launcher may take 30 s to end its other ranks

Decision = Recover | Leave  # Leave: each training ends as it would without autofit


class Peers:
    """The other supervisors, of which a job with one task has none. `wake` is called when one has spoken."""

    def __init__(self, order: Order, wake: Callable[[], None]) -> None:
        self._leads = order.leads
        self._channels = [Channel.restore(link) for link in order.links]
        self._ends: list[tuple[float, Ended]] = []
        self._decision: Decision | None = None
        self._has_reported = False
        self.has_lost_one = False
        for channel in self._channels:
            threading.Thread(target=self._listen, args=(channel, wake), daemon=True).start()

    def _listen(self, channel: Channel, wake: Callable[[], None]) -> None:
        message = channel.receive()
        if isinstance(message, (Recover, Leave)):
            self._decision = message
        elif isinstance(message, Ended):
            self._ends.append((time.monotonic(), message))
        else:
            self.has_lost_one = True
        wake()

    def _tell(self, message: Message) -> None:
        for channel in self._channels:
            with contextlib.suppress(OSError):  # its listener reports the loss
                channel.send(message)

    def report(self, ended: Ended) -> None:
        """Once, of this task's training."""
        self._has_reported = True
        if self._leads:
            self._ends.append((time.monotonic(), ended))
        else:
            self._tell(ended)

    def decision(self, may_recover: bool) -> Decision | None:
        """None while it is open."""
        if self._decision is None:
            decision = self._weigh() if self._leads else None
            if self.has_lost_one or (not may_recover and (self._has_reported or decision)):
                decision = Leave(status=0)
            if decision:
                self._decide(decision)
        return self._decision

    def _decide(self, decision: Decision) -> None:
        self._decision = decision
        self._tell(decision)

    def _weigh(self) -> Decision | None:
        if crash := next((ended.crash for _, ended in self._ends if ended.crash), None):
            return Recover(crash=crash)
        for told_at, ended in self._ends:
            patience = _OWN_ERROR_SECONDS if ended.is_own_error else _AFTERMATH_SECONDS
            if ended.status and time.monotonic() - told_at > patience:
                return Leave(status=0)
        return Leave(status=0) if len(self._ends) > len(self._channels) else None
