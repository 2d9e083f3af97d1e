"""Tells the failures that the sandbox may have caused from the job's own."""

import os
import re
from collections.abc import Collection, Iterator

from autofit.probe.config import Confinement
from autofit.run.sandbox.files import is_foreign, listing, nearest_folder, within

_REFUSED = {
    "overlay": re.compile(
        r"read-only file system|cross-device link|too large for defined data type|device or resource busy|"
        r"too many levels of symbolic links|\[Errno (1|13|22|95|116)\] .*: '|readonly database|"
        r"(chown|chgrp): .*invalid argument",
        re.I,
    ),
    "landlock": re.compile(r"permission denied|cross-device link|readonly database|unable to open database", re.I),
    "python": re.compile(r"cross-device link", re.I),
}
# Both kernel tiers take setuid away from an ordinary user, and keep a process from tracing those outside.
_HELPERS = re.compile(
    r"no new privileges|effective uid is not 0|must be (setuid|owned by uid 0)|setuid bit|fusermount\d?: |"
    r"cu(da)?Ipc\w+|pidfd_getfd|process_vm_(read|write)v|\bMPI_Init|PMIX? ERROR|munge (en|de)code|"
    r"MPS (server|client|control)",
    re.I,
)
_MISSING = re.compile(
    r"no such file|not ?found|not exist|n't exist|(cannot|can't|could not|couldn't|unable to|failed to) "
    r"(open|find|access|stat|read|load|create)|cannot be opened",
    re.I,
)
# Errors whose cause is in what another program printed before.
_SECOND_HAND = re.compile(r"CalledProcessError|FileNotFoundError|AssertionError|exit (status|code)|status \d|failed")
_FULL = re.compile(r"no space left on device|disk quota exceeded|disk is full|file write failed|unexpected pos", re.I)
_STILL_THERE = re.compile(r"file exists|directory not empty", re.I)
_QUOTED = re.compile(r"""['"‘`]([^'"’`\n]+)['"’`]""")


def telling_lines(log: str) -> list[str]:
    """The last lines of a log that could show the sandbox at work."""
    signs = (*_REFUSED.values(), _HELPERS, _MISSING, _FULL)
    lines = [line.strip()[:1000] for line in log.splitlines()[-2000:] if not line.startswith("  ")]
    return [line for line in lines if any(sign.search(line) for sign in signs)][-20:]


def evidence(reason: str, traceback: str, logged: list[str]) -> list[str]:
    """The lines that say why a trial ended. What a job printed and then got over is not among them."""
    messages = [re.sub(r"^\[rank\d+\]: ", "", line) for line in traceback.splitlines()]
    lines = [reason, *(line for line in messages if line.strip() and not line.startswith(" "))]
    return lines + logged if _SECOND_HAND.search(reason) else lines


def paths_in(line: str) -> Iterator[str]:
    """What may be a path in an error message, as a real one."""
    names = _QUOTED.findall(line)
    if not names:
        parts = re.split(r": | \(| at path ", line)
        names = [word.rstrip(".,:)") for word in line.split()[1:] if "/" in word or "." in word.strip(".")]
        names += [part[part.index("/") :] for part in parts[1:] if part.startswith("/") or " /" in part]
    for name in names:
        if "\0" not in name:
            yield os.path.realpath(name)


def obstruction(sandbox: Confinement, lines: list[str], traceback: str, has_passed: bool) -> str | None:
    """A line that shows the sandbox in the job's way. A helper cannot be the cause once any trial has passed."""
    line = None
    if "in _execute_child" not in traceback:  # there, subprocess was refused for a program's own mode
        line = _refusal(sandbox.tier, lines)
    if sandbox.tier != "overlay":
        line = line or _unseen(lines, sandbox)
    if sandbox.tier != "python" and not has_passed:
        line = line or next(filter(_HELPERS.search, lines), None)
    return line


def _refusal(tier: str, lines: list[str]) -> str | None:
    """A line about a write that the job would have been allowed alone."""
    for line in filter(_REFUSED[tier].search, lines):
        paths = list(paths_in(line))
        if not paths or any(map(_is_allowed, paths)):
            return line
    if tier == "overlay" and os.geteuid() != 0:  # `rmtree(ignore_errors=True)` hides EOVERFLOW, and the folder stays
        for line in filter(_STILL_THERE.search, lines):
            if any(map(is_foreign, paths_in(line))):
                return line
    return None


def _is_allowed(path: str) -> bool:
    if os.path.exists(path):
        return os.access(path, os.R_OK | os.W_OK)
    return os.access(nearest_folder(path), os.W_OK | os.X_OK)


def _unseen(lines: list[str], sandbox: Confinement) -> str | None:
    """A line about a missing file that is there for the job's Python code, or whose folder is."""
    layers = [sandbox.shadow(int(layer)) for layer in listing(sandbox.layers)]

    def is_only_redirected(path: str) -> bool:
        return not os.path.lexists(path) and any(os.path.lexists(layer + path) for layer in layers)

    for line in filter(_MISSING.search, lines):
        by_python = re.search(r"\[Errno 2\] No such file or directory: '", line)
        for path in paths_in(line):
            if is_only_redirected(path) or (not by_python and is_only_redirected(os.path.dirname(path))):
                return line
    return None


def lacks_space(lines: list[str]) -> str | None:
    return next(filter(_FULL.search, lines), None)


def offenders(lines: list[str], kept: Collection[str]) -> list[str]:
    """The kept files, or new folders of them, that an error names."""
    named = set()
    for line in lines:
        for path in paths_in(line):
            if path in kept and not os.path.isdir(os.path.dirname(path)):
                named.add(os.path.dirname(path))  # a job takes a new folder for all that it holds
            elif not os.path.lexists(path):
                named.add(path)
    return sorted(path for path in named if any(within(file, path) for file in kept))
