"""Failures that are the user's to mend, and the exit statuses."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    """autofit's own exit statuses."""

    DONE = 0
    CHECK_FAILED = 1  # of the self-test
    USAGE = 2
    NOTHING_FITS = 3
    JOB_FAILED = 4
    OUT_OF_TIME = 5
    NOT_TUNED = 6


class UsageError(Exception):
    """Wrong usage or unreadable input: the cause, and the next step."""

    exit = Exit.USAGE

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class NodeError(UsageError):
    """One of the job's nodes is gone."""

    exit = Exit.JOB_FAILED


class NotTunedError(UsageError):
    """--no-tune, and no stored result holds for the job."""

    exit = Exit.NOT_TUNED


class CannotWriteError(UsageError):
    """A folder is full, or not this user's to write."""


class OutOfScopeError(Exception):
    """The command is fine, but autofit cannot tune it."""


def choices_hint(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    close = difflib.get_close_matches(word, known, n=1)
    listed = f"The choices are {', '.join(known)}."
    return f"did you mean {close[0]}? {listed}" if close else listed
