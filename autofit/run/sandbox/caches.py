"""Makes the cache folders that a trial needs: a cache must exist before the sandbox can let it through.

One that stays empty goes again. Jobs on any node may share it, and their mounts of it would die with it, so each trial
keeps a marker in it. Only the last to leave finds it empty, and can remove it.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from autofit.run.sandbox.files import lineage

_MARKER = re.compile(r"\.autofit-(\d+)-\w+")  # the number of folders that were made, from the cache upwards


@contextlib.contextmanager
def held(caches: list[str]) -> Iterator[None]:
    made: list[str] = []
    try:
        for cache in caches:
            with contextlib.suppress(OSError):
                made += _mark(cache)
        yield
    finally:
        for folder in sorted(made, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _mark(cache: str) -> list[str]:
    """Gives the marker and the folders that any trial has made for it. A cache that holds something needs none."""
    folders = list(lineage(cache))
    made_count = sum(not os.path.isdir(folder) for folder in folders)
    with contextlib.suppress(FileNotFoundError), os.scandir(cache) as entries:
        for entry in entries:
            other = _MARKER.fullmatch(entry.name)
            if other is None:
                return []
            made_count = max(made_count, int(other[1]))
    marker = os.path.join(cache, f".autofit-{made_count}-{os.urandom(8).hex()}")
    os.makedirs(marker)
    return [marker, *folders[:made_count]]
