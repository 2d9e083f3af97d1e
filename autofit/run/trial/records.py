"""Reads the events that the probe writes as JSON."""

import contextlib
import json
import os
from collections.abc import Hashable
from typing import Any

from autofit.core.serial import build
from autofit.probe.events import KINDS, Event, Installed, Read


def to_record(event: Event) -> dict[str, Any]:
    """Its kind and its fields, which are not copied."""
    return {"kind": event.kind, **vars(event)}


def parse(data: dict[str, Any]) -> Event | None:
    """None for a kind that this version does not know. Unknown keys are passed over."""
    return build(KINDS[data["kind"]], data) if data.get("kind") in KINDS else None


def _used(record: dict[str, Any]) -> Hashable:
    """What a Read or an Installed says that the job has used. None for any other kind."""
    if record["kind"] == Read.kind:
        return record["how"], record["name"]
    if record["kind"] == Installed.kind:
        return frozenset((package, frozenset(files)) for package, files in record["modules"].items())
    return None


class EventReader:
    """Follows a folder of event files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}
        self._used: set[Hashable] = set()

    def new(self) -> list[Event]:
        """Those of the whole lines written since the last call, oldest first."""
        records = []
        for name in os.listdir(self._folder):
            with open(os.path.join(self._folder, name), "rb") as file:
                file.seek(self._offsets.get(name, 0))
                lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[name] = self._offsets.get(name, 0) + len(lines) + len(newline)
            for line in lines.splitlines():
                with contextlib.suppress(ValueError):  # torn by a full disk
                    records.append(json.loads(line))
        return self.events_in(records)

    def events_in(self, records: list[dict[str, Any]]) -> list[Event]:
        """All ranks use much the same files and modules. Repeats of that are left out, or they would be most events."""
        events = []
        for record in sorted(records, key=lambda record: record["time"]):
            used = _used(record)
            if used and used in self._used:
                continue
            self._used.add(used)
            if event := parse(record):
                events.append(event)
        return events
