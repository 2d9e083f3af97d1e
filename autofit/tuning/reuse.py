"""Whether a stored result still answers today's command, or a job that SLURM has requeued."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from autofit.core.result import Proposal, Result, Status, Vetted
from autofit.engines import can_resume
from autofit.hardware import slurm
from autofit.knobs import deals_otherwise
from autofit.knobs.padding import rebalances
from autofit.report.progress import say
from autofit.store import archive, contents, fingerprint, older_digests
from autofit.store.archive import Archive
from autofit.store.files import read_json
from autofit.store.folder import ResultFolder, result_from
from autofit.store.reads import Change, Kind, Reads
from autofit.tuning import adoption
from autofit.tuning.context import Context

_TUNED_IN = "it was vetted for the same job in "
_UNRECORDED = Change(Kind.CODE, "perhaps what its trials read, of which there is no record")


@dataclass(frozen=True)
class Stored:
    """A result as it is on disk, and the folder that has it."""

    result: Result
    folder: ResultFolder


@dataclass(frozen=True)
class Match:
    """A stored result that suits today's options, and what has changed in the job since."""

    result: Result
    reads: Reads | None  # None only with a change
    changes: list[Change]
    source: Stored


class _Unsuited(Exception):
    """Why a stored result cannot be used, even after a confirmation. The text may be empty."""


def describe_changes(changes: list[Change]) -> str:
    names = list(dict.fromkeys(change.what for change in changes))
    if len(names) > 5:
        names[5:] = [f"and {len(names) - 5} more"]
    return ", ".join(names)


def best_match(context: Context, latest: Result | None, tell: Callable[[str], None] = lambda _: None) -> Match | None:
    """A stored result that still holds, or else the one that is nearest to today's job.

    `tell` hears why the latest results of this folder cannot be used.
    """
    near = []
    refuted = False
    unvetted = context.folder.unvetted.path
    for stored in stored_results(context, latest):
        is_own = stored.folder.path in (context.folder.path, unvetted)
        try:
            match = _match(context, stored, is_own)
        except _Unsuited as reason:
            if str(reason) and (stored.result is latest or stored.folder.path == unvetted):
                tell(str(reason))
            refuted = refuted or _refutes(context, stored)
            continue
        if refuted:
            return None
        if not match.changes:
            return match
        near.append(match)
    today = fingerprint.hardware(context.fingerprint(()))
    near.sort(key=lambda match: (fingerprint.hardware(match.result.fingerprint) != today, len(match.changes)))
    return next(iter(near), None)


def holds(match: Match | None) -> bool:
    return match is not None and not match.changes


def _refutes(context: Context, stored: Stored) -> bool:
    """A --retune has found that nothing fits this very job, so its older results do not hold."""
    result = stored.result
    if result.status is not Status.NOTHING_FITS or result.steering != context.options.steering():
        return False
    reads = None if job_changes(context, result) else Archive(stored.folder).read_reads(result.reads)
    return reads is not None and not context.changes_in(reads)


def stored_results(context: Context, latest: Result | None) -> Iterator[Stored]:
    """This folder's and its relatives', newest first, since the last word on a job counts wherever it was stored.

    Those of relatives that may be for another job come last. There may be hundreds, so each is opened when it is due.
    """
    own = context.folder
    queue: list[tuple[bool, str, ResultFolder, Result | Path]] = []
    for folder, results in ((own.unvetted, [own.unvetted.read_result_if_whole()]), (own, [latest])):
        queue += [(True, result.tuned_at, folder, result) for result in results if result]
    twin = latest and not archive.is_edited(latest) and archive.name_of(latest)
    earlier = [one for one in context.archive.results() if archive.name_of(one) != twin]
    # An adopted result has the date of the one that it was made from, and must not be made from it again.
    earlier.sort(key=lambda one: bool(job_changes(context, one)))
    queue += [(True, one.tuned_at, own, one) for one in earlier]
    for relative in context.relatives():
        files = [(relative.unvetted, relative.unvetted.result_file), (relative, relative.result_file)]
        for folder, path in [*files, *((relative, path) for path in Archive(relative).result_files())]:
            if rank := read_json(path, lambda stored: _rank(context, stored)):
                queue.append((*rank, folder, path))
    for _, _, folder, entry in sorted(queue, key=lambda one: one[:2], reverse=True):
        if result := read_json(entry, result_from) if isinstance(entry, Path) else entry:
            yield Stored(result, folder)


