"""The parent of a launcher. When its socket to autofit closes, no process of the launch is left.

It is a process of its own so that this holds when autofit is killed outright. torchrun gives each rank its own session
and `deepspeed` abandons its ranks, so it adopts orphans as a subreaper and kills by pid. It runs on the standard
library alone. The socket's first line is its order as JSON, and its exit status is the launcher's.
"""

import contextlib
import json
import os
import select
import signal
import sys
import threading
from typing import Any

from autofit.probe.config import Confinement
from autofit.run.processes import (
    IGNORED_BY_PYTHON,
    STOP_SIGNALS,
    adopt_orphans,
    descendants,
    kill_descendants,
    shell_status,
)
from autofit.run.sandbox import entry
from autofit.run.sandbox.files import SHM, free_bytes, listing, within, within_any
from autofit.run.trial.log import CappedLog

_DRAIN_SECONDS = 5


class Guardian:
    """Runs one command with this process's stdin, stdout and stderr, and kills all that it leaves."""

    def __init__(self, socket: int, order: dict[str, Any]) -> None:
        self.socket = socket
        self.order = order
        self._signals: list[int] = []

    def main(self) -> int:
        adopt_orphans()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        status = self.run()
        if self._signals:  # end by the signal, so that autofit does not take this for an end of the launcher's
            signal.signal(self._signals[0], signal.SIG_DFL)
            os.kill(os.getpid(), self._signals[0])
        return status

    def run(self) -> int:
        launcher = self.start()
        try:
            return self.wait(launcher)
        finally:
            kill_descendants(launcher)

    def wait(self, launcher: int) -> int:
        """Gives the launcher's status, or 1 if it is to be stopped."""
        while not self._signals and not _is_readable(self.socket, wait_seconds=0.1):
            has_ended, code = os.waitpid(launcher, os.WNOHANG)
            self.look()
            if has_ended:
                return shell_status(os.waitstatus_to_exitcode(code))
        return 1

    def look(self) -> None:
        """Is called ten times a second while the launcher runs."""

    def prepare_child(self) -> None:
        """Is called in the forked child, before it becomes the launcher."""

    def start(self) -> int:
        """Gives the launcher's pid."""
        if launcher := os.fork():
            return launcher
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


class TrialGuardian(Guardian):
    """Also confines the launcher, keeps its output as a log on stderr, and leaves no file of the trial.

    It stays outside the sandbox. At the end it answers on the socket, with fields of a SandboxReport as JSON.
    """

    def __init__(self, socket: int, order: dict[str, Any]) -> None:
        super().__init__(socket, order)
        self._sandbox = Confinement(**self.order["sandbox"])
        self._scratch = self.order["scratch"]
        self._least_free_bytes = free_bytes(self._scratch)
        self._shm_before = _in_shm()
        self._shm_used: set[str] = set()
        self._output_reader, self._output = os.pipe()
        self._error_reader, self._errors = os.pipe()  # so that the sandbox's failure is not taken for the job's

    def run(self) -> int:
        status = 1
        error = ""
        try:
            with entry.folders(self._sandbox, self._scratch, self.order["caches"]):
                status = self._run_with_log()
            if _is_readable(self._error_reader, wait_seconds=0):
                error = os.fsdecode(os.read(self._error_reader, 1000))
        except OSError as failure:
            error = str(failure)
        with contextlib.suppress(OSError):
            os.write(self.socket, json.dumps({"error": error, "free_bytes": self._least_free_bytes}).encode())
        return status

    def _run_with_log(self) -> int:
        launcher = self.start()
        os.close(self._output)
        pump = threading.Thread(target=CappedLog(2).drain, args=(self._output_reader,), daemon=True)
        pump.start()
        try:
            status = self.wait(launcher)
            in_use = _files_in_use()
        finally:
            kill_descendants(launcher)
        pump.join(_DRAIN_SECONDS)
        shared = {path for path in (self._shm_used | in_use) - self._shm_before if os.path.dirname(path) == SHM}
        for path in shared.union(filter(self._is_build_lock, in_use)):
            with contextlib.suppress(OSError):
                os.unlink(path)
        return status

    def _is_build_lock(self, path: str) -> bool:
        """torch's extension builder waits for ever on the lock file of a build that was killed."""
        folder, name = os.path.split(path)
        is_real = within_any(path, [SHM, *self._sandbox.writable])  # or else the real file is somebody else's
        return name == "lock" and is_real and os.path.exists(os.path.join(folder, "build.ninja"))

    def prepare_child(self) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(self._output, 1)
        os.dup2(self._output, 2)
        try:
            self.order["environment"] |= entry.confine(self._sandbox, self._scratch, self.order["temporary"])
        except Exception as error:
            os.write(self._errors, os.fsencode(str(error)))
            raise

    def look(self) -> None:
        self._least_free_bytes = min(self._least_free_bytes, free_bytes(self._scratch))
        if _in_shm() - self._shm_before - self._shm_used:
            self._shm_used |= {path for path in _files_in_use() if within(path, SHM)}


def _is_readable(fd: int, wait_seconds: float) -> bool:
    poll = select.poll()  # select() refuses an fd above 1023, which the leader of many tasks hands on
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(wait_seconds * 1000))


def _in_shm() -> set[str]:
    return {os.path.join(SHM, name) for name in listing(SHM)}


def _files_in_use() -> set[str]:
    paths = set()
    for pid in descendants():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
            paths |= {line[line.index(SHM) :].strip() for line in maps if SHM in line}
        for fd in listing(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                paths.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return paths


def main() -> int:
    socket = int(sys.argv[1])
    os.set_inheritable(socket, False)
    with open(socket, "rb", closefd=False) as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        return 1
    order = json.loads(line)
    kind = TrialGuardian if "sandbox" in order else Guardian
    return kind(socket, order).main()
