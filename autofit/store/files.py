"""Writes files whole, and reads and spells JSON, for all that autofit stores."""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

FULL = (errno.ENOSPC, errno.EDQUOT)
UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
    except OSError as error:  # a full disk names no file
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    partial.replace(path)


def read_text(path: Path) -> str:
    """Empty if there is no such file."""
    with contextlib.suppress(OSError):
        return path.read_bytes().decode(errors="surrogateescape")
    return ""


def update(path: Path, text: str, mode: int = 0o666) -> None:
    """Leaves a file alone that has this text, so that it needs no room and no right to write."""
    if read_text(path) != text:
        write_whole(path, text, mode)


def read_json(path: Path, convert: Callable[[Any], T]) -> T | None:
    """None if the file is missing, cut off or damaged."""
    try:
        return convert(json.loads(path.read_bytes()))
    except UNREADABLE:
        return None


def as_json(value: Any) -> str:
    """In ASCII and without NaN, so that any parser takes it in any locale."""
    text = json.dumps(value, default=dataclasses.asdict)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1) + "\n"


def as_stored(value: Any) -> str:
    """With NaN, which a loss or a gradient's norm may be."""
    return json.dumps(dataclasses.asdict(value), indent=1) + "\n"


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks
    return True
