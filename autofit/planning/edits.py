"""An option as the lines that a user would change."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterator
from pathlib import Path

from autofit.config.argv import Argv
from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.problem import Problem
from autofit.job.job import Job

_FOLDER = "config"  # nothing is written


def _in_files(before: RenderedJob, after: RenderedJob) -> Iterator[str]:
    for name, text in after.files.items():
        if name not in before.files:
            yield f"a new {name}, which `autofit tune` writes"
            continue
        changes = [
            line for line in difflib.ndiff(before.files[name].splitlines(), text.splitlines()) if line[0] in "+-"
        ]
        added = [line[1:].strip().rstrip(",") for line in changes if line[0] == "+"]
        keys = {line.partition(":")[0] for line in added}
        removed = [key for line in changes if (key := line[1:].strip().partition(":")[0]) not in keys]
        yield from [f"{Path(name).name}: {line}" for line in added if line.strip("{}")]
        yield from [f"{Path(name).name}: remove {removed[0]}"] if removed else []


def _in_command(before: RenderedJob, after: RenderedJob) -> Iterator[str]:
    old, new = ({use.name: use.value for use in Argv(w.command).uses()} for w in (before, after))
    yield from (f"remove {name}" for name in old if name not in new)
    for name, value in new.items():
        if name not in old or old[name] != value:
            yield shlex.join([name] if value is None else [name, value])
    yield from (word for word in after.command if "=" in word and word[0] != "-" and word not in before.command)


def edits(job: Job, candidate: Candidate, problem: Problem) -> list[str]:
    try:
        before, after = (job.write(c, problem, Path.cwd() / _FOLDER) for c in (problem.given, candidate))
    except UsageError:  # where a setting goes may show only in a launch
        return []
    variables = {name: value for name, value in after.environment.items() if before.environment.get(name) != value}
    lines = [*_in_files(before, after), *_in_command(before, after)]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return job.secrets.hide_within(lines)
