"""One node's part of a trial, while it runs."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path

from autofit import probe
from autofit.core.trial import Verdict
from autofit.core.units import MiB, size
from autofit.diagnose import failures
from autofit.hardware import disks
from autofit.hardware.host import HostMemory
from autofit.probe import events
from autofit.probe.config import CONFIG_VARIABLE, ROOM_FILE
from autofit.run.request import LaunchRequest
from autofit.run.runner import POLL_SECONDS, Launch
from autofit.run.sandbox import blame, writable
from autofit.run.sandbox.files import free_bytes
from autofit.run.sandbox.scratch import FilesInMemory
from autofit.run.trial import LOG, RECORDS
from autofit.run.trial.events import WITH_HOST_BYTES, TrialEvents
from autofit.run.trial.records import EventReader
from autofit.run.trial.watchdog import Vitals
from autofit.secrets.hiding import Secrets

_LOG_TAIL_BYTES = 256 * 1024
_ROOM_STEP_BYTES = 16 * MiB


class TrialLaunch(Launch):
    """A launch in the sandbox, with the probe in it. To the probe's events it adds Busy, ShortOfHost and Log."""

    def __init__(self, request: LaunchRequest, host: HostMemory, secrets: Secrets, keep_open: Sequence[int] = ()):
        assert request.probe
        environment = request.job.environment
        config = self._config = writable.for_this_node(request.probe, environment, secrets.hide)
        self._host = host
        self._secrets = secrets
        self._folder = Path(config.records).parent
        self._probe_home = self._folder / "probe"
        self._log = self._folder / LOG
        self._reader = EventReader(config.records)
        self._seen = TrialEvents()
        self._files = FilesInMemory(config)
        self._oom_kills_before = host.oom_kills()
        self._saves_to_memory = config.whole_job and disks.is_in_memory(config.scratch)
        self._told_room_bytes: int | None = None
        self._filled_memory = ""  # why it was stopped, if that was for its files
        # The log and the records are private, since they are cleaned of secrets only when the trial ends.
        os.makedirs(config.records, mode=0o700, exist_ok=True)
        with open(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as log:
            super().__init__(
                request,
                keep_open,
                log,
                environment=environment | self._inject_probe(environment),
                scratch=writable.real(config.scratch),
                sandbox=dataclasses.asdict(config.sandbox),
                caches=writable.caches(config, environment),
                temporary=writable.temporary_folder(environment),
            )
        self._vitals = Vitals(self.guardian.pid, self._log, host, self._files)

    def _inject_probe(self, environment: dict[str, str]) -> dict[str, str]:
        """Copies it beside the log, and gives the variables that start it in every Python process."""
        source = Path(probe.__file__).parent
        left_out = shutil.ignore_patterns("__pycache__", "boot.py")
        shutil.copytree(source, self._probe_home / "_autofit_probe", ignore=left_out)
        shutil.copy(source / "boot.py", self._probe_home / "sitecustomize.py")
        self._config.save(str(self._folder / "plan.json"))
        return {
            CONFIG_VARIABLE: str(self._folder / "plan.json"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self._probe_home), environment.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "TORCHINDUCTOR_CACHE_DIR": writable.inductor_cache(environment),
        }

    def poll(self, wait_seconds: float = POLL_SECONDS) -> list[events.Event]:
        exits = super().poll(wait_seconds)
        news = [self._without_files(event) for event in self._secrets.hide_within(self._reader.new())]
        self._seen.add(news)
        if self.status is not None:
            return news + exits
        if reason := self._vitals.short_of_host(self._seen):
            news.append(events.ShortOfHost(reason=reason))
        elif self._vitals.is_crowded_by_files(self._seen):
            self._blame_files()
            self.kill()
        elif self._saves_to_memory:
            self._tell_room()
        if self._vitals.is_working(self._seen):
            news.append(events.Busy())
        return news

    def _without_files(self, event: events.Event) -> events.Event:
        if not isinstance(event, WITH_HOST_BYTES):
            return event
        return dataclasses.replace(event, host_bytes=self._files.without_mapped(event.pid, event.host_bytes))

    def _blame_files(self) -> None:
        self._filled_memory = self._filled_memory or (
            f"{os.path.dirname(self._config.scratch)}, which takes a trial's writes, is held in memory, and "
            f"{size(self._files.total_bytes)} of files there left too little for the job; "
            "name a folder on a disk with --scratch"
        )

    def _tell_room(self) -> None:
        """The probe reads it before it saves."""
        room_bytes = max(self._vitals.room_bytes(self._seen), 0) // _ROOM_STEP_BYTES * _ROOM_STEP_BYTES
        if room_bytes != self._told_room_bytes:
            path = self._probe_home / "_autofit_probe" / ROOM_FILE
            with contextlib.suppress(OSError):  # a full disk is found and named elsewhere
                path.with_suffix(".new").write_text(str(room_bytes))
                path.with_suffix(".new").replace(path)
                self._told_room_bytes = room_bytes

    def last_events(self) -> list[events.Event]:
        news = self.poll(0)
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
            tail = self._secrets.hide(file.read().decode(errors="replace"))
        killed = None if self._oom_kills_before is None else self._host.oom_kills() != self._oom_kills_before
        failure = failures.from_log(tail, self.status, killed)
        if killed and failure.verdict is Verdict.HOST_OOM and self._vitals.has_large_files():
            self._blame_files()  # the kernel was quicker than the watch, and the files alone may be why
        if self._filled_memory:
            failure = failures.Failure(Verdict.DISK_FULL, self._filled_memory)
        report = self._sandbox_report(tail)
        return [*news, events.Log(blamed=failures.failed_rank(tail), sandbox=report, **dataclasses.asdict(failure))]

    def _sandbox_report(self, log: str) -> events.SandboxReport:
        report = events.SandboxReport(
            tier=self._config.sandbox.tier,
            scratch=os.path.dirname(self._config.scratch),
            free_bytes=free_bytes(self._config.scratch),
            lines=blame.telling_lines(log),
            filled_memory=self._filled_memory,
        )
        if self.status is not None:
            with contextlib.suppress(OSError, ValueError):  # the guardian was killed before it could answer
                return dataclasses.replace(report, **json.loads(self.socket.recv(2**16, socket.MSG_DONTWAIT)))
        return report

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._probe_home, ignore_errors=True)
        for path in (self._log, *(self._folder / RECORDS).glob("*.jsonl")):
            _scrub(path, self._secrets)


def _scrub(path: Path, secrets: Secrets) -> None:
    clean = path.with_suffix(".clean")
    with contextlib.suppress(OSError), path.open(errors="surrogateescape", newline="") as source:
        if any(secrets.hide(line) != line for line in source):
            source.seek(0)
            with clean.open("w", errors="surrogateescape", newline="") as target:
                target.writelines(map(secrets.hide, source))
            clean.replace(path)
