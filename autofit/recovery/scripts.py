"""Writes a recovered job's files, and the lines of run.sh that keep a new submission from losing the checkpoint."""

import glob
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from autofit.core.recovery import Resume
from autofit.core.result import Result
from autofit.recovery.record import RecordFolder
from autofit.report import recoveries
from autofit.store import run_script
from autofit.store.config_copies import put_on_disk
from autofit.store.files import write_whole
from autofit.tuning import write_out
from autofit.tuning.context import Context


def _quoted(path: Path | str) -> str:
    """run.sh works in the job's folder, which may have been moved."""
    return shlex.quote(os.path.join(".", os.path.relpath(path)) if Path(path).is_relative_to(Path.cwd()) else str(path))


def _as_glob(pattern: str) -> str:
    """For a shell, in which only the stars keep their meaning."""
    relative = pattern.replace(glob.escape(os.getcwd()) + os.sep, "./", 1)
    parts = relative.replace("[*]", "\0").split("*")
    return "*".join(shlex.quote(part.replace("\0", "*").replace("[?]", "?").replace("[[]", "[")) for part in parts)


def _write(context: Context, result: Result, resume: Resume | None, script: Path, title: str) -> None:
    rendered = write_out.for_any_nodes(context, result, script.with_suffix(""), resume)
    put_on_disk(rendered)
    text = run_script.render(rendered, context.job.environment, script.parent, context.secrets, title, context.tasks)
    write_whole(script, text, 0o777)


def going_on(
    context: Context, home: RecordFolder, result: Result, resume: Resume, checkpoint: Path, patterns: Sequence[str]
) -> list[str]:
    """Writes resume.sh, and later.sh for when the checkpoint is no longer the last."""
    later = home.path / "later.sh"
    _write(context, result, resume, home.resume_script, "The job with a leaner config, from its last checkpoint.")
    _write(context, result, None, later, "The job with a leaner config. It resumes only if the job itself does.")
    everywhere = " ".join(map(_as_glob, patterns)) or _quoted(checkpoint)
    script = _quoted(home.resume_script)
    other = f"{recoveries.shown(later)} has the leaner config and is told of no checkpoint"
    outdated = (
        f"run.sh can resume only from {checkpoint.name}; autofit launch --recover goes on from a later one. {other}"
    )
    return [
        f'[ -z "$(find {everywhere} -maxdepth 0 -newer {script} 2>/dev/null)" ] || {_refusal(outdated)}',
        f"if [ -e {_quoted(checkpoint)} ]; then",
        f"  [ $# = 0 ] || {_refusal(f'run.sh resumes a training, and takes no arguments; {other}')}",
        f"  exec sh {script}",
        "fi",
    ]


def refusing(checkpoint: Path) -> list[str]:
    message = (
        f"run.sh would start from the first update and overwrite {recoveries.shown(checkpoint)}; move that output away"
    )
    return [f"[ ! -e {_quoted(checkpoint)} ] || {_refusal(message)}"]


def _refusal(message: str) -> str:
    return f"{{ printf '%s\\n' {shlex.quote(message)} >&2; exit 2; }}"


def write_guard(home: RecordFolder, lines: list[str]) -> None:
    """Each run.sh of this training has it from now on. It holds until the supervisor sees the training succeed."""
    home.guard.unlink(missing_ok=True)
    if lines:
        start = [
            "# This training ran out of memory, and its checkpoints must not be lost.",
            f"if [ -e {_quoted(home.record_file)} ]; then",
        ]
        write_whole(home.guard, "\n".join([*start, *(f"  {line}" for line in lines), "fi"]))
