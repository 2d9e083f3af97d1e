"""This node's part of the training, as the supervisor holds it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping

from autofit.run.processes import adopt_orphans, command_for, kill_descendants
from autofit.supervise.output import Output


class Training:
    """The launcher under its keeper. `ended` is called with its status, from another thread."""

    def __init__(self, command: list[str], environment: Mapping[str, str], ended: Callable[[int], None]) -> None:
        adopt_orphans()  # in case that it is the keeper which is killed
        self.output = Output()
        self._has_lost_keeper = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            self._keeper = subprocess.Popen(
                [*command_for("autofit.supervise.keeper"), str(theirs.fileno())],
                stdout=self.output.stdout,
                stderr=self.output.stderr,
                close_fds=False,  # such as MPI's, and a shell's <(...)
            )
        self.output.start()
        self._socket.sendall(json.dumps({"command": command, "environment": environment}).encode() + b"\n")
        self._answers = self._socket.makefile("rb")
        self._launcher = int(self._answers.readline() or self._keeper.pid)
        threading.Thread(target=self._wait, args=(ended,), daemon=True).start()

    def _wait(self, ended: Callable[[int], None]) -> None:
        status = b""
        with contextlib.suppress(OSError):
            status = self._answers.readline()
        self._has_lost_keeper = not status
        ended(int(status or -signal.SIGKILL))

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._launcher, number)

    def kill(self) -> None:
        """Waits until nothing of it is left."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._keeper.wait()
        kill_descendants()

    def release(self) -> None:
        """What the job has left in the background stays, as it would without autofit."""
        if self._has_lost_keeper:
            self.kill()
        with contextlib.suppress(OSError):
            self._socket.sendall(b".")
        self._keeper.wait()
