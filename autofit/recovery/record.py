"""What is kept on disk of a supervised training, for the autofit that comes after a crash, a kill or a requeue."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from autofit.core.recovery import Crash, LateFailure, Recovery
from autofit.core.result import Result
from autofit.core.serial import build
from autofit.store.files import as_stored, read_json, write_whole
from autofit.store.folder import ResultFolder


@dataclass(kw_only=True)
class Record:
    """One training, through all its restarts. Times are since the epoch."""

    name: str  # the same for each launch with the same settings and output
    result: Result  # that it trains with
    trials: list[int]  # that this result rests on
    fingerprint: dict[str, str]  # as the job was when it began
    began_at: float  # checkpoints from then on are its own
    patterns: list[str] = field(default_factory=list)  # of their paths, as far as they are known
    has_shown_patterns: bool = False  # a trial of this very launch has
    launched_at: float = 0.0  # by the user or by SLURM
    started_at: float = 0.0  # or restarted
    starts: int = 0
    had_output: bool = False  # before it was launched
    held_bytes: int = 0  # of its fullest GPU, by others
    slurm_jobs: list[str] = field(default_factory=list)
    slurm_step: str | None = None  # as sacct takes it
    log: str | None = None  # the file in which SLURM would report a kill
    log_bytes: int = 0  # at the start
    crash: Crash | None = None  # that no restart has followed yet
    is_crash_told: bool = False  # it is among the recoveries
    failures: list[LateFailure] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)


class RecordFolder:
    """trainings/NAME/ in a result folder."""

    def __init__(self, folder: ResultFolder, name: str) -> None:
        self.path = folder.trainings / name
        self.record_file = self.path / "record.json"
        self.running_marker = self.path / "running"  # the supervisor removes it, unless it is killed
        self.guard = folder.guard_of(name)
        self.config = self.path / "config"
        self.resume_script = self.path / "resume.sh"

    @classmethod
    def all_in(cls, folder: ResultFolder) -> list[RecordFolder]:
        return [cls(folder, path.name) for path in folder.trainings.glob("*")]

    def read(self) -> Record | None:
        return read_json(self.record_file, lambda stored: build(Record, stored))

    def write(self, record: Record) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_whole(self.record_file, as_stored(record))


def has_content(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.listdir(path)) if path.is_dir() else bool(path.stat().st_size)
    return False
