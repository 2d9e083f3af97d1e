"""A user's project folder, in which tests run autofit as a user would."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
JOBS = ROOT / "tests" / "jobs"
MiB, GiB = 2**20, 2**30
QUIET = "--report_to none --save_strategy no --output_dir output --disable_tqdm true"


def cpu_environment():
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def result(self):
        return json.JSONDecoder().raw_decode(self.out)[0]


class Project:
    def __init__(self, path, env, python=sys.executable):
        self.path, self._python = path, python
        self.scratch = path.parent / "scratch"
        for folder in (path, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)
        self._mark = uuid.uuid4().hex
        self.env = {**env, "TEST_PROJECT": self._mark}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start compiles torch anew
        for source in (
            JOBS / "tiny.py",
            JOBS / "loop.py",
            JOBS / "habits.py",
            ROOT / "examples/train.py",
            ROOT / "examples/config.yaml",
        ):
            shutil.copy(source, path)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def read(self, name):
        return (self.path / name).read_text()

    def command(self, line):
        verb, *rest = shlex.split(line)
        own = ["--json", "--scratch", str(self.scratch), "--out", "result"] if verb != "show" else []
        return [self._python, "-m", "autofit", verb, *own, *rest]

    def autofit(self, line, expect=0, stdin=None, **env):
        return self.run(self.command(line), expect, stdin=stdin, **env)

    def start(self, line, through=()):
        pipe, command = subprocess.PIPE, [*through, *self.command(line)]
        # A shell ignores SIGINT in what it starts in the background, and that would be inherited.
        heeds = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command, preexec_fn=heeds, cwd=self.path, env=self.env, stdout=pipe, stderr=pipe, text=True
        )

    def run(self, command, expect=0, cwd=None, stdin=None, **env):
        words = shlex.split(command) if isinstance(command, str) else command
        done = subprocess.run(
            words,
            cwd=cwd or self.path,
            env={**self.env, **env},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        assert expect is None or done.returncode == expect, done.stderr[-6000:]
        return Ran(done.returncode, done.stdout, done.stderr)

    def trials(self):
        paths = sorted(self.path.glob("result/trials/*/trial.json"), key=lambda path: int(path.parent.name))
        return [json.loads(path.read_text()) for path in paths]

    def outcomes(self):
        return [outcome for trial in self.trials() for outcome in trial["outcomes"]]

    def files(self):
        """The user's own, with their bytes."""
        paths = (path for path in self.path.rglob("*") if "result" not in path.relative_to(self.path).parts[:1])
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == self._mark:
                    found.append(process)
        return found

    def assert_nothing_left(self, within=0.0):
        wait_until(lambda: not self.processes() and not any(self.scratch.iterdir()), within)

    def assert_fault_cleared(self, within):
        """After tiny.py's `litters` quirk and a fault in trial 1: judged in time, and its litter gone."""
        line = next(line for line in self.read("result/trials/1/log.txt").splitlines() if "litter:" in line)
        litter = json.JSONDecoder().raw_decode(line.partition("litter: ")[2])[0]
        seconds = (self.path / "result/trials/1/trial.json").stat().st_mtime - litter["time"]
        assert seconds < within
        assert not os.path.exists(litter["file"])
        for port in litter["ports"]:
            with socket.socket() as caller:
                assert caller.connect_ex(("127.0.0.1", port)) != 0
        self.assert_nothing_left()
        return round(seconds, 1)

    def run_counting_tensors(self, command, limit_bytes=None, expect=0, cwd=None):
        """Gives the run and its highest rank's peak of tensor bytes, as counted in the C allocator."""
        library, peaks = self.path.parent / "tensor_bytes.so", self.path.parent / "peaks.txt"
        if not library.exists():
            subprocess.run(
                ["cc", "-O2", "-shared", "-fPIC", JOBS / "tensor_bytes.c", "-o", library, "-ldl"], check=True
            )
        peaks.write_text("")
        limit = {"TENSOR_LIMIT_BYTES": str(limit_bytes)} if limit_bytes else {}
        ran = self.run(
            command,
            expect,
            cwd,
            LD_PRELOAD=library.name,
            LD_LIBRARY_PATH=str(library.parent),
            TENSOR_PEAK_FILE=str(peaks),
            **limit,
        )
        return ran, max(map(int, peaks.read_text().split()), default=0)


def wait_until(condition, seconds, every=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not come about in time"
        time.sleep(every)
