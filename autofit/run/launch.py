"""This task's part of a trial: its launcher under the guardian, with the probe in it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from autofit import probe
from autofit.config.editor import RenderedJob
from autofit.core.trial import Verdict
from autofit.core.units import MiB, size
from autofit.diagnose import failures
from autofit.hardware import disks
from autofit.hardware.host import HostMemory
from autofit.probe.events import CONFIG_VARIABLE, ProbeConfig, Reader, Record
from autofit.run.sandbox import blame, rules
from autofit.run.sandbox.files import free_bytes
from autofit.run.sandbox.home import command_for
from autofit.run.sandbox.in_memory import FilesInMemory
from autofit.run.trial_events import TrialEvents
from autofit.run.vitals import Vitals
from autofit.secrets.hiding import Secrets

LOG, RECORDS = "log.txt", "records"
_LOG_TAIL_BYTES = 256 * 1024
_ROOM = "probe/_autofit_probe/scratch_room"  # the probe reads it before it saves
_ROOM_STEP_BYTES = 16 * MiB


def _record(kind: str, **values: object) -> Record:
    return {"kind": kind, "time": time.time(), "pid": 0, **values}


class Launch:
    """Tells all that it sees as records, which can be sent to another node.

    To the probe's it adds `busy`, `short_of_host`, `exit` and, at the end, `log`, which also tells of the sandbox.
    """

    def __init__(self, guardian: subprocess.Popen[bytes], plan: ProbeConfig, log: Path, machine: Machine) -> None:
        host, self._hide = machine.host, machine.secrets.hide_within
        self._guardian, self._log, self._host = guardian, log, host
        self._reader, self._reading = Reader(plan.records), TrialEvents()
        self._files = FilesInMemory(plan)
        self._vitals, self._oom_kills = Vitals(guardian.pid, log, host, self._files), host.oom_kills()
        self._saves_to_memory = plan.whole_job and disks.is_in_memory(plan.scratch)
        self._told_room_bytes: int | None = None
        self._filled_memory = ""  # why it was stopped, if that was for its files
        self._status: int | None = None
        self._plan = plan

    def news(self, wait_seconds: float) -> list[Record]:
        if self._status is not None:
            time.sleep(wait_seconds)
            return []
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._status = self._guardian.wait(wait_seconds)
        records = self._hide(self._reader.new())
        for record in records:
            if "host_bytes" in record:
                record["host_bytes"] = self._files.without_mapped(record["pid"], record["host_bytes"])
        self._reading.add(records)
        if self._status is None:
            if reason := self._vitals.short_of_host(self._reading):
                records.append(_record("short_of_host", reason=reason))
            elif self._vitals.is_crowded_by_files(self._reading):
                self._stop_for_files()
            elif self._saves_to_memory:
                self._tell_room()
            return [*records, _record("busy")] if self._vitals.is_working(self._reading) else records
        if self._status < 0 and self._status != -signal.SIGKILL:  # SLURM signals every process, in no order
            raise SystemExit(128 - self._status)
        return [*records, _record("exit", status=self._status)]

    def _about_files(self) -> str:
        where = f"{os.path.dirname(self._plan.scratch)}, which takes a trial's writes, is held in memory"
        taken = f"{size(self._files.total_bytes)} of files there left too little for the job"
        return f"{where}, and {taken}; name a folder on a disk with --scratch"

    def _stop_for_files(self) -> None:
        self._filled_memory = self._filled_memory or self._about_files()
        assert self._guardian.stdin
        self._guardian.stdin.close()

    def _tell_room(self) -> None:
        room = max(self._vitals.room_bytes(self._reading), 0) // _ROOM_STEP_BYTES * _ROOM_STEP_BYTES
        if room != self._told_room_bytes:
            path = self._log.parent / _ROOM
            with contextlib.suppress(OSError):  # a full disk is found and named elsewhere
                path.with_suffix(".new").write_text(str(room))
                path.with_suffix(".new").replace(path)
                self._told_room_bytes = room

    def account(self) -> Record:
        """What the log says went wrong, for when no rank could tell."""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
            tail = self._hide(file.read().decode(errors="replace"))
        killed = None if self._oom_kills is None else self._host.oom_kills() != self._oom_kills
        failure = failures.from_log(tail, self._status, killed)
        if killed and failure.verdict is Verdict.HOST_OOM and self._vitals.has_large_files():
            # The kernel was quicker than the watch, and the files alone may be why.
            self._filled_memory = self._filled_memory or self._about_files()
        if self._filled_memory:
            failure = failures.Failure(Verdict.DISK_FULL, self._filled_memory)
        sandbox = {**self._about_sandbox(tail), "filled_memory": self._filled_memory}
        return _record("log", blamed=failures.failed_rank(tail), sandbox=sandbox, **dataclasses.asdict(failure))

    def _about_sandbox(self, log: str) -> Record:
        told = {"error": "", "free_bytes": free_bytes(self._plan.scratch)}
        if self._status is not None and self._guardian.stdout:
            with contextlib.suppress(ValueError):  # it was killed
                told = json.loads(self._guardian.stdout.read())
        scratch = os.path.dirname(self._plan.scratch)
        return {**told, "tier": self._plan.sandbox.tier, "scratch": scratch, "lines": blame.telling_lines(log)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    host: HostMemory
    secrets: Secrets
    keep_open: Sequence[int] = ()  # locks that must outlive autofit for as long as a rank does

    @contextlib.contextmanager
    def start(self, written: RenderedJob, plan: ProbeConfig, folder: Path) -> Iterator[Launch]:
        plan = self._for_this_node(plan, written.environment)
        job = {
            "command": written.command,
            "env": {**written.environment, **_inject(plan, folder, written.environment)},
            "scratch": rules.real(plan.scratch),
            "sandbox": dataclasses.asdict(plan.sandbox),
            "caches": rules.caches(plan, written.environment),
            "temporary": rules.temporary_folder(written.environment),
        }
        # Private, since they are cleaned of secrets only when the trial ends.
        with open(os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as log:
            guardian = subprocess.Popen(
                command_for("autofit.run.guardian"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                pass_fds=self.keep_open,
            )
        assert guardian.stdin and guardian.stdout
        try:
            launch = Launch(guardian, plan, folder / LOG, self)
            guardian.stdin.write(json.dumps(job).encode() + b"\n")
            guardian.stdin.flush()
            yield launch
        finally:
            guardian.stdin.close()
            guardian.wait()
            guardian.stdout.close()
            shutil.rmtree(folder / "probe", ignore_errors=True)
            for path in (folder / LOG, *(folder / RECORDS).glob("*.jsonl")):
                self._scrub(path)

    def _for_this_node(self, plan: ProbeConfig, environment: dict[str, str]) -> ProbeConfig:
        """With this node's writable folders, and without the paths that would put a secret in plan.json."""

        def public(paths: list[str]) -> list[str]:
            return [path for path in paths if self.secrets.hide(path) == path]

        sandbox = dataclasses.replace(
            plan.sandbox,
            writable=rules.writable(plan, environment),
            protected=public(plan.sandbox.protected),
            mount_layers=rules.mount_layers(plan),
        )
        return dataclasses.replace(plan, outputs=public(plan.outputs), sandbox=sandbox)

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


def _inject(plan: ProbeConfig, folder: Path, environment: dict[str, str]) -> dict[str, str]:
    home, source = folder / "probe", Path(probe.__file__).parent
    shutil.copytree(source, home / "_autofit_probe", ignore=shutil.ignore_patterns("__pycache__", "boot.py"))
    shutil.copy(source / "boot.py", home / "sitecustomize.py")
    os.makedirs(plan.records, mode=0o700, exist_ok=True)
    plan.save(str(folder / "plan.json"))
    return {
        CONFIG_VARIABLE: str(folder / "plan.json"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(home), environment.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "TORCHINDUCTOR_CACHE_DIR": rules.inductor_cache(environment),
    }
