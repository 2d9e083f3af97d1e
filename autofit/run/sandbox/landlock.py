"""The tier "landlock": the kernel refuses every write outside the writable folders."""

import contextlib
import os
import struct
import sys

from autofit.probe.config import Confinement
from autofit.run.sandbox import kernel

_CREATE_RULESET = 444  # system calls, with the same numbers on every architecture
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13  # from version 2; before it, no file can be moved to another folder
_TRUNCATE = 1 << 14  # from version 3


def version() -> int:
    """0 where the kernel has no Landlock."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return kernel.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def enter(sandbox: Confinement, endpoints: list[str]) -> None:
    abi = version()
    if abi == 0:
        raise OSError(0, "this kernel has no Landlock, or it is turned off")
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if abi >= 2:
        rights |= _REFER
    if abi >= 3:
        rights |= _TRUNCATE
    ruleset = kernel.call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0, about="Landlock")
    for path in filter(os.path.isdir, sandbox.writable):
        _allow(ruleset, path, rights)
    for path in endpoints:
        with contextlib.suppress(OSError):  # its owner has just removed it
            _allow(ruleset, path, _WRITE_FILE)
    try:
        kernel.call("syscall", _RESTRICT_SELF, ruleset, 0, about="Landlock")
    except PermissionError:  # without CAP_SYS_ADMIN, a process must first give up setuid programs
        kernel.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        kernel.call("syscall", _RESTRICT_SELF, ruleset, 0, about="Landlock")
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    fd = os.open(path, os.O_PATH)
    rule = struct.pack("=Qi", rights, fd)
    kernel.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0, about=f"Landlock on {path}")
    os.close(fd)
