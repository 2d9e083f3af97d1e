"""The emulated card's own clock, for a process that runs on it."""

import ctypes


def busy_seconds() -> float:
    """All the work that this process has queued, in an A100's seconds. The host's speed has no part in it."""
    read = ctypes.CDLL(None).nogpu_busy_seconds
    read.restype = ctypes.c_double
    return read()
