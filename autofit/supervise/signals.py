"""Gives the launcher each signal once, whether it was sent to autofit alone or to all of the job's processes."""

import os
import resource
import signal
import subprocess
from collections.abc import Callable
from typing import NoReturn

from autofit.run.processes import STOP_SIGNALS, shell_status

PASSED_ON = (*STOP_SIGNALS, signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU)
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)  # on the others a job may save and go on
_SPREAD_SECONDS = 0.3  # SLURM signals a step's processes one by one


class Signals:
    """A terminal and SLURM signal every process, `kill` and `docker stop` only autofit, and the signal does not tell.

    A witness does: an idle process beside autofit, which dies of any signal that reaches it.
    """

    def __init__(self, receive: Callable[[int], None]) -> None:
        self._before = {
            number: signal.signal(number, lambda received, _: receive(received))
            for number in (*PASSED_ON, signal.SIGWINCH)
        }
        self._witness = _new_witness()

    def asks_to_end(self, number: int) -> bool:
        """Not if it was ignored, as SIGHUP is under nohup."""
        return number in _ENDING and self._before[signal.Signals(number)] is not signal.SIG_IGN

    def has_reached_all(self) -> bool:
        """Whether the signal that has just come went to the launcher too."""
        try:
            self._witness.wait(_SPREAD_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self._witness.communicate()
        self._witness = _new_witness()
        return True

    def close(self) -> None:
        self._witness.communicate()
        for number, handler in self._before.items():
            signal.signal(number, handler)


def _new_witness() -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    command = ["/bin/sh", "-c", "ulimit -c 0; exec /bin/cat"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)


def end_as(status: int) -> NoReturn:
    """As the launcher did. A negative status is a signal's."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(shell_status(status))  # a container's first process outlives its own signal
