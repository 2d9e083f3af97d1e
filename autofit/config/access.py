"""Who may read a written config: nobody who cannot read the files that it was made from."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """A file's permission bits, and the group that they are meant for."""

    mode: int = 0o600
    group: int | None = None

    def mode_in(self, group: int | None) -> int:
        """Any other group gets only what everybody gets."""
        if group == self.group:
            return self.mode
        everybody = self.mode & stat.S_IRWXO
        return self.mode & (~stat.S_IRWXG | everybody << 3)

    def give_to(self, fd: int) -> None:
        if self.group is not None and self.mode_in(None) != self.mode:
            with contextlib.suppress(OSError):  # the user is not in that group
                os.fchown(fd, -1, self.group)
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.fchmod(fd, self.mode_in(os.fstat(fd).st_gid))


def of_copy(original: Path, folder: Path) -> Access:
    """The original's, less what the folders around it deny. One that is around `folder` too protects both."""
    real = Path(os.path.realpath(original))
    destination = Path(os.path.realpath(folder))
    try:
        status = real.stat()
        around = [parent.stat() for parent in real.parents if not destination.is_relative_to(parent)]
    except OSError:  # it was removed after it had been read
        return Access()
    mode = status.st_mode & 0o777
    for parent in around:
        if not parent.st_mode & stat.S_IXOTH:
            mode &= ~stat.S_IRWXO
        lets_group_in = stat.S_IXGRP if parent.st_gid == status.st_gid else stat.S_IXOTH
        if not parent.st_mode & lets_group_in:
            mode &= ~stat.S_IRWXG
    # Beside an access control list, the group's bits are the list's mask and not the group's rights.
    with contextlib.suppress(OSError, AttributeError):  # only Linux has getxattr
        if os.getxattr(real, "system.posix_acl_access"):
            mode = Access(mode).mode_in(status.st_gid)
    return Access(mode, status.st_gid)


def of_generated(sources: Iterable[Access]) -> Access:
    """That of any new file, but as private as the most private of its sources."""
    umask = os.umask(0o077)
    os.umask(umask)
    mode = 0o666 & ~umask
    group = None
    for source in sources:
        group = source.group if group is None else group
        mode &= source.mode_in(group) | stat.S_IRWXU
    return Access(mode, group)
