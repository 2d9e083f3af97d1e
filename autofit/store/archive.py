"""What reuse needs besides result.json: its seal, records of what was read, and earlier vetted results."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

from autofit.core.result import Result, Status
from autofit.store import fingerprint
from autofit.store.contents import digest
from autofit.store.files import as_stored, read_json, read_text, update, write_whole
from autofit.store.folder import ResultFolder, result_from
from autofit.store.reads import Reads

_MOST_VERSIONS = 8  # for one job, hardware and options. They differ in data, imported code or installed packages
_MOST_SEARCHES = 24  # that can go on from their trials


def seal(result: Result) -> str:
    """A digest of what run.sh is written from, so that an edit is never taken for a measurement."""
    configs = [(own.knobs, own.memory_fraction, own.changes_training) for own in (result, *result.proposals)]
    given = [result.as_given.candidate[knob] for knob in sorted(result.knobs or ())] if result.as_given else None
    return digest([result.status.value, configs, given, result.global_batch, result.world_size, result.fingerprint])


def is_edited(result: Result) -> bool:
    return bool(result.seal) and result.seal != seal(result)


def is_worth_keeping(result: Result | None) -> bool:
    return result is not None and result.status is Status.VETTED and not is_edited(result)


def question(result: Result) -> str:
    """The same for results of one job, hardware and options."""
    return digest([fingerprint.identity(result.fingerprint), result.steering])


def name_of(result: Result) -> str:
    """Results with the same name rest on the same search, so one replaces the other."""
    return digest([result.steering, result.reads or result.fingerprint])


def _reads_as_text(reads: Reads) -> str:
    return json.dumps({**vars(reads), "crc": zlib.crc32(json.dumps(vars(reads)).encode())})


def _reads_from(stored: dict[str, Any]) -> Reads:
    """It may list 100,000 files, so a checksum shows damage: `check` and `build` are too slow for it."""
    if stored.pop("crc", None) not in (None, zlib.crc32(json.dumps(stored).encode())):
        raise ValueError("it is damaged")
    return Reads(**stored)


class Archive:
    """A result folder's earlier/ and reads/. Records that only trials refer to are in cache/, which git ignores."""

    def __init__(self, folder: ResultFolder) -> None:
        self._folder = folder
        self._reads = folder.path / "reads"
        self._cache = folder.path / "cache"
        self._results = folder.path / "earlier"

    def read_reads(self, name: str) -> Reads | None:
        for path in (self._cache / f"reads-{name}.json", self._reads / f"{name}.json"):
            if reads := read_json(path, _reads_from):
                return reads
        return None

    def write_reads(self, reads: Reads) -> None:
        self._cache.mkdir(exist_ok=True)
        write_whole(self._cache / f"reads-{reads.name}.json", _reads_as_text(reads))
        by_age = sorted(self._cache.glob("reads-*.json"), key=lambda path: path.stat().st_mtime)
        for old in by_age[:-_MOST_SEARCHES]:
            old.unlink()

    def keep_reads(self, reads: Reads) -> None:
        """For a result, in the form that is committed."""
        self._reads.mkdir(exist_ok=True)
        update(self._reads / f"{reads.name}.json", _reads_as_text(reads))

    def result_files(self) -> list[Path]:
        return list(self._results.glob("[!.]*.json"))

    def _stored(self) -> dict[Path, Result]:
        """Newest first. The files' dates would not tell, since a checkout makes them all new."""
        found = [(path, result) for path in self.result_files() if (result := read_json(path, result_from))]
        return dict(sorted(found, key=lambda pair: (pair[1].tuned_at, pair[0]), reverse=True))

    def results(self) -> list[Result]:
        return list(self._stored().values())

    def report_of(self, result: Result) -> str:
        """The page that it had. Empty if there is none."""
        return read_text(self._results / f"{name_of(result)}.html")

    def keep(self, result: Result | None) -> None:
        """Copies the folder's vetted result and its report, so that neither a later one nor a git merge loses them."""
        if result is None or not is_worth_keeping(result):
            return
        path = self._results / f"{name_of(result)}.json"
        kept = read_json(path, result_from)
        if kept is None or (kept.tuned_at, kept.knobs) != (result.tuned_at, result.knobs) or is_edited(kept):
            self._results.mkdir(exist_ok=True)
            if report := read_text(self._folder.report):
                write_whole(path.with_suffix(".html"), report)
            write_whole(path, as_stored(result))

    def drop(self, parts: dict[str, str]) -> None:
        """Removes the results with this fingerprint, once a training has shown them wrong."""
        for path, result in self._stored().items():
            if fingerprint.identity(result.fingerprint) == fingerprint.identity(parts):
                _remove(path)

    def tidy(self, latest: Result) -> None:
        """Once `latest` is in result.json, removes its oldest versions, and the records that no result needs."""
        versions = 1
        needed = {latest.reads}
        stored = self._stored()
        for path, result in stored.items():
            is_version = question(result) == question(latest) and name_of(result) != name_of(latest)
            versions += is_version
            if is_version and versions > _MOST_VERSIONS:
                _remove(path)
            else:
                needed.add(result.reads)
        if any(path not in stored for path in self.result_files()):
            return  # a result that cannot be read may yet be restored
        for path in self._reads.glob("[!.]*.json"):
            if path.stem not in needed:
                self._cache.mkdir(exist_ok=True)
                path.replace(self._cache / f"reads-{path.name}")


def _remove(result_file: Path) -> None:
    for suffix in (".json", ".html"):
        with contextlib.suppress(FileNotFoundError):
            result_file.with_suffix(suffix).unlink()
