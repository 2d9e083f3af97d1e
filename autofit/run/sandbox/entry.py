"""What the guardian does around a launcher: it makes the trial's folders, confines its child, and clears up."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator

from autofit.probe.config import Confinement
from autofit.run.sandbox import home, landlock, mounts
from autofit.run.sandbox.files import SHM, lineage, listing, new_root, remove, within_any

# A unix socket's path has 108 bytes, and multiprocessing and others add up to 50 to the temporary folder's.
_LONGEST_TEMPORARY = 50
_LINKED_ENTRIES = 1000


@contextlib.contextmanager
def folders(sandbox: Confinement, scratch: str, caches: list[str]) -> Iterator[None]:
    """A cache must exist before it can be let through. One that was made for this and stays empty goes again."""
    home.hold(sandbox.home)
    # No mount or rule can cover a path that is yet to be made in a writable folder.
    exposed = [path for path in sandbox.protected if within_any(path, sandbox.writable) and not os.path.lexists(path)]
    exposed = list(map(new_root, exposed))
    made = []
    try:
        os.makedirs(scratch, mode=0o700, exist_ok=True)
        for cache in caches:
            missing = [path for path in lineage(cache) if not os.path.isdir(path)]
            with contextlib.suppress(OSError):
                os.makedirs(cache)
                made += missing
        yield
    finally:
        for path in (*exposed, _short_link(scratch), scratch):
            remove(path)
        for path in sorted(made, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(path)


def confine(sandbox: Confinement, scratch: str, temporary: str) -> dict[str, str]:
    """Puts this process in the sandbox for good, and gives the variables that the job needs there."""
    if sandbox.tier == "overlay":
        mounts.enter(sandbox, scratch)
        if os.access(temporary, os.W_OK):  # it is overlaid like any folder, and jobs stage their data in it
            return {}
    elif sandbox.tier == "landlock":
        landlock.enter(sandbox)
    return {"TMPDIR": _own_temporary(scratch, temporary)}


def _short_link(scratch: str) -> str:
    return os.path.join(SHM, "." + os.path.basename(scratch))


def _own_temporary(scratch: str, temporary: str) -> str:
    folder = os.path.join(scratch, "tmp")
    os.mkdir(folder)
    for name in itertools.islice(listing(temporary), _LINKED_ENTRIES):  # for a job that finds its data by $TMPDIR
        os.symlink(os.path.join(temporary, name), os.path.join(folder, name))
    if len(os.fsencode(folder)) > _LONGEST_TEMPORARY:
        with contextlib.suppress(OSError):
            os.symlink(folder, _short_link(scratch))
            return _short_link(scratch)
    return folder
