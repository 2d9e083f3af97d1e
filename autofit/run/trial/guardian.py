"""The guardian of a trial. It stays outside the sandbox, its stderr is the log, and it leaves no file of the trial."""

from __future__ import annotations

import contextlib
import json
import os
import select
import threading

from autofit.probe.config import Confinement
from autofit.run.guardian import Guardian
from autofit.run.processes import descendants, kill_descendants
from autofit.run.sandbox import entry
from autofit.run.sandbox.files import SHM, free_bytes, listing, within, within_any
from autofit.run.trial.log import CappedLog

_DRAIN_SECONDS = 5


class TrialGuardian(Guardian):
    """Confines the launcher, and at the end answers on the socket with fields of a SandboxReport as JSON."""

    def __init__(self) -> None:
        super().__init__()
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
            if select.select([self._error_reader], [], [], 0)[0]:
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
        status = self.wait(launcher)
        in_use = _files_in_use()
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
    return TrialGuardian().main()
