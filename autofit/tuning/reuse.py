"""Whether a stored result still answers today's command, or a job that SLURM has requeued."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from autofit.core.errors import UsageError
from autofit.core.result import Proposal, Result, Status, Vetted
from autofit.engines import can_resume
from autofit.hardware import slurm
from autofit.knobs import deals_otherwise
from autofit.knobs.padding import rebalances
from autofit.report.progress import say
from autofit.store import archive, contents, fingerprint
from autofit.store.archive import Archive
from autofit.store.folder import ResultFolder
from autofit.store.reads import Change, Kind, Reads
from autofit.tuning.context import Context

_UNRECORDED = Change(Kind.CODE, "unknown, since there is no record of what its trials read")


@dataclass(frozen=True)
class Match:
    """A stored result that suits today's options, and what has changed in the job since."""

    result: Result
    reads: Reads | None  # None only with a change
    changes: list[Change]


def describe_changes(changes: list[Change]) -> str:
    names = list(dict.fromkeys(change.what for change in changes))
    if len(names) > 5:
        names[5:] = [f"and {len(names) - 5} more"]
    return ", ".join(names)


def best_match(context: Context, stored: Result | None) -> Match | None:
    """A stored result that still holds, or else the one of this folder that is nearest to today's job."""
    nearest = None
    for folder, result in _stored_results(context, stored):
        match = _match(context, folder, result, is_latest=result is stored)
        if match and not match.changes:
            return match
        if match and folder is context.folder and (nearest is None or len(match.changes) < len(nearest.changes)):
            nearest = match
    return nearest


def _stored_results(context: Context, stored: Result | None) -> Iterator[tuple[ResultFolder, Result]]:
    if stored:
        yield context.folder, stored
    yield from ((context.folder, result) for result in context.archive.results())
    # For a task of an array: what was vetted for the same job before the array, or by another of its tasks.
    for folder in context.relatives:
        with contextlib.suppress(UsageError):
            if result := folder.read_result():
                if folder.trial_folder(1).is_dir():
                    result.notes.append(f"its trials are in {folder}")
                yield folder, result


def _match(context: Context, folder: ResultFolder, stored: Result, is_latest: bool) -> Match | None:
    if stored.facts is None or stored.as_given is None:
        return None

    def refuse(reason: str) -> None:
        if is_latest:
            say(reason)

    if archive.is_edited(stored):
        refuse("result.json has been edited, so it is set aside; to choose a value, use --pin")
        return None
    changes = fingerprint.differences(stored.fingerprint, context.fingerprint(stored.facts.sources))
    result = _under_todays_options(context, stored)
    if result is None:
        if changes:
            refuse(f"the stored result no longer holds. Changed: {describe_changes(changes)}")
        return None
    has_budget = context.options.time_budget_seconds is not None
    if not changes and stored.too_short_at and (has_budget or stored.too_short_at != fingerprint.length(context.job)):
        refuse("the search was cut short for a short job, and goes on")
        return None
    resumed = context.resumed(stored.facts, stored.as_given.candidate)
    if resumed and not can_resume(resumed, result.candidate):
        refuse("the output folder holds checkpoints from another config, which the stored result would not load")
        return None
    reads = Archive(folder).read_reads(stored.reads) if stored.seal else None
    if reads is None:
        return Match(result, None, [_UNRECORDED])
    changes = [change for change in changes if change.label not in reads.outputs]
    if deals_otherwise(result.candidate, stored.as_given.candidate) and stored.schedule != fingerprint.schedule(
        context.job, stored.facts
    ):
        changes.append(Change(Kind.SETTING, "the loop's length or warm-up"))
    order = fingerprint.order(context.job, stored.facts.topology.ranks)
    if rebalances(result.candidate, stored.as_given.candidate) and stored.order != order:
        changes.append(Change(Kind.SETTING, "the seed or the length, on which the order of the samples rests"))
    return Match(result, reads, [*changes, *context.changes_in(reads)])


def _under_todays_options(context: Context, stored: Result) -> Result | None:
    steering = context.options.steering()
    if stored.status is Status.VETTED and stored.steering == steering:
        return stored
    proposal = next((offered for offered in stored.proposals if _accepts(context, stored, offered)), None)
    if proposal is None:
        return None
    vetted = {field.name: getattr(proposal, field.name) for field in fields(Vetted)}
    return replace(stored, **vetted, status=Status.VETTED, reason="", proposals=[], advice=[], steering=steering)


def _accepts(context: Context, stored: Result, proposal: Proposal) -> bool:
    options = context.options
    unchanged = all(stored.steering[name] == options.steering()[name] for name in ("global_batch", "headroom"))
    pins_hold = all(proposal.candidate[knob] in values for knob, values in options.pins.items())
    return unchanged and pins_hold and all(map(options.permits, proposal.changes_training))


def _start_name(context: Context) -> str | None:
    """One batch script may launch several jobs into one folder."""
    job_id = slurm.job_id(context.job.environment)
    settings = [setting for setting in context.job.settings if setting.is_input]
    return f"{job_id}-{contents.of_settings(settings)}" if job_id else None


def note_start(context: Context, result: Result) -> None:
    if name := _start_name(context):
        context.folder.write_started(name, result)


def begun_with(context: Context) -> Result | None:
    """A job that SLURM starts again keeps the config that it has begun to train with, on whatever nodes."""
    if not slurm.is_requeued(context.job.environment) or not (name := _start_name(context)):
        return None
    result = context.folder.read_started(name)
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
