"""One node's part of a launch, while it runs."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from typing import IO

from autofit.probe.events import Event, Exit
from autofit.run.processes import command_for, shell_status
from autofit.run.request import LaunchRequest

POLL_SECONDS = 0.2


class Launch:
    """A command under its guardian, with autofit's own stdin, stdout and stderr. Its one event is its `Exit`."""

    guardian_module = "autofit.run.guardian"

    def __init__(
        self, request: LaunchRequest, keep_open: Sequence[int] = (), log: IO[bytes] | None = None, **order: object
    ) -> None:
        """`keep_open` are locks that must outlive autofit for as long as a rank does. `order` is for the guardian."""
        self.status: int | None = None
        self.socket, theirs = socket.socketpair()
        with theirs:
            command = [*command_for(self.guardian_module), str(theirs.fileno())]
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