def _rank(context: Context, stored: dict[str, Any]) -> tuple[bool, str] | None:
    """Whether a relative's result is for the very same job, and its date. None if it is for another script."""
    parts = stored["fingerprint"]
    if parts[fingerprint.SCRIPT] != context.fingerprint(())[fingerprint.SCRIPT]:
        return None
    today = context.fingerprint(tuple(stored["facts"]["sources"]))
    return fingerprint.identity(parts) == fingerprint.identity(today), str(stored.get("tuned_at", ""))


def job_changes(context: Context, result: Result, adopted: fingerprint.Parts | None = None) -> list[Change]:
    """Those that show without the record of what was read."""
    today = context.fingerprint(result.facts.sources if result.facts else ())
    return fingerprint.differences(result.fingerprint, today, adopted)


def _match(context: Context, source: Stored, is_own: bool) -> Match:
    stored = older_digests.updated(source.result, context.job)
    if stored.facts is None or stored.as_given is None:
        raise _Unsuited
    if archive.is_edited(stored):
        raise _Unsuited("result.json has been edited, so it is set aside; to choose a value, use --pin")
    changes = job_changes(context, stored)
    unexplained = job_changes(context, stored, stored.adopted) if changes and stored.adopted else changes
    if not is_own and any(change.kind is not Kind.SETTING or not change.label for change in unexplained):
        raise _Unsuited
    reads = Archive(source.folder).read_reads(stored.reads) if stored.seal else None
    if reads:
        changes = [change for change in changes if not reads.is_output(change.label)]
        unexplained = [change for change in unexplained if not reads.is_output(change.label)]
    if not is_own and (unexplained or reads is None):  # another folder's result is taken only for the same job
        raise _Unsuited
    result = None
    is_adopted = len(unexplained) < len(changes) and not any(change.kind is Kind.SETTING for change in unexplained)
    if is_adopted and reads and (result := _adopted(context, stored)):
        changes = unexplained
        reads = replace(reads, name=Reads().name, stated=context.job.stated(stored.facts))
        result = replace(result, reads=reads.name)
    elif changes and not is_own:
        raise _Unsuited
    result = result or _under_todays_options(context, stored, changes)
    assert result.as_given
    given = result.as_given.candidate
    has_budget = context.options.time_budget_seconds is not None
    if not changes and stored.too_short_at and (has_budget or stored.too_short_at != fingerprint.length(context.job)):
        raise _Unsuited("the search was cut short for a short job, and goes on")
    resumed = context.resumed(stored.facts, given)
    if resumed and not can_resume(resumed, result.candidate):
        raise _Unsuited(
            "the output folder holds checkpoints from another config, which the stored result would not load"
        )
    if reads is None:
        return Match(result, None, [_UNRECORDED], source)
    if deals_otherwise(result.candidate, given) and stored.schedule != fingerprint.schedule(context.job, stored.facts):
        changes.append(Change(Kind.SETTING, "the loop's length or warm-up"))
    order = fingerprint.order(context.job, stored.facts.topology.ranks)
    if rebalances(result.candidate, given) and stored.order != order:
        changes.append(Change(Kind.SETTING, "the seed or the length, on which the order of the samples rests"))
    return Match(result, reads, [*changes, *context.changes_in(reads)], source)


def _adopted(context: Context, stored: Result) -> Result | None:
    """The options that led to the tuned values are no longer needed. Any that would widen the search count."""
    options = context.options
    result = adoption.rebased(context, stored) if stored.status is Status.VETTED else None
    if result is None or not _is_permitted(context, result):
        return None
    if result is stored:  # it has taken on no knob, only such things as the number of processes
        return stored if stored.steering == options.steering() else None
    is_no_wider = set(options.allowed) <= set(stored.steering.get("allowed", ()))
    if not (is_no_wider and stored.steering.get("headroom") == options.headroom):
        return None
    return replace(result, steering=options.steering())


