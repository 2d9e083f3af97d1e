"""DeepSpeed's hostfile: a line "NAME slots=N" for each node."""

from __future__ import annotations

import os
import re
from pathlib import Path

from autofit.core.errors import UsageError
from autofit.job.reading import read_text

DEFAULT = "/job/hostfile"


def read(path: str) -> dict[str, int]:
    """Slots by host. Without the file, DeepSpeed trains on this machine."""
    slots: dict[str, int] = {}
    lines = read_text(Path(path)).removeprefix("\ufeff").splitlines() if os.path.isfile(path) else []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        entry = re.match(r"([^\s-]\S*)\s+slots=(\d{1,6})", line)
        if entry is None:
            raise UsageError(f"{path}:{number}: {line[:60]!r} is no host", "write each as NAME slots=N, in lower case.")
        if entry[1] in slots:
            raise UsageError(f"{path}:{number}: {entry[1]} is listed twice", "keep one line for each host.")
        slots[entry[1]] = int(entry[2])
    return slots


def chosen(slots: dict[str, int], include: str, exclude: str) -> dict[str, list[int]]:
    """The cards that --include or --exclude leave, each spelled as "host@host:0,2"."""
    cards = {host: list(range(count)) for host, count in slots.items()}
    named = {}
    for item in filter(None, (include or exclude).split("@")):
        host, colon, listed = item.partition(":")
        if host not in cards or (colon and not re.fullmatch(r"\d+(,\d+)*", listed)):
            raise UsageError(
                f"{item!r} is not in the hostfile", "name hosts as the hostfile does, as host or host:0,1."
            )
        named[host] = sorted(set(map(int, listed.split(",")))) if colon else cards[host]
    if include:
        return {host: named[host] for host in cards if host in named}
    left = {host: [card for card in own if card not in named.get(host, [])] for host, own in cards.items()}
    return {host: own for host, own in left.items() if own}
