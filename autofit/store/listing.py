"""The results in one folder, or in all folders under autofit-runs/, as rows of a table."""

import datetime
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autofit.core.errors import UsageError
from autofit.core.result import Result, Status
from autofit.core.units import duration, size
from autofit.report import phrases
from autofit.store import archive, fingerprint
from autofit.store.archive import Archive
from autofit.store.folder import ResultFolder


@dataclass(frozen=True, kw_only=True)
class Row:
    """The newest result of one job on one kind of hardware."""

    folder: str
    status: str  # a result's, or "edited" or "damaged"
    hardware: str = ""
    samples_per_second: float | None = None
    tuned_at: str = ""
    is_latest: bool = False  # the one in result.json


def rows(folder: ResultFolder) -> list[Row]:
    try:
        latest = folder.stored_result()
    except UsageError:
        found = [Row(folder=str(folder), status="damaged", is_latest=True)]
    else:
        found = [_row(folder, latest, is_latest=True)]
    for result in Archive(folder).results():
        row = _row(folder, result, is_latest=False)
        if not any(other.hardware == row.hardware and other.status == row.status for other in found):
            found.append(row)
    if unvetted := folder.unvetted.read_result_if_whole():
        found.append(_row(folder.unvetted, unvetted, is_latest=False))
    return found


def table(listed: list[Row]) -> str:
    cells = [("job", "hardware", "status", "samples/s (measured)", "age")]
    for row in listed:
        status = row.status.replace("_", " ") + (", kept" if row.status == "vetted" and not row.is_latest else "")
        speed = phrases.rate(row.samples_per_second) if row.samples_per_second else ""
        cells.append((row.folder, row.hardware, status, speed, _age(row.tuned_at)))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in cells)


def _age(tuned_at: str) -> str:
    try:
        age = datetime.datetime.now(datetime.timezone.utc) - datetime.datetime.fromisoformat(tuned_at)
    except (ValueError, TypeError):  # it is empty, or was edited
        return ""
    return f"{age.days} days" if age.days > 1 else duration(max(age.total_seconds(), 0))


def _row(folder: ResultFolder, result: Result, is_latest: bool) -> Row:
    return Row(
        folder=str(folder),
        status="edited" if archive.is_edited(result) else result.status.value,
        hardware=hardware(result),
        samples_per_second=result.samples_per_second if result.status is Status.VETTED else None,
        tuned_at=result.tuned_at or _written_at(folder.result_file),
        is_latest=is_latest,
    )


def _written_at(path: Path) -> str:
    """An earlier release's result has no date of its own."""
    return datetime.datetime.fromtimestamp(path.stat().st_mtime, datetime.timezone.utc).isoformat(timespec="seconds")


def hardware(result: Result) -> str:
    gpus, limit = fingerprint.hardware(result.fingerprint)
    counts = Counter(_each_gpu(gpus))
    text = " + ".join(f"{count} × {name}" for name, count in counts.items())
    if result.device == "cpu" or gpus in ("", "none"):
        text = "CPU"
    elif gpus.startswith("unknown"):
        text = f"{result.world_size or 1} × unknown GPU"
    if result.nodes > 1:
        text += f" on {result.nodes} nodes"
    digits = re.sub(r"\D", "", limit)
    return f"{text}, held to {size(int(digits))}" if digits and limit.endswith("bytes") else text


def _each_gpu(tally: str) -> Iterator[str]:
    """From a fingerprint's "A, A", or "2 × (A, A); 1 × (B)" for several nodes."""
    for count, names in re.findall(r"(\d+) × \((.*?)\)(?:; |$)", tally) or [("1", tally)]:
        yield from [name.removeprefix("NVIDIA ") for name in names.split(", ")] * int(count)
