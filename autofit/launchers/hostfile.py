"""DeepSpeed's hostfile: a line "NAME slots=N" for each node. And .deepspeed_env, with those nodes' variables."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from autofit.config.editor import JobEditor
from autofit.config.reading import read_text
from autofit.core.errors import UsageError

DEFAULT = "/job/hostfile"
ACCELERATE_KEY = "deepspeed_hostfile"
_OF_A_JOB = re.compile(r"SLURM|SRUN_|MASTER_|(CUDA_VISIBLE_DEVICES|NODE_RANK|HOSTNAME|TMPDIR|PWD|_)$")


def read(path: str) -> dict[str, int]:
    """Slots by host. Without the file, DeepSpeed trains on this machine."""
    slots: dict[str, int] = {}
    lines = read_text(Path(path)).removeprefix("\ufeff").splitlines() if os.path.isfile(path) else []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        entry = re.match(r"([^\s-]\S*)\s+slots=(\d{1,6})", line)
        if entry is None:
            raise UsageError(f"{path}:{number}: {line[:60]!r} is no host", "write each as NAME slots=N, in lower case.")
        if entry[1] in slots:
            raise UsageError(f"{path}:{number}: {entry[1]} is listed twice", "keep one line for each host.")
        slots[entry[1]] = int(entry[2])
    return slots


def chosen(slots: dict[str, int], include: str | None, exclude: str | None) -> dict[str, list[int]]:
    """The GPUs that --include or --exclude leave, each spelled as "host@host:0,2"."""
    gpus = {host: list(range(count)) for host, count in slots.items()}
    named = {}
    for item in filter(None, (include or exclude or "").split("@")):
        host, colon, listed = item.partition(":")
        if host not in gpus or (colon and not re.fullmatch(r"\d+(,\d+)*", listed)):
            hint = "name hosts as the hostfile does, as host or host:0,1."
            raise UsageError(f"{item!r} is not in the hostfile", hint)
        named[host] = sorted(set(map(int, listed.split(",")))) if colon else gpus[host]
    if include:
        return {host: named[host] for host in gpus if host in named}
    left = {host: [gpu for gpu in own if gpu not in named.get(host, [])] for host, own in gpus.items()}
    return {host: own for host, own in left.items() if own}


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """accelerate appends its whole environment to the file, so it may hold those of a SLURM job long past."""
    found: dict[str, str] = {}
    for home in (os.path.expanduser("~"), "."):
        with contextlib.suppress(OSError):
            text = Path(home, environment.get("DS_ENV_FILE", ".deepspeed_env")).read_text("utf-8-sig", "replace")
            for name, value in (line.split("=", 1) for line in text.splitlines() if "=" in line):
                found[name.strip()] = re.sub(r"^(['\"])(.*)\1$", r"\2", value.strip())
    return {name: value for name, value in found.items() if name.isidentifier() and not _OF_A_JOB.match(name)}


def carry_variables(editor: JobEditor) -> None:
    """Puts those of .deepspeed_env into run.sh, which reaches the nodes in a way that does not read that file."""
    in_file = variables(editor.environment)
    editor.variables += [name for name, value in in_file.items() if editor.environment.get(name) == value]
