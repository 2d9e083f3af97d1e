"""Runs one launch with the probe in it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autofit import probe
from autofit.core.guards import Fault
from autofit.core.secrets import Secrets
from autofit.core.trial import Verdict
from autofit.diagnose import failures
from autofit.diagnose.failures import Failure
from autofit.hardware.host import HostMemory
from autofit.job.draft import Written
from autofit.probe.records import PLAN_VARIABLE, Plan, Reader
from autofit.trial.reading import Reading
from autofit.trial.watchdog import Patience, Watchdog

LOG, RECORDS = "log.txt", "records"
_POLL_SECONDS = 0.2
_HELLO_SECONDS = 60.0
_LOG_TAIL_BYTES = 256 * 1024


@dataclass(frozen=True, kw_only=True)
class Observation:
    reading: Reading
    seconds: float
    failure: Failure | None = None
    fault: Fault | None = None  # what a guard found
    out_of_scope: str = ""


@dataclass(frozen=True, kw_only=True)
class Runner:
    host: HostMemory
    secrets: Secrets
    keep_open: Sequence[int] = ()  # locks that must outlive autofit for as long as a rank does
    patience: Patience = field(default_factory=Patience)

    def observe(
        self,
        written: Written,
        plan: Plan,
        folder: Path,
        guard: Callable[[Reading], Fault | None],
        deadline: float | None = None,
    ) -> Observation:
        """`guard` sees the reading several times a second, and ends the launch by finding a fault."""
        started, oom_kills = time.monotonic(), self.host.oom_kills()
        reading, reader = Reading(written.folder), Reader(plan.records)
        stopped: Failure | None = None
        fault, status = None, None
        with self._launched(written, plan, folder) as guardian:
            watchdog = Watchdog(guardian.pid, folder / LOG, self.host, self.patience)
            while status is None and not (reading.finished or stopped or fault or self._has_failed(reading)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = guardian.wait(_POLL_SECONDS)
                reading.add(reader.new())
                fault = guard(reading)
                stopped = watchdog.check(reading) if status is None else None
                if deadline and time.time() > deadline:
                    stopped = Failure(Verdict.CUT_SHORT, "the time budget ended")
                if not reading.all("hello") and time.monotonic() - started > _HELLO_SECONDS:
                    break
            reading.add(reader.new())
        seconds = time.monotonic() - started
        if reading.finished or fault:
            return Observation(reading=reading, seconds=seconds, fault=fault)
        if reason := _out_of_scope(reading, status):
            return Observation(reading=reading, seconds=seconds, out_of_scope=self.secrets.hide(reason))
        killed = None if oom_kills is None else self.host.oom_kills() != oom_kills
        failure = _first_failure(reading, stopped) or failures.from_log(_tail(folder / LOG), status, killed)
        hidden = Failure(failure.verdict, self.secrets.hide(failure.reason), self.secrets.hide(failure.detail))
        return Observation(reading=reading, seconds=seconds, failure=hidden)

    def _has_failed(self, reading: Reading) -> bool:
        """The other ranks would wait for the failed one until their own timeout, which may be years."""
        ends = [record for record in reading.all("failure") if record["pid"] in reading.rank_pids]
        ends += reading.all("oom") + reading.all("unsupported")
        return any(time.time() - record["time"] > self.patience.after_failure for record in ends)

    @contextlib.contextmanager
    def _launched(self, written: Written, plan: Plan, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
        environment = {**written.environment, **_inject(plan, folder, written.environment)}
        job = {"command": written.command, "env": environment, "scratch": plan.scratch}
        with (folder / LOG).open("wb") as log:  # not a pipe, which an orphan would hold open
            guardian = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("guardian.py"))],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=self.keep_open,
            )
        assert guardian.stdin
        try:
            guardian.stdin.write(json.dumps(job).encode() + b"\n")
            guardian.stdin.flush()
            yield guardian
        finally:
            guardian.stdin.close()
            guardian.wait()
            shutil.rmtree(folder / "probe", ignore_errors=True)
            for path in (folder / LOG, *(folder / RECORDS).iterdir()):
                self._scrub(path)

    def _scrub(self, path: Path) -> None:
        clean = path.with_suffix(".clean")
        with contextlib.suppress(OSError):
            with path.open(errors="surrogateescape", newline="") as source:
                if all(self.secrets.hide(line) == line for line in source):
                    return
                source.seek(0)
                with clean.open("w", errors="surrogateescape", newline="") as target:
                    target.writelines(map(self.secrets.hide, source))
            clean.replace(path)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def _inject(plan: Plan, folder: Path, environment: dict[str, str]) -> dict[str, str]:
    home, source = folder / "probe", Path(probe.__file__).parent
    shutil.copytree(source, home / "_autofit_probe", ignore=shutil.ignore_patterns("__pycache__", "boot.py"))
    shutil.copy(source / "boot.py", home / "sitecustomize.py")
    os.makedirs(plan.records, exist_ok=True)
    plan.save(str(folder / "plan.json"))
    return {
        PLAN_VARIABLE: str(folder / "plan.json"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(home), environment.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")


def _out_of_scope(reading: Reading, status: int | None) -> str:
    if unsupported := reading.last("unsupported"):
        return str(unsupported["reason"])
    if not reading.all("hello") and not status:
        return "the probe did not start in it; something in the command clears PYTHONPATH"
    if failure := next(iter(reading.all("failure", in_probe=True)), None):
        if failures.from_exception(failure["error"], failure["traceback"]).verdict is Verdict.CRASHED:
            return f"autofit's probe failed in it ({failure['error']})"
        return ""
    if status == 0 and not reading.all("failure") and not reading.all("oom"):
        if reading.all("data"):
            return "its loop ended before the measurements did; give it at least 100 steps to run"
        return "it ended without training through Trainer or Accelerator"
    return ""


def _first_failure(reading: Reading, stopped: Failure | None) -> Failure | None:
    """The earliest is the cause. Processes other than ranks may fail harmlessly, so they count only without ranks."""
    records = [record for record in reading.all("failure") if not failures.is_aftermath(record["error"])]
    of_ranks = [record for record in records if record["pid"] in reading.rank_pids]
    for record in of_ranks or ([] if stopped or reading.rank_pids else records):
        failure = failures.from_exception(record["error"], record["traceback"])
        if not reading.all("oom") or failure.verdict.lacks_memory:
            where = f" (rank {record['rank']})" if reading.world_size > 1 else ""
            return Failure(failure.verdict, failure.reason + where, failure.detail)
    if oom := reading.last("oom"):
        return Failure(
            Verdict.DEVICE_OOM, f"rank {oom['rank']} ran out of device memory, and the script caught the error"
        )
    return stopped
