"""The parent of a launcher. When its socket to autofit closes, no process of the launch is left.

It is a process of its own so that this holds when autofit is killed outright. torchrun gives each rank its own session
and `deepspeed` abandons its ranks, so it adopts orphans as a subreaper and kills by pid. It runs on the standard
library alone. The socket's first line is its order as JSON, and its exit status is the launcher's.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
from typing import NoReturn

from autofit.run.processes import IGNORED_BY_PYTHON, STOP_SIGNALS, kill_descendants, shell_status
from autofit.run.sandbox.files import listing

_PR_SET_CHILD_SUBREAPER = 36


class Guardian:
    """Runs one command with this process's stdin, stdout and stderr, and kills all that it leaves."""

    def __init__(self) -> None:
        self.socket = int(sys.argv[1])
        os.set_inheritable(self.socket, False)
        with open(self.socket, "rb", closefd=False) as file:
            line = file.readline()
        if not line.endswith(b"\n"):
            sys.exit(1)
        self.order = json.loads(line)
        self._signals: list[int] = []

    def main(self) -> int:
        with contextlib.suppress(AttributeError):  # Linux only
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        status = self.run()
        if self._signals:  # end by the signal, so that autofit does not take this for an end of the launcher's
            signal.signal(self._signals[0], signal.SIG_DFL)
            os.kill(os.getpid(), self._signals[0])
        return status

    def run(self) -> int:
        launcher = self.start()
        status = self.wait(launcher)
        kill_descendants(launcher)
        return status

    def start(self) -> int:
        return os.fork() or self._become_launcher()

    def wait(self, launcher: int) -> int:
        """Gives the launcher's status, or 1 if it is to be stopped."""
        while not self._signals and not select.select([self.socket], [], [], 0.1)[0]:
            has_ended, code = os.waitpid(launcher, os.WNOHANG)
            self.look()
            if has_ended:
                return shell_status(os.waitstatus_to_exitcode(code))
        return 1

    def look(self) -> None:
        """Is called ten times a second while the launcher runs."""

    def prepare_child(self) -> None:
        """Is called in the forked child, before it becomes the launcher."""

    def _become_launcher(self) -> NoReturn:
        command = self.order["command"]
        try:
            os.setsid()
            for number in (*STOP_SIGNALS, *IGNORED_BY_PYTHON):
                signal.signal(number, signal.SIG_DFL)
            self.prepare_child()
            for fd in map(int, listing("/proc/self/fd")):  # autofit's locks are the guardian's to hold
                with contextlib.suppress(OSError):
                    os.set_inheritable(fd, fd <= 2)
            try:
                os.execvpe(command[0], command, self.order["environment"])
            except OSError as error:
                os.write(2, os.fsencode(f"OSError: cannot start {command[0]}: {error.strerror}\n"))
        finally:
            os._exit(127)


def main() -> int:
    return Guardian().main()
