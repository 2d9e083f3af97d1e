"""The figures in torch's out-of-memory message, in each of its forms."""

from __future__ import annotations

import re

from autofit.core.explanation import Figures

_SIZE = r"(\d{1,15}(?:\.\d{1,9})?) (bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def _bytes(number: str, unit: str) -> int:
    return round(float(number) * _UNITS[unit])


def read(message: str) -> Figures | None:
    asked = re.split(r"(?=Tried to allocate)", " ".join(message.replace("│", " ").split()))
    text = asked[1] if len(asked) > 1 else ""  # another rank's may follow

    def size(*patterns: str) -> int | None:
        """In the patterns, # stands for a size."""
        matches = (re.search(pattern.replace("#", _SIZE), text) for pattern in patterns)
        return next((_bytes(*match.groups()) for match in matches if match), None)

    request = size("Tried to allocate #")
    if request is None:
        return None
    allocated = size("# already allocated", "# is allocated by")
    unused = size("# is reserved by PyTorch but un", "# cached")
    if allocated and (reserved := size("# reserved in total")):
        unused = reserved - allocated
    gpu = re.search(r"GPU (\d{1,4})\b", text)
    return Figures(
        request_bytes=request,
        gpu=int(gpu[1]) if gpu else None,
        capacity_bytes=size("# total capacity", "total capaci?ty of #"),
        free_bytes=size("# free", "# is free"),
        allowed_bytes=size("# allowed"),
        allocated_bytes=allocated,
        unused_bytes=unused,
        own_bytes=size("this process has #"),
        process_bytes=tuple(_bytes(*found) for found in re.findall(rf"Process \d+ has {_SIZE}", text)),
    )
