"""The sockets and FIFOs through which a job may talk to processes outside its sandbox."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat

_SEARCHED_ENTRIES = 1000


def endpoints(named: list[str]) -> list[str]:
    """Those that are bound now, and those at or directly in a named path."""
    paths = set(named)
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
        paths.update(line[line.index(" /") + 1 : -1] for line in table if " /" in line)
    # These may belong to another network namespace, and then the table lacks them.
    paths.update(value for value in os.environ.values() if value.startswith("/"))
    for folder in (*named, "/run", "/run/munge", "/run/nscd", "/run/nvidia-persistenced", "/var/lib/sss/pipes"):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            some = itertools.islice(entries, _SEARCHED_ENTRIES)
            paths.update(entry.path for entry in some if not entry.is_file() and not entry.is_dir())
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                found.add(os.path.realpath(path))
    return sorted(found)
