"""A machine of a given size, and whole epochs on it without autofit."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from autofit.diagnose import log, text
from benchmarks.peers.jobs import HOME, Job
from tests.emulator.cards import emulated_cards
from tests.project import JOBS, ROOT, cpu_environment

SCRIPT = str(Path(__file__).with_name("train.py"))
PACE = 0.4  # of an A100: slow enough for the cards to set the speed, and not this host
RELEASED = "56d8a25"
Env = dict[str, str]
Figures = dict[str, Any]


def kept(job: Job, name: str, make: Callable[[], Any]) -> Any:
    """The whole benchmark takes hours, so each part is stored as it ends."""
    path = job.folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(make(), indent=1))
    return json.loads(path.read_text())


def source_of(version: str) -> Path:
    """The folder to import that version of autofit from."""
    if version != RELEASED:
        return ROOT
    folder = HOME.with_name(version)
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", version], cwd=ROOT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


@contextlib.contextmanager
def machine(job: Job, limit_bytes: float | None, paced: bool = False) -> Iterator[Env]:
    """On the CPU, the limit is enforced in the C allocator. A tuner that times its trials needs `paced` cards."""
    shared = {"PYTHONPATH": str(ROOT), "TORCH_EXTENSIONS_DIR": str(ROOT / "build/extensions")}
    if job.device == "cuda":
        with emulated_cards(job.ranks, (limit_bytes or 0) / 2**30, speedup=PACE if paced else None) as cards:
            yield cards.env | shared | {"NOGPU_REAL_MIB": str(job.real_mib)}
        return
    library = HOME / "tensor_bytes.so"
    if not library.exists():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", JOBS / "tensor_bytes.c", "-o", library, "-ldl"], check=True)
    limit = {"TENSOR_LIMIT_BYTES": str(int(limit_bytes) - job.mapped_bytes)} if limit_bytes else {}
    yield cpu_environment() | shared | limit | {"LD_PRELOAD": str(library)}


def launcher(job: Job) -> list[str]:
    return (
        [sys.executable, SCRIPT]
        if job.ranks == 1
        else ["torchrun", f"--nproc_per_node={job.ranks}", "--standalone", SCRIPT]
    )


def script_words(command: Sequence[str]) -> list[str]:
    return list(command[command.index(SCRIPT) + 1 :])


def call(command: list[str], env: Env, folder: Path, output: Path, seconds: float) -> int:
    with open(output, "wb") as file:
        process = subprocess.Popen(command, env=env, cwd=folder, stdout=file, stderr=file, start_new_session=True)
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # the launchers pass it on
            return process.wait() or 1


def _epoch(start: Callable[[Env, Path], int]) -> Figures:
    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.monotonic()
        status = start({"BENCH_OUT": f"{name}/out", "TENSOR_PEAK_FILE": f"{name}/peak"}, folder / "log")
        seconds, ranks = time.monotonic() - started, [json.loads(path.read_text()) for path in folder.glob("out.*")]
        if status or not ranks:
            with open(folder / "log", "rb") as file:
                found = log.first_real(log.findings(text.pieces(file)))
            kind, line = (found.cause.kind, found.line[:200]) if found else ("hang", "")
            return {"survived": False, "seconds": seconds, "kind": kind, "line": line}
        peaks = (folder / "peak").read_text().split() if (folder / "peak").exists() else []
        allocated = max([*map(int, peaks), *(rank.get("allocated", 0) for rank in ranks)])
        return {
            **min(ranks, key=lambda rank: rank["speed"]),
            "allocated": allocated,
            "survived": True,
            "seconds": seconds,
        }


def epoch(job: Job, command: list[str], env: Env, seconds: float = 400) -> Figures:
    return _epoch(lambda own, output: call(command, env | own, job.folder, output, seconds))


@contextlib.contextmanager
def quick_epochs(job: Job, env: Env) -> Iterator[Callable[[list[str], Env], Figures]]:
    """For the script's words and variables. The ranks are forked."""
    command, pipe = [sys.executable, "-m", "benchmarks.peers.forker"], subprocess.PIPE
    with subprocess.Popen(command, env=env, cwd=job.folder, stdin=pipe, stdout=pipe, text=True) as forker:

        def start(words: list[str], variables: Env, output: Path) -> int:
            assert forker.stdin and forker.stdout
            request = {"words": words, "env": variables, "ranks": job.ranks, "log": str(output)}
            print(json.dumps(request), file=forker.stdin, flush=True)
            return int(forker.stdout.readline())

        yield lambda words, variables: _epoch(lambda own, output: start(words, variables | own, output))
