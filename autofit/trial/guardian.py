"""The parent of a trial's launcher. When its stdin closes, nothing that the trial started or made is left.

It is a process of its own so that this holds when autofit is killed outright. torchrun gives each rank its own session
and `deepspeed` abandons its ranks, so it adopts orphans as a subreaper and kills by pid. It runs as a script, on the
standard library alone: the first line of stdin is the job as JSON, and the exit status is the launcher's.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_SHM = "/dev/shm/"
_KILL_SECONDS = 30


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, _listing("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.get(pid, [])
    return found


def _files_in_use() -> set[str]:
    paths = set()
    for pid in _descendants():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
            paths |= {line[line.index(_SHM) :].strip() for line in maps if _SHM in line}
        for fd in _listing(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                paths.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return paths


def _kill_all(launcher: int) -> None:
    """With SIGKILL: on gentler signals, scripts save a checkpoint."""
    with contextlib.suppress(OSError):
        os.killpg(launcher, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_SECONDS
    while (pids := _descendants()) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.01)


def main() -> int:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return 1
    job = json.loads(line)
    with contextlib.suppress(AttributeError):  # Linux only
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # SLURM signals every process of a job. Handlers, unlike ignoring, are not passed on to the launcher.
    stopping: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: stopping.append(received))
    shm_before = {_SHM + name for name in _listing(_SHM)}
    os.makedirs(job["scratch"], mode=0o700, exist_ok=True)
    used: set[str] = set()
    try:
        launcher = subprocess.Popen(job["command"], env=job["env"], stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"OSError: cannot start {job['command'][0]}: {error.strerror}")
        shutil.rmtree(job["scratch"], ignore_errors=True)
        return 127
    while launcher.poll() is None and not stopping and not select.select([sys.stdin], [], [], 0.2)[0]:
        if {_SHM + name for name in _listing(_SHM)} - shm_before - used:
            used |= {path for path in _files_in_use() if path.startswith(_SHM)}
    status, last = launcher.poll(), _files_in_use()
    _kill_all(launcher.pid)
    # torch's extension builder waits for ever on the lock file of a build that was killed.
    locks = {path for path in last if os.path.basename(path) == "lock" and os.path.exists(path[:-4] + "build.ninja")}
    shared = {path for path in (used | last) - shm_before if os.path.dirname(path) + "/" == _SHM}
    for path in locks | shared:
        with contextlib.suppress(OSError):
            os.unlink(path)
    shutil.rmtree(job["scratch"], ignore_errors=True)
    if stopping:  # told apart from any end of the launcher's: it says nothing about the trial
        signal.signal(stopping[0], signal.SIG_DFL)
        os.kill(os.getpid(), stopping[0])
    return 1 if status is None else status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
