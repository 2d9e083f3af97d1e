"""The parent of a trial's launcher. When its stdin closes, nothing that the trial started or made is left.

It is a process of its own so that this holds when autofit is killed outright. torchrun gives each rank its own session
and `deepspeed` abandons its ranks, so it adopts orphans as a subreaper and kills by pid. It stays outside the sandbox
and runs on the standard library alone. The first line of stdin is the job as JSON, stderr is the trial's log, stdout
takes a report as JSON, and the exit status is the launcher's.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import threading
import time
from typing import Any, NoReturn

from autofit.probe.events import Confinement
from autofit.run.sandbox import entry
from autofit.run.sandbox.files import free_bytes, listing, within_any
from autofit.run.sandbox.home import STOP_SIGNALS
from autofit.run.sandbox.log import CappedLog

_PR_SET_CHILD_SUBREAPER = 36
_SHM = "/dev/shm/"
_KILL_SECONDS = 30
_DRAIN_SECONDS = 5


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, listing("/proc")):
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
        for fd in listing(f"/proc/{pid}/fd"):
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


def _become_launcher(job: dict[str, Any], sandbox: Confinement, output: int, errors: int) -> NoReturn:
    """In the forked child. A failure of the sandbox goes to `errors`, so that it is not taken for the job's."""
    try:
        os.setsid()
        for number in (*STOP_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores the last two
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        try:
            variables = entry.confine(sandbox, job["scratch"], job["temporary"])
        except Exception as error:
            os.write(errors, os.fsencode(str(error)))
            raise
        for fd in map(int, listing("/proc/self/fd")):  # autofit's locks are the guardian's to hold
            with contextlib.suppress(OSError):
                os.set_inheritable(fd, fd <= 2)
        try:
            os.execvpe(job["command"][0], job["command"], {**job["env"], **variables})
        except OSError as error:
            os.write(2, os.fsencode(f"OSError: cannot start {job['command'][0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def _run(job: dict[str, Any], sandbox: Confinement, stopping: list[int], report: dict[str, Any]) -> int | None:
    """Gives the launcher's status, or None if it had to be stopped."""
    shm_before = {_SHM + name for name in listing(_SHM)}
    (printed, output), (told, errors) = os.pipe(), os.pipe()
    launcher = os.fork()
    if launcher == 0:
        _become_launcher(job, sandbox, output, errors)
    os.close(output)
    os.close(errors)
    pump = threading.Thread(target=CappedLog(2).drain, args=(printed,), daemon=True)
    pump.start()
    used: set[str] = set()
    status = None
    while status is None and not stopping and not select.select([sys.stdin], [], [], 0.1)[0]:
        if {_SHM + name for name in listing(_SHM)} - shm_before - used:
            used |= {path for path in _files_in_use() if path.startswith(_SHM)}
        ended, code = os.waitpid(launcher, os.WNOHANG)
        if ended:
            status = os.waitstatus_to_exitcode(code)
        report["free_bytes"] = min(report["free_bytes"], free_bytes(job["scratch"]))
    last = _files_in_use()
    _kill_all(launcher)
    pump.join(_DRAIN_SECONDS)
    if select.select([told], [], [], 0)[0]:
        report["error"] = os.fsdecode(os.read(told, 1000))
    # torch's extension builder waits for ever on the lock file of a build that was killed.
    locks = {path for path in last if os.path.basename(path) == "lock" and os.path.exists(path[:-4] + "build.ninja")}
    shared = {path for path in (used | last) - shm_before if os.path.dirname(path) + "/" == _SHM}
    for path in locks | shared:
        if not path.startswith(_SHM) and not within_any(path, sandbox.writable):
            continue  # the trial's copy is in a layer, and the real one is somebody else's
        with contextlib.suppress(OSError):
            os.unlink(path)
    return status


def main() -> int:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return 1
    job = json.loads(line)
    sandbox = Confinement(**job["sandbox"])
    with contextlib.suppress(AttributeError):  # Linux only
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stopping: list[int] = []
    for number in STOP_SIGNALS:  # SLURM signals every process of a job
        signal.signal(number, lambda received, _: stopping.append(received))
    report: dict[str, Any] = {"error": "", "free_bytes": free_bytes(job["scratch"])}  # the least that scratch had
    status = None
    try:
        with entry.folders(sandbox, job["scratch"], job["caches"]):
            status = _run(job, sandbox, stopping, report)
    except OSError as error:
        report["error"] = str(error)
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(report).encode())
    if stopping:  # told apart from any end of the launcher's: it says nothing about the trial
        signal.signal(stopping[0], signal.SIG_DFL)
        os.kill(os.getpid(), stopping[0])
    if status is None:
        return 1
    return status if status >= 0 else 128 - status
