"""What the guardian does around a launcher: it makes the trial's folders, confines its child, and clears up."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator

from autofit.probe.config import Confinement
from autofit.run.sandbox import caches, home, landlock, mounts
from autofit.run.sandbox.files import SHM, listing, new_root, remove, within_any

# A unix socket's path has 108 bytes, and multiprocessing and others add up to 50 to the temporary folder's.
_LONGEST_TEMPORARY = 50
_MOST_ENTRIES = 1000  # of a folder that is linked or searched


@contextlib.contextmanager
def folders(sandbox: Confinement, scratch: str, cache_folders: list[str]) -> Iterator[None]:
    home.hold(sandbox.home)
    # No mount or rule can cover a path that is yet to be made in a writable folder.
    exposed = [path for path in sandbox.protected if within_any(path, sandbox.writable) and not os.path.lexists(path)]
    exposed = list(map(new_root, exposed))
    try:
        os.makedirs(scratch, mode=0o700, exist_ok=True)
        with caches.held(cache_folders):
            yield
    finally:
        for path in (*exposed, _short_link(scratch), scratch):
            remove(path)


def confine(sandbox: Confinement, scratch: str, temporary: str) -> dict[str, str]:
    """Puts this process in the sandbox for good, and gives the variables that the job needs there."""
    if sandbox.tier == "overlay":
        mounts.enter(sandbox, scratch, _endpoints(sandbox.protected))
        if os.access(temporary, os.W_OK):  # it is overlaid like any folder, and jobs stage their data in it
            return {}
    elif sandbox.tier == "landlock":
        landlock.enter(sandbox, _endpoints(sandbox.protected))
    return {"TMPDIR": _own_temporary(scratch, temporary)}


def _endpoints(named: list[str]) -> list[str]:
    """The sockets and FIFOs that lead out of the sandbox: those bound now, and those at or directly in a named path."""
    paths = set(named)
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
        paths.update(line[line.index(" /") + 1 : -1] for line in table if " /" in line)
    # These may belong to another network namespace, and then the table lacks them.
    paths.update(value for value in os.environ.values() if value.startswith("/"))
    for folder in (*named, "/run", "/run/munge", "/run/nscd", "/run/nvidia-persistenced", "/var/lib/sss/pipes"):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            some = itertools.islice(entries, _MOST_ENTRIES)
            paths.update(entry.path for entry in some if not entry.is_file() and not entry.is_dir())
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                found.add(os.path.realpath(path))
    return sorted(found)


def _short_link(scratch: str) -> str:
    return os.path.join(SHM, "." + os.path.basename(scratch))


def _own_temporary(scratch: str, temporary: str) -> str:
    folder = os.path.join(scratch, "tmp")
    os.mkdir(folder)
    for name in listing(temporary)[:_MOST_ENTRIES]:  # for a job that finds its data by $TMPDIR
        os.symlink(os.path.join(temporary, name), os.path.join(folder, name))
    if len(os.fsencode(folder)) > _LONGEST_TEMPORARY:
        with contextlib.suppress(OSError):
            os.symlink(folder, _short_link(scratch))
            return _short_link(scratch)
    return folder
