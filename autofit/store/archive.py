"""What reuse needs besides result.json: its seal, records of what was read, and earlier vetted results."""

import contextlib
import json
from pathlib import Path

from autofit.core.result import Result, Status
from autofit.store.contents import digest
from autofit.store.folder import ResultFolder, as_json, read_json, result_from, write_whole
from autofit.store.reads import Reads

_MOST_RESULTS = 8
_MOST_READS = 24


def seal(result: Result) -> str:
    """A digest of what run.sh is written from, so that an edit is never taken for a measurement."""
    configs = [(own.knobs, own.memory_fraction, own.changes_training) for own in (result, *result.proposals)]
    given = [result.as_given.candidate[knob] for knob in sorted(result.knobs or ())] if result.as_given else None
    return digest([result.status.value, configs, given, result.global_batch, result.world_size, result.fingerprint])


def is_edited(result: Result) -> bool:
    return bool(result.seal) and result.seal != seal(result)


def _newest_first(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # another task of an array may be pruning it
        return sorted(folder.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime, reverse=True)
    return []


def _keep(path: Path, text: str, most: int) -> None:
    path.parent.mkdir(exist_ok=True)
    write_whole(path, text)
    for old in _newest_first(path.parent)[most:]:
        old.unlink(missing_ok=True)


class Archive:
    """A result folder's reads/ and earlier/, which keep only their newest files."""

    def __init__(self, folder: ResultFolder) -> None:
        self._reads = folder.path / "reads"
        self._results = folder.path / "earlier"

    def read_reads(self, name: str) -> Reads | None:
        return read_json(self._reads / f"{name}.json", lambda stored: Reads(**stored))  # `build` is too slow for it

    def write_reads(self, reads: Reads) -> None:
        _keep(self._reads / f"{reads.name}.json", json.dumps(vars(reads)), _MOST_READS)

    def results(self) -> list[Result]:
        return [result for path in _newest_first(self._results) if (result := read_json(path, result_from))]

    def keep(self, result: Result | None) -> None:
        """Sets a vetted result aside, since the job may be run again as it was then."""
        if result and result.status is Status.VETTED and result.seal == seal(result):
            _keep(self._results / f"{digest(result.fingerprint)}.json", as_json(result), _MOST_RESULTS)

    def drop(self, fingerprint: dict[str, str]) -> None:
        (self._results / f"{digest(fingerprint)}.json").unlink(missing_ok=True)
