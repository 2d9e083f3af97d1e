"""The folder in which the self-test plays a user, and the commands that it runs there."""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

import autofit
from autofit.selftest.gpus import Gauge

MOST_SECONDS = 600  # for one command
_SAMPLE_SECONDS = 0.02
_MARK = "AUTOFIT_SELF_TEST"
_PR_SET_PDEATHSIG = 1
# Of the user's own job or allocation. SLURM's limits of memory still hold.
_NOT_OURS = re.compile(
    r"(SLURM(?!_MEM_|_CPUS_ON_NODE)|ACCELERATE|FSDP|TORCHELASTIC|PET|MASTER|OMPI|PMIX?|MV2)_.*|"
    r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|PYTORCH_(CUDA_)?ALLOC_CONF"
)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
# The default allocator's cache depends on the order in which the lengths come, so no one figure is its peak.
_EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class StageError(Exception):
    """Why a stage could not give its figures."""


class Project:
    """A copy of the job's scripts, with a temporary folder and an environment of its own."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self.home = home
        self.logs = home
        self.path = home / "job"
        shutil.copytree(Path(__file__).parent / "scripts", self.path, ignore=shutil.ignore_patterns("__pycache__"))
        (home / "tmp").mkdir()
        (home / "lock").touch()
        self._mark = uuid.uuid4().hex
        self._environment = {name: value for name, value in environment.items() if not _NOT_OURS.fullmatch(name)}
        self._environment |= {**_OFFLINE, **_EXPANDABLE, _MARK: self._mark, "TMPDIR": str(home / "tmp")}
        if paths := _python_path(environment):
            self._environment["PYTHONPATH"] = os.pathsep.join(paths)
        self.gpu_names = [name.strip() for name in environment.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")]

    def run(self, name: str, command: Sequence[str | Path], gpus: int = 1, gauge: Gauge | None = None) -> int:
        """Gives its status. It prints to files of this name, since a process that is left would hold a pipe open."""
        log = self.logs / f"{name}.txt"
        out = self.logs / f"{name}.out"
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_names[:gpus])}
        with log.open("w") as errors, out.open("w") as printed, (self.home / "lock").open("a") as lock:
            # If the self-test is killed, the folder is swept only once this command has stopped writing to it.
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_SH)
            process = subprocess.Popen(
                command,
                cwd=self.path,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=errors,
                pass_fds=[lock.fileno()],
                preexec_fn=_end_with_parent,
            )
        deadline = time.monotonic() + MOST_SECONDS
        try:
            while (status := process.poll()) is None:
                if time.monotonic() > deadline:
                    raise StageError(f"{name} had not ended after {MOST_SECONDS} s")
                if gauge:
                    gauge.read()
                time.sleep(_SAMPLE_SECONDS)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
        return status

    def failure(self, name: str, status: int) -> StageError:
        lines = (self.logs / f"{name}.txt").read_text(errors="replace").strip().splitlines()
        last = next((line for line in reversed(lines) if re.search(r"[Ee]rror\b", line)), "".join(lines[-1:]))
        return StageError(f"{name} ended with status {status}: {last.strip()[:300]}")

    def printed_json(self, name: str, status: int) -> Any:
        """Of a command that has ended. Libraries print before it, and after."""
        out = (self.logs / f"{name}.out").read_text(errors="replace")
        if start := re.search(r"(?m)^(\{$|\[(\{|\]$))", out):
            return json.JSONDecoder().raw_decode(out, start.start())[0]
        raise self.failure(name, status)

    def autofit(self, name: str, *words: str | Path, gpus: int = 1) -> Any:
        """Runs it, and gives the JSON that it prints."""
        return self.printed_json(name, self.run(name, [sys.executable, "-m", "autofit", *words], gpus))

    def kill_processes(self) -> list[str]:
        """Those that its commands started. It gives their names."""
        names = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    names.append(process.name())
                    process.kill()
        return names


def _end_with_parent() -> None:
    """So that a self-test that is killed outright does not leave a training behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def _python_path(environment: Mapping[str, str]) -> list[str]:
    """The commands run in another folder, and autofit may be a checkout that was never installed."""
    paths = [os.path.abspath(path) for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    root = Path(autofit.__file__).parents[1]
    return paths if root.name.endswith("-packages") else list(dict.fromkeys([*paths, str(root)]))
