"""Starting and ending processes, with the standard library alone."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import NoReturn

from autofit.core.errors import UsageError
from autofit.run.sandbox.files import listing

# SLURM sends these to every process of a job, in no order.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)  # an ignored signal stays so across exec
_KILL_SECONDS = 30
_PR_SET_CHILD_SUBREAPER = 36


def command_for(module: str) -> list[str]:
    """Runs a module's `main` on the standard library alone, which is quick and deaf to the job's PYTHON variables."""
    root = os.path.abspath(os.path.join(os.path.dirname(__file__), "../.."))
    code = f"import sys; sys.path.append({root!r}); from {module} import main; sys.exit(main())"
    return [sys.executable, "-I", "-S", "-c", code]


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces autofit by the command, so that the signals, stdin and exit status are the command's own."""
    sys.stdout.flush()
    sys.stderr.flush()
    for number in IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise UsageError(f"cannot start {command[0]}: {error.strerror}", "check that it runs by itself.") from None


def shell_status(status: int) -> int:
    """Python gives the end by a signal as a negative status, and a shell as 128 plus the signal."""
    return status if status >= 0 else 128 - status


def adopt_orphans() -> None:
    """So that a process whose parent has ended stays among the descendants."""
    with contextlib.suppress(AttributeError):  # Linux only
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, listing("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.get(pid, [])
    return found


def kill_descendants(group: int | None = None) -> None:
    """With SIGKILL: on gentler signals, scripts save a checkpoint."""
    if group:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_SECONDS
    while (pids := descendants()) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.01)
