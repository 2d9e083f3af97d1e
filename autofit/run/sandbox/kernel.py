"""The system calls for namespaces and mounts, which the standard library lacks before Python 3.12."""

import contextlib
import ctypes
import os
import re
from typing import NamedTuple

MS_RDONLY = 1
MS_REMOUNT = 1 << 5
MS_BIND = 1 << 12
MS_MOVE = 1 << 13
MS_REC = 1 << 14
MS_UNBINDABLE = 1 << 17
MS_PRIVATE = 1 << 18
_RESTRICTIONS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_PR_CAPBSET_READ = 23
_PR_CAPBSET_DROP = 24
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay", "rootfs"}

_libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    is_local: bool
    writable: bool
    restrictions: int  # flags that a user namespace may not drop when it remounts


def call(name: str, *arguments: int | bytes | None, about: str = "") -> int:
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(_libc, name)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{about or name}: {os.strerror(number)}")
    return result


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = (os.fsencode(source), os.fsencode(target), kind.encode())
    call("mount", *names, flags, options.encode() or None, about=f"mounting {kind or source}".strip())


def mounts() -> dict[str, Mount]:
    """By mount point. Of several on one point, the last is the one in sight."""
    table = {}
    with open("/proc/self/mountinfo", "rb") as file:
        for line in file:
            fields = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
            options = fields[5].decode().split(",")
            table[os.fsdecode(point)] = Mount(
                is_local=os.fsdecode(fields[fields.index(b"-") + 1]) in _LOCAL,
                writable="rw" in options,
                restrictions=sum(_RESTRICTIONS.get(option, 0) for option in options),
            )
    return table


def unshare_mounts() -> None:
    """Gives this process mounts of its own. After exec it has the ids and no more capabilities than it had before."""
    try:
        call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _unshare_user()
    mount("", "/", MS_REC | MS_PRIVATE)


def _unshare_user() -> None:
    """A child that stays outside writes the id maps, since only from there can root map every id."""
    lacking = [number for number in range(64) if _libc.prctl(_PR_CAPBSET_READ, ctypes.c_long(number), 0, 0, 0) == 0]
    wait, go = os.pipe()
    mapper = os.fork()
    if mapper == 0:
        status = 1
        try:
            os.close(go)
            if os.read(wait, 1):
                _map_ids(os.getppid())
                status = 0
        finally:
            os._exit(status)
    try:
        call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS, about="making a user namespace")
        os.write(go, b"x")
    finally:
        os.close(go)
        os.close(wait)
        failed = os.waitpid(mapper, 0)[1]
    if failed:
        raise OSError(0, "a user namespace may not map ids here")
    for number in lacking:  # a new user namespace has them all, and root would keep them through exec
        call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)


def _map_ids(pid: int) -> None:
    def write(name: str, text: str) -> None:
        with open(f"/proc/{pid}/{name}", "wb", buffering=0) as file:
            file.write(text.encode())

    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        with open(f"/proc/self/{name}") as file:
            ranges = [line.split() for line in file]
        with contextlib.suppress(PermissionError):
            write(name, "".join(f"{first} {first} {count}\n" for first, _, count in ranges))
            continue
        write("setgroups", "deny")
        write(name, f"{own} {own} 1\n")
