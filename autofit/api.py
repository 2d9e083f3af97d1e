"""The commands as functions. Each runs in a process of its own, since a tuning handles signals and may exec."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from autofit.cli.main import ERRORS_AS_JSON
from autofit.core.errors import UsageError
from autofit.core.plan import Plan
from autofit.core.result import Result
from autofit.core.serial import build
from autofit.store.folder import ResultFolder

Command = str | Sequence[str | os.PathLike[str]]
Pins = Mapping[str, int | str | Sequence[int | str]]
Folder = str | os.PathLike[str]
Size = int | str  # bytes, or text such as "20GiB"

_UNITS = {"memory_limit": "B", "host_memory": "B", "time_budget": "s"}  # of a bare number


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, Sequence) and not isinstance(value, str) else str(value)


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            yield from (f"{flag}={knob}={_text(own)}" for knob, own in value.items())
        elif value is True:
            yield flag
        elif value is not None and value is not False and _text(value):
            unit = _UNITS.get(name, "") if isinstance(value, (int, float)) else ""
            yield f"{flag}={_text(value)}{unit}"


def _call(verb: str, arguments: Mapping[str, object], command: Command | None, cwd: Folder | None) -> object:
    """Gives what the command prints as JSON. `arguments` are all those of the function with that name."""
    job = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command or ()]
    # A whole command begins with its launcher; a bare script gets `accelerate launch`, as on the command line.
    if job and not (job[0].endswith(".py") or job[0].startswith("-")):
        job.insert(0, "--")
    options = {name: value for name, value in arguments.items() if name not in ("command", "cwd")}
    words = [sys.executable, "-m", "autofit", verb, ERRORS_AS_JSON, "--json", *_flags(options), *job]
    with tempfile.TemporaryFile("w+", encoding="utf-8") as out:
        with subprocess.Popen(words, cwd=cwd, stdout=out, stderr=subprocess.PIPE, errors="replace") as process:
            try:
                for line in process.stderr or ():  # a notebook shows only what is written to sys.stderr
                    sys.stderr.write(line)
            except BaseException:  # a notebook's interrupt reaches only this process
                process.terminate()
                raise
        out.seek(0)
        printed = out.read().strip()
    if not printed:
        raise UsageError(f"autofit {verb} ended with status {process.returncode}", "see its output.")
    answer, _ = json.JSONDecoder().raw_decode(printed)  # another task may have added an error of its own
    if "usage_error" in answer:
        raise UsageError(**answer["usage_error"])
    return answer


def tune(
    command: Command,
    *,
    out: Folder | None = None,
    pin: Pins | None = None,
    allow: Sequence[str] = (),
    map: Mapping[str, str] | None = None,
    global_batch: int | None = None,
    memory_limit: Size | None = None,
    headroom: float | None = None,
    time_budget: float | str | None = None,
    scratch: Folder | None = None,
    retune: bool = False,
    no_tune: bool = False,
    cwd: Folder | None = None,
) -> Result:
    """`autofit tune`. `headroom` is in percent, and a number for `time_budget` in seconds.

    A job that fails, or does not fit, is a result with that status. Wrong usage raises `UsageError`, and so
    does `no_tune` without a stored result.
    """
    return build(Result, _call("tune", locals(), command, cwd))


def plan(
    command: Command | None = None,
    *,
    model: Folder | None = None,
    gpus: str | None = None,
    gpus_per_node: int | None = None,
    nodes: int | Sequence[int] = (),
    steps: int | None = None,
    samples: int | None = None,
    network: float | str | None = None,
    host_memory: Size | None = None,
    longest: int | None = None,
    method: str | None = None,
    task: str | None = None,
    lora_rank: int | None = None,
    lora_targets: Sequence[str] = (),
    lora_dropout: float | None = None,
    dtype: str | None = None,
    mixed_precision: str | None = None,
    optimizer: str | None = None,
    fsdp_version: int | None = None,
    versions: Mapping[str, str] | None = None,
    picture: str | None = None,
    pictures: int | None = None,
    trust_remote_code: bool = False,
    pin: Pins | None = None,
    map: Mapping[str, str] | None = None,
    global_batch: int | None = None,
    headroom: float | None = None,
    out: Folder | None = None,
    cwd: Folder | None = None,
) -> Plan:
    """`autofit plan`, for a command or for `model`."""
    return build(Plan, _call("plan", locals(), command, cwd))


def read_result(folder: Folder) -> Result:
    """From a result folder, or from its result.json."""
    return ResultFolder.at(Path(folder)).stored_result()
