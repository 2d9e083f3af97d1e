"""What kind of file system a folder is on."""

import ctypes
import os
import sys
from pathlib import Path

# statfs's types, from linux/magic.h.
_IN_MEMORY = {0x01021994, 0x858458F6}  # tmpfs, ramfs
_LOCAL_DISKS = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010}  # ext2 to 4, XFS, Btrfs, ZFS, F2FS


def _kind(path: str | Path) -> int | None:
    """Of the file system on which the path is or would be."""
    if sys.platform != "linux":
        return None
    absolute = Path(os.path.realpath(path))
    answer = (ctypes.c_ulong * 32)()  # room for a struct statfs, which begins with the type
    for place in (absolute, *absolute.parents):
        if ctypes.CDLL(None).statfs(os.fsencode(place), answer) == 0:
            return int(answer[0]) & 0xFFFFFFFF
    return None


def is_in_memory(path: str | Path) -> bool:
    return _kind(path) in _IN_MEMORY


def is_local_disk(path: str | Path) -> bool:
    """A container's root is not known to be one: its writable layer may lie on a tmpfs."""
    return _kind(path) in _LOCAL_DISKS
