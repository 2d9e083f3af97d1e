"""The parent of the training's launcher. If the supervisor dies, it kills every process of the training.

It reads the command as a line of JSON from its socket, and answers with the launcher's pid and later its status. Then
any byte tells it to go and leave the processes alone, and the socket's end tells it to kill them.
"""

import contextlib
import json
import os
import signal
import sys
import threading

from autofit.run.processes import IGNORED_BY_PYTHON, adopt_orphans, kill_descendants


def _start(command: list[str], environment: dict[str, str], mask: set[int | signal.Signals]) -> int:
    if launcher := os.fork():
        return launcher
    try:
        for number in IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execve(command[0], command, environment)
    except OSError as error:
        os.write(2, os.fsencode(f"autofit: cannot start {command[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def _reap(launcher: int, socket: int) -> None:
    with contextlib.suppress(OSError):  # no child is left, or no supervisor
        while True:
            pid, code = os.wait()
            if pid == launcher:
                os.write(socket, b"%d\n" % os.waitstatus_to_exitcode(code))


def main() -> int:
    # Blocked and not handled, so that the launcher inherits what was ignored, as under nohup.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    socket = int(sys.argv[1])
    os.set_inheritable(socket, False)
    adopt_orphans()
    with open(socket, "rb", closefd=False) as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        return 1
    launcher = _start(**json.loads(line), mask=mask)
    # The launcher stays in autofit's process group, which has the terminal. A SIGKILL for that group must spare this.
    os.setpgid(0, 0)
    is_released = False
    with contextlib.suppress(OSError):
        os.write(socket, b"%d\n" % launcher)
        threading.Thread(target=_reap, args=(launcher, socket), daemon=True).start()
        is_released = bool(os.read(socket, 1))
    if not is_released:
        kill_descendants()
    return 0
