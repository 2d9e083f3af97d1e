"""Every file name of a result folder, and how each is read and written."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Values
from autofit.core.errors import CannotWriteError, UsageError
from autofit.core.recovery import LateFailure
from autofit.core.result import FORMAT, Result
from autofit.core.serial import build, check
from autofit.core.trial import Trial
from autofit.core.units import MiB, size
from autofit.report.progress import say
from autofit.store import config_copies
from autofit.store.config_copies import is_on_disk, put_on_disk
from autofit.store.files import FULL, UNREADABLE, as_stored, read_json, read_text, try_lock, update, write_whole

RUNS = Path("autofit-runs")
TRIAL_BYTES = 8 * MiB  # a few times what the log and the records of a trial take
IGNORE_TITLE = "# Written by autofit. The rest of this folder can be committed."
_OWN_NAMES = ("result.json", "run.sh", "proposal.sh", "config", "trials", "cache", "state.json", "started", "trainings")


def result_from(stored: dict[str, Any]) -> Result:
    """An older result or trial lacks some fields. For it alone, they come from the stored sentences."""
    check(Result, stored)
    if stored.get("format", FORMAT) > FORMAT:
        raise ValueError("a later release wrote it")
    for fixed in stored.get("fixed_in_code", ()):
        fixed.setdefault("has_gain", fixed["gain"] != "no gain")
        fixed.setdefault("left_out", [key for key, reason in stored["left_out"].items() if fixed["change"] in reason])
    result = build(Result, stored)
    if config := result.config:
        needed = {"knobs": config.knobs, "as_given": result.as_given, "facts": result.facts}
        if missing := [key for key, value in needed.items() if not value]:
            raise ValueError(f"it has a config, and no {missing[0]}")
    return result


def _state_from(stored: dict[str, Any]) -> State:
    check(State, stored)
    return build(State, stored)


def _cause(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _trial_from(stored: dict[str, Any]) -> Trial:
    from autofit.diagnose.failures import may_lack_memory  # slow to import, and a reuse reads no trial

    for outcome in stored["outcomes"]:
        outcome.setdefault("is_projected", "(projected)" in outcome["reason"])
        outcome.setdefault("may_lack_memory", may_lack_memory(outcome["reason"]))
    return build(Trial, stored)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredFailure:
    job: str  # digest of the fingerprint and the pins, for which alone it counts
    failure: LateFailure


@dataclasses.dataclass
class State:
    """What outlives a result."""

    first_trial: int = 1  # those before it were set aside by --retune
    retuning: bool = False  # a --retune that was interrupted goes on from its own trials
    retuned_by: str | None = None  # the SLURM job that last did
    written_for: dict[str, Values] = dataclasses.field(default_factory=dict)  # knobs, by the job's output folder
    late_failures: list[StoredFailure] = dataclasses.field(default_factory=list)


def task_folder(trial_folder: Path, task: int) -> Path:
    return trial_folder / f"task-{task}"


class ResultFolder:
    """The folder that holds one job's result, its trials and the files that were written for it."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.result_file = self.path / "result.json"
        self.report = self.path / "report.html"
        self.run_script = self.path / "run.sh"
        self.proposal_script = self.path / "proposal.sh"
        self.local_script = self.path / "local.sh"
        self.ignore_file = self.path / ".gitignore"
        self.trainings = self.path / "trainings"
        self.lock_fd: int | None = None

    @classmethod
    def at(cls, path: Path) -> ResultFolder:
        """People name the folder, or the result.json in it."""
        return cls(path.parent if path.name == "result.json" else path)

    @property
    def unvetted(self) -> ResultFolder:
        """Where a tuning that vets nothing is written, if this folder has a vetted result to keep."""
        return ResultFolder(self.path / "unvetted")

    @property
    def is_autofits(self) -> bool:
        """A checkout has no .lock or state.json."""
        lock = self.path / ".lock"
        has_state = read_json(self.path / "state.json", lambda stored: "first_trial" in stored)
        is_used = lock.is_file() and not lock.stat().st_size
        return bool(is_used or has_state or read_text(self.ignore_file).startswith(IGNORE_TITLE) or self._has_result())

    def _has_result(self) -> bool:
        return bool(read_json(self.result_file, lambda stored: stored["format"] and "fingerprint" in stored))

    def __str__(self) -> str:
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)

    def lock(self, on_wait: Callable[[], None]) -> None:
        """Creates the folder, and waits until no other autofit, and no rank of a killed one, is using it."""
        if self.lock_fd is not None:
            return
        marker = self.path / ".lock"
        try:
            taken = [name for name in _OWN_NAMES if os.path.lexists(self.path / name)]
            if taken and not self.is_autofits:
                hint = "give --out a new or empty folder; autofit would overwrite it."
                raise UsageError(f"{self} holds {taken[0]}, and is not one of autofit's result folders", hint)
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_fd = os.open(marker, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            hint = "name another folder with --out."
            raise CannotWriteError(f"cannot write to {self}: {error.strerror}", hint) from None
        if not try_lock(self.lock_fd, fcntl.LOCK_EX):
            on_wait()
            fcntl.flock(self.lock_fd, fcntl.LOCK_EX)

    def mark_as_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path / ".lock")

    def unlock(self) -> None:
        if self.lock_fd is not None:
            os.close(self.lock_fd)
            self.lock_fd = None

    def check_room(self, needed_bytes: int) -> None:
        """By taking it for a moment, since a quota does not show in the file system's free space."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                os.posix_fallocate(file.fileno(), 0, needed_bytes)
        except OSError as error:
            if error.errno in FULL:
                cause = f"{self} has room for less than {size(needed_bytes)}: {error.strerror}"
                hint = "free some, for example with `autofit clean`, or name another folder with --out."
                raise CannotWriteError(cause, hint) from None

    # result.json and state.json

    def read_result(self) -> Result | None:
        if not self.result_file.exists():
            return None
        hint = "restore it, or run the same command with --retune to make it anew."
        try:
            data = json.loads(self.result_file.read_bytes())
            check(dict[str, Any], data)
            check(int, data["format"], "format")
            if data["format"] > FORMAT:
                raise UsageError(f"{self.result_file} has format {data['format']}", "upgrade autofit to read it.")
            return result_from(data)
        except UNREADABLE as error:
            if "\n=======" in read_text(self.result_file):
                hint = f"take either side, as with `git checkout --ours {self}`; earlier/ has the results of both."
                raise UsageError(f"{self.result_file} has a merge conflict", hint) from None
            raise UsageError(f"{self.result_file} is damaged: {_cause(error)}", hint) from None

    def read_result_if_whole(self) -> Result | None:
        return read_json(self.result_file, result_from)

    def stored_result(self) -> Result:
        if (result := self.read_result()) is None:
            hint = "name the folder that `autofit tune` or `autofit launch` printed."
            raise UsageError(f"there is no result in {self}", hint)
        return result

    def write_result(self, result: Result) -> None:
        write_whole(self.result_file, as_stored(result))

    def read_started(self, name: str) -> Result | None:
        return read_json(self.path / "started" / f"{name}.json", result_from)

    def write_started(self, name: str, result: Result) -> None:
        (self.path / "started").mkdir(exist_ok=True)
        write_whole(self.path / "started" / f"{name}.json", as_stored(result))

    def guard_of(self, training: str) -> Path:
        """Lines for run.sh, after that training has run out of memory."""
        return self.trainings / training / "guard"

    def read_state(self) -> State:
        path = self.path / "state.json"
        try:
            return _state_from(json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return State()
        except UNREADABLE as error:
            hint = "remove it. The result stays; only the notes on earlier trainings' checkpoints and crashes go."
            raise UsageError(f"{path} is damaged: {_cause(error)}", hint) from None

    def write_state(self, state: State) -> None:
        update(self.path / "state.json", as_stored(state))

    # trials/

    def trial_folder(self, number: int) -> Path:
        return self.path / "trials" / str(number)

    def model_config(self, number: int) -> Path:
        return self.trial_folder(number) / "model.json"

    def first_model_config(self, trials: Iterable[Trial]) -> Path | None:
        return next(filter(Path.is_file, (self.model_config(trial.number) for trial in trials)), None)

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("trials/*") if path.name.isdigit())

    def next_number(self) -> int:
        """That of a launch which was cut off, if there is one: its folder is used again."""
        finished = [number for number in self._numbers() if (self.trial_folder(number) / "trial.json").exists()]
        return max(finished, default=0) + 1

    def start_trial(self) -> int:
        self.check_room(TRIAL_BYTES)
        number = self.next_number()
        shutil.rmtree(self.trial_folder(number), ignore_errors=True)
        self.trial_folder(number).mkdir(parents=True)
        return number

    def write_trial(self, trial: Trial) -> None:
        write_whole(self.trial_folder(trial.number) / "trial.json", json.dumps(dataclasses.asdict(trial)) + "\n")

    def read_trials(self, first: int) -> list[Trial]:
        """One that was cut off or damaged is left out, and so run again."""
        paths = (self.trial_folder(number) / "trial.json" for number in self._numbers() if number >= first)
        return [trial for path in paths if (trial := read_json(path, _trial_from))]

    def trial_numbers(self, first: int, reads: str) -> list[int]:
        """Of one search's trials, which is quicker than to read them whole."""
        numbers = (number for number in self._numbers() if number >= first)
        return [n for n in numbers if read_json(self.trial_folder(n) / "trial.json", lambda one: one["reads"] == reads)]

    def scan_cache(self, fingerprint: str, cutoff: int | None) -> Path:
        (self.path / "cache").mkdir(exist_ok=True)
        return self.path / "cache" / f"lengths-{fingerprint}-{cutoff or 'own'}"

    # config/

    def place_config(self, write: Callable[[Path], RenderedJob], for_script: bool = False) -> RenderedJob:
        """Writes config/, or config-2/ and so on while other files there are needed.

        A running training needs its own, a job those that it names, and run.sh its own until it is replaced.
        """
        for count in itertools.count(1):
            home = self.path / "config" if count == 1 else self.path / f"config-{count}"
            rendered = write(home)
            self._restrict_copies(rendered)
            if is_on_disk(rendered):
                return rendered
            is_the_jobs = any(Path(os.path.realpath(path)).is_relative_to(home.resolve()) for path in rendered.inputs)
            if is_the_jobs or (not for_script and self.is_run_from(home)):
                continue
            with open(self.use_marker(home), "a") as marker:
                if try_lock(marker.fileno(), fcntl.LOCK_EX):
                    self._set_aside_if_edited(home)
                    put_on_disk(rendered)
                    return rendered
        raise AssertionError

    def _set_aside_if_edited(self, config: Path) -> None:
        """The scripts have the hash of each copy, unless an earlier release wrote them."""
        scripts = "".join(map(read_text, (self.run_script, self.proposal_script, self.local_script)))
        if "has_hash" not in scripts or not self.is_run_from(config):
            return
        if any(found not in scripts for found in config_copies.hashes_in(config)):
            names = (self.path / f"config-edited-{number}" for number in itertools.count(1))
            aside = config.rename(next(name for name in names if not name.exists()))
            say(f"warning: {config.name}/ was not as autofit wrote it, and is now {self}/{aside.name}")

    def is_run_from(self, config: Path) -> bool:
        """Whether run.sh or proposal.sh names a file in it."""
        return any(f"{config.name}/" in read_text(script) for script in (self.run_script, self.proposal_script))

    def _restrict_copies(self, rendered: RenderedJob) -> None:
        """When an original has been made more private, so are the copies that earlier launches left."""
        patterns = ("config*", "unvetted/config*", "trials/*/config*", "trainings/*/*")
        for home in (home for pattern in patterns for home in self.path.glob(pattern)):
            private = {config_copies.private_name(name): access for name, access in rendered.access.items()}
            for name, access in (rendered.access | private).items():
                with contextlib.suppress(OSError):
                    status = (home / name).lstat()
                    mode = stat.S_IMODE(status.st_mode)
                    allowed = access.mode_in(status.st_gid) | stat.S_IRWXU
                    if stat.S_ISREG(status.st_mode) and mode & ~allowed:
                        (home / name).chmod(mode & allowed)

    def hold_config(self, rendered: RenderedJob) -> int:
        """For as long as this process and what it becomes by exec keep this descriptor."""
        assert rendered.folder
        fd = os.open(self.use_marker(rendered.folder), os.O_RDWR | os.O_CREAT, 0o666)
        os.set_inheritable(fd, True)
        try_lock(fd, fcntl.LOCK_SH)
        return fd

    def use_marker(self, config: Path) -> Path:
        return self.path / f".{config.name}.in-use"
