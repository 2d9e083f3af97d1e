"""The folder that holds a tuning's layers and prepared data, and is removed however autofit ends."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import weakref

from autofit.run.processes import STOP_SIGNALS, command_for
from autofit.run.sandbox.files import remove


class Home:
    """A process of its own removes the folder when its stdin closes, so that holds after SIGKILL too."""

    def __init__(self, path: str) -> None:
        self.path = path
        sweeper = subprocess.Popen(
            [*command_for(__name__), path], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )
        self.close = weakref.finalize(self, _dismiss, sweeper, path)


def _dismiss(sweeper: subprocess.Popen[bytes], path: str) -> None:
    sweeper.communicate(b"\n")  # a forked child of the caller's may hold the pipe open
    remove(path)


def hold(path: str, kind: int = fcntl.LOCK_SH) -> None:
    """Keeps the folder from being swept for as long as this process lives."""
    with contextlib.suppress(OSError):  # some cluster file systems have no locks
        fcntl.flock(os.open(os.path.join(path, "lock"), os.O_RDWR | os.O_CREAT, 0o600), kind)


def main() -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.readline()
    hold(sys.argv[1], fcntl.LOCK_EX)
    remove(os.path.join(sys.argv[1], "layers"))
    os.closerange(3, 256)  # NFS keeps a file that is open, and with it the folder
    remove(sys.argv[1])
    return 0
