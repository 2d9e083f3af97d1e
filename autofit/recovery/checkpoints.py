"""The checkpoints that a training has written itself, and whether each is complete. No file of them is changed."""

import contextlib
import glob
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.facts import CHECKPOINT_SUFFIXES, Facts
from autofit.engines import engine_of
from autofit.guards.resumption import Saved
from autofit.job.job import Job
from autofit.recovery.record import Record
from autofit.store.files import read_json, write_whole

STATE = "trainer_state.json"
_FOLDER = re.compile(r"(checkpoint|ckpt|step|epoch|global_step|iter)[-_=]?\d+|.*\.ckpt")
# What differs between the checkpoints of one run. Any other number, such as a seed, may tell two runs apart.
_COUNT = re.compile(
    r"(?i)(?<![a-z])((?:checkpoint|ckpt|snapshot|step|epoch|iter)[-_=]?|\w*(?:loss|acc\w*)=)\d[\d.]*(?<!\.)"
)
_MODEL_OR_OPTIMIZER = re.compile(r"model|optim|scheduler")
_VERSION = re.compile(r".*/version_\d+(?=/)")  # Lightning makes such a folder at each start


class Flaw(str, Enum):
    CUT_OFF = "it was cut off while it was written"
    NO_OPTIMIZER = "it has no optimizer state"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path
    written_at: float
    flaw: Flaw | None
    saved: Saved


def pattern_in(output: Path) -> str:
    return os.path.join(glob.escape(str(output)), "checkpoint-*")


def named_outputs(job: Job) -> list[Path]:
    """Trainer's output_dir, which a script takes from the working folder or from its config's."""
    named = [os.path.expanduser(setting.value) for setting in job.settings if setting.is_output_folder]
    homes = dict.fromkeys([Path.cwd(), *(path.absolute().parent for path in job.config_paths)])
    return list(dict.fromkeys(Path(os.path.normpath(home / name)) for name in named for home in homes))


def named_by(job: Job) -> list[str]:
    return list(map(pattern_in, named_outputs(job)))


def patterns_of(facts: Facts) -> list[str]:
    """From where a trial saw the job save. The paths are absolute."""
    if facts.trainer:
        return [pattern_in(Path(facts.trainer.output_dir))] if facts.trainer.output_dir else []
    patterns = []
    for file in facts.saved_files:
        path = Path(os.path.abspath(os.path.expanduser(file)))
        whole = next((folder for folder in reversed(path.parents[:2]) if _FOLDER.fullmatch(folder.name)), path)
        fixed = Path.cwd() if whole.is_relative_to(Path.cwd()) else Path(whole.anchor)
        *folders, name = map(glob.escape, whole.relative_to(fixed).parts)
        folders = [re.sub(r"^version_\d+$", "version_*", folder) for folder in folders]
        patterns.append(os.path.join(glob.escape(str(fixed)), *folders, _COUNT.sub(r"\1*", name)))
    return list(dict.fromkeys(patterns))


def _files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def _is_whole(file: Path) -> bool:
    """torch's files are zip archives, whose index comes last. A safetensors file states its own length."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError), file.open("rb") as stream:
        start = stream.read(8)
        if file.suffix == ".safetensors":
            header_bytes = min(int.from_bytes(start, "little"), 2**27)
            tensors = json.loads(stream.read(header_bytes))
            ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
            return bool(8 + header_bytes + max(ends, default=0) == file.stat().st_size)
        # Only a trial can tell of a bare pickle or another library's format.
        return zipfile.is_zipfile(stream) if start.startswith(b"PK") else bool(start.strip(b"\0"))
    return False


def _holds_optimizer(file: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile, StopIteration), zipfile.ZipFile(file) as archive:
        return b"param_groups" in archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return True


def _flaw(path: Path, written_by: Candidate, facts: Facts) -> Flaw | None:
    files = [file for file in _files(path) if file.suffix in CHECKPOINT_SUFFIXES or file == path]
    files = [file for file in files if file.stat().st_size or file == path or _MODEL_OR_OPTIMIZER.search(file.name)]
    if not all(map(_is_whole, files)):
        return Flaw.CUT_OFF
    if not facts.trainer:
        return None if path.is_dir() or _holds_optimizer(path) else Flaw.NO_OPTIMIZER
    if _saved(path).update is None:  # Trainer writes its state last
        return Flaw.CUT_OFF
    return None if engine_of(written_by).has_optimizer_in(path) else Flaw.NO_OPTIMIZER


def _saved(path: Path) -> Saved:
    def from_state(state: dict[str, float]) -> Saved:
        micro_batch = int(state.get("train_batch_size") or 0) or None
        update, last = int(state["global_step"]), int(state["max_steps"])
        return Saved(update=update, last_update=last, epoch=state["epoch"], micro_batch=micro_batch)

    return read_json(path / STATE, from_state) or Saved()


def read(path: Path, written_by: Candidate, facts: Facts) -> Checkpoint:
    """Its time is its oldest part's, so an earlier run's that was half overwritten does not pass for a new one."""
    parts = [path / STATE] if (path / STATE).exists() else _files(path)
    written_at = min((file.stat().st_mtime for file in parts), default=path.stat().st_mtime)
    return Checkpoint(path=path, written_at=written_at, flaw=_flaw(path, written_by, facts), saved=_saved(path))


def matching(patterns: Iterable[str]) -> Iterator[Path]:
    return map(Path, sorted({path for pattern in patterns for path in glob.glob(pattern) if os.path.exists(path)}))


def whole_since(record: Record) -> Checkpoint | None:
    """Any checkpoint that this training has left, unless it is cut off."""
    assert record.result.facts
    found = (read(path, record.result.candidate, record.result.facts) for path in matching(record.patterns))
    return next((one for one in found if one.written_at >= record.began_at and one.flaw is not Flaw.CUT_OFF), None)


def is_in_version(path: Path) -> bool:
    return bool(_VERSION.match(str(path)))


def is_surely_own(path: Path, began_at: float, starts: int, job_ids: Sequence[str]) -> bool:
    """Jobs that run side by side in one folder each get a version of Lightning's, and nothing says whose is which."""
    version = _VERSION.match(str(path))
    if version is None:
        return True
    own = Path(version[0])
    if job_ids and any((own.parent / f"version_{job_id}").is_dir() for job_id in job_ids):
        return own.name.removeprefix("version_") in job_ids
    new = [
        folder
        for folder in own.parent.glob("version_*")
        if min((entry.stat().st_mtime for entry in folder.iterdir()), default=began_at) >= began_at
    ]
    return own in new and len(new) <= starts


def for_micro_batch(checkpoint: Checkpoint, micro_batch: int, home: Path) -> Path:
    """The checkpoint, or links to its files beside a corrected state.

    Trainer up to 5.1 takes the micro-batch from that state, and any version copies it into later checkpoints.
    """
    if checkpoint.saved.micro_batch in (None, micro_batch):
        return checkpoint.path
    copy = home / checkpoint.path.name
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir(parents=True)
    for entry in checkpoint.path.iterdir():
        if entry.name != STATE:
            (copy / entry.name).symlink_to(entry)
    state = json.loads((checkpoint.path / STATE).read_bytes())
    write_whole(copy / STATE, json.dumps(state | {"train_batch_size": micro_batch}, indent=2))
    return copy
