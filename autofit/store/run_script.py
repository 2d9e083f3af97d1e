"""run.sh: a written job as a shell script that needs no autofit."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from autofit.core.secrets import Secrets
from autofit.job.draft import Written
from autofit.job.environment import is_carried


def variables(written: Written, original: Mapping[str, str]) -> dict[str, str]:
    """Those that belong to the job, and those that autofit set."""
    return {
        name: value
        for name, value in sorted(written.environment.items())
        if name.isidentifier() and (is_carried(name) or name in written.variables or original.get(name) != value)
    }


def render(written: Written, original: Mapping[str, str], home: Path, secrets: Secrets, title: str) -> str:
    # Relative, so that a project can be moved with its results.
    inside = Path(os.path.realpath(home)).is_relative_to(Path.cwd())
    steps_up = os.path.relpath(Path.cwd(), os.path.realpath(home))
    folder = f'"$(dirname -- "$(readlink -f -- "$0")")"/{steps_up}' if inside else shlex.quote(str(Path.cwd()))
    lines = ["#!/bin/sh", f"# {title}", "set -e", "# The job's relative paths start here.", f"cd -P -- {folder}"]
    lines += [f"unset {name}" for name in sorted(original) if name not in written.environment and name.isidentifier()]
    lines += [f"export {name}={secrets.quote(value)}" for name, value in variables(written, original).items()]
    if "CUDA_VISIBLE_DEVICES" in original:  # some launchers take every GPU that they see
        default = f"CUDA_VISIBLE_DEVICES={shlex.quote(original['CUDA_VISIBLE_DEVICES'])}"
        lines.append(f'[ -n "${{CUDA_VISIBLE_DEVICES+set}}" ] || export {default}')
    return "\n".join([*lines, "exec " + " ".join(map(secrets.quote, written.command)) + ' "$@"', ""])
