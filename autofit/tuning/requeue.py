"""A job that SLURM starts again keeps the config that it has begun to train with, on whatever nodes."""

from __future__ import annotations

from autofit.core.result import Result
from autofit.hardware import slurm
from autofit.report.progress import say
from autofit.store import contents, fingerprint
from autofit.tuning.context import Context


def _name(context: Context) -> str | None:
    """One batch script may launch several jobs into one folder."""
    job_id = slurm.job_id(context.job.environment)
    settings = [setting for setting in context.job.settings() if setting.is_input]
    return f"{job_id}-{contents.of_settings(settings)}" if job_id else None


def note_start(context: Context, result: Result) -> None:
    if name := _name(context):
        context.folder.write_started(name, result)


def begun_with(context: Context) -> Result | None:
    name = _name(context) if slurm.is_requeued(context.job.environment) else None
    result = context.folder.read_started(name) if name else None
    if result and result.facts:
        say("this job has been requeued after its training began, so it keeps its config")
        if changes := fingerprint.differences(result.fingerprint, context.fingerprint(result.facts.sources)):
            changed = ", ".join(change.what for change in changes[:5])
            say(f"warning: that config was not vetted for what has changed since: {changed}")
    return result


def has_retuned(context: Context) -> bool:
    """Whether an earlier start of this job has already obeyed its --retune."""
    environment = context.job.environment
    return slurm.is_requeued(environment) and context.folder.read_state().retuned_by == slurm.job_id(environment)
