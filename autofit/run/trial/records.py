"""Reads the events that the probe writes as JSON."""

import contextlib
import dataclasses
import json
import os
from typing import Any

from autofit.core.serial import build
from autofit.probe.events import KINDS, Event


def to_json(event: Event) -> dict[str, Any]:
    return {"kind": event.kind, **dataclasses.asdict(event)}


def parse(data: dict[str, Any]) -> Event | None:
    """None for a kind that this version does not know. Unknown keys are passed over."""
    return build(KINDS[data["kind"]], data) if data.get("kind") in KINDS else None


class EventReader:
    """Follows a folder of event files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def new(self) -> list[Event]:
        """Those of the whole lines written since the last call, oldest first."""
        events = []
        for name in os.listdir(self._folder):
            with open(os.path.join(self._folder, name), "rb") as file:
                file.seek(self._offsets.get(name, 0))
                lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[name] = self._offsets.get(name, 0) + len(lines) + len(newline)
            for line in lines.splitlines():
                with contextlib.suppress(ValueError):  # torn by a full disk
                    if event := parse(json.loads(line)):
                        events.append(event)
        return sorted(events, key=lambda event: event.time)