def _under_todays_options(context: Context, stored: Result, changes: list[Change]) -> Result:
    options = context.options
    steering = options.steering()
    if stored.status is Status.VETTED and stored.steering == steering:
        return stored
    is_same_question = all(stored.steering.get(name) == steering[name] for name in ("global_batch", "headroom"))
    for proposal in stored.proposals if is_same_question else ():
        if _is_permitted(context, proposal):
            vetted = {field.name: getattr(proposal, field.name) for field in fields(Vetted)}
            return replace(
                stored, **vetted, status=Status.VETTED, reason="", proposals=[], advice=[], steering=steering
            )
        if not changes and (reason := _allowed_in_part(context, stored, proposal)):
            raise _Unsuited(reason)
    if changes and stored.config:
        raise _Unsuited(f"the stored result no longer holds. Changed: {describe_changes(changes)}")
    raise _Unsuited


def _is_permitted(context: Context, config: Vetted) -> bool:
    options = context.options
    pins_hold = all(config.candidate[knob] in values for knob, values in options.pins.items())
    return pins_hold and all(map(options.permits, config.changes_training))


def _allowed_in_part(context: Context, stored: Result, proposal: Proposal) -> str:
    permits = context.options.permits
    allowed = [knob for knob in proposal.changes_training if permits(knob)]
    lacking = [knob for knob in proposal.changes_training if not permits(knob)]
    if not (allowed and lacking) or stored.steering == context.options.steering():
        return ""
    return (
        f"the stored proposal changes {', '.join(lacking)} as well as {', '.join(allowed)}, so the search goes on "
        f"with only what is allowed. To take the proposal with no trial, add --allow {','.join(lacking)}"
    )


def for_today(context: Context, match: Match) -> Result:
    """A match without changes, under the names that today's job has for its files."""
    result = match.result
    assert result.facts
    today = context.fingerprint(result.facts.sources)
    if match.source.folder is not context.folder or result.reads != match.source.result.reads:
        result = replace(result, edits=None)  # they were for another folder or command
    if match.source.folder.path not in (context.folder.path, context.folder.unvetted.path):
        notes = [note for note in result.notes if not note.startswith(_TUNED_IN)]
        result = replace(result, notes=[*notes, f"{_TUNED_IN}{match.source.folder}"])
    return result if result.fingerprint == today else replace(result, fingerprint=today)


def _start_name(context: Context) -> str | None:
    """One batch script may launch several jobs into one folder."""
    job_id = slurm.job_id(context.job.environment)
    settings = [setting for setting in context.job.settings if setting.is_input]
    return f"{job_id}-{contents.of_settings(settings)}" if job_id else None


def note_start(context: Context, result: Result) -> None:
    if name := _start_name(context):
        with contextlib.suppress(OSError):  # then a requeue reuses the result as any launch does
            context.folder.write_started(name, result)


def _started_with(context: Context) -> Result | None:
    name = _start_name(context)
    return context.folder.read_started(name) if name and slurm.is_requeued(context.job.environment) else None


def is_requeued_after_start(context: Context) -> bool:
    return _started_with(context) is not None


def begun_with(context: Context) -> Result | None:
    """A job that SLURM starts again keeps the config that it has begun to train with, on whatever nodes."""
    result = _started_with(context)
    if result and result.facts:
        say("this job has been requeued after its training began, so it keeps its config")
        if changes := job_changes(context, result):
            changed = ", ".join(change.what for change in changes[:5])
            say(f"warning: that config was not vetted for what has changed since: {changed}")
    return result


def has_retuned(context: Context) -> bool:
    """Whether an earlier start of this job has already obeyed its --retune."""
    environment = context.job.environment
    return slurm.is_requeued(environment) and context.folder.read_state().retuned_by == slurm.job_id(environment)
