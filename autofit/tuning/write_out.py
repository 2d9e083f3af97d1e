"""Writes a result into its folder: result.json, config/, run.sh or proposal.sh, and report.html."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from autofit.config.editor import RenderedJob
from autofit.core.recovery import Resume
from autofit.core.result import Result, Status
from autofit.core.units import MiB
from autofit.report.progress import say
from autofit.store import archive, fingerprint, git_ignore, listing, run_script, script_checks
from autofit.store.archive import Archive
from autofit.store.files import as_stored, read_text, update, write_whole
from autofit.store.folder import ResultFolder
from autofit.tuning import adoption, edits
from autofit.tuning.context import Context
from autofit.tuning.reuse import Match, Stored

_ROOM_BYTES = 2 * MiB  # so that config/ is not replaced where run.sh and result.json then cannot be


def destination(context: Context, found: Result, latest: Result | None) -> ResultFolder:
    """Only a vetted result replaces a vetted one, or the finding that nothing fits the very same job."""
    if found.status is Status.VETTED or latest is None or not archive.is_worth_keeping(latest):
        return context.folder
    refutes = found.status is Status.NOTHING_FITS and archive.question(found) == archive.question(latest)
    return context.folder if refutes else context.folder.unvetted


def publish(context: Context, found: Result, latest: Result | None, match: Match | None) -> Result:
    """`latest` is in result.json now, and `match` is what `found` reuses. A file that is right is left alone."""
    folder = destination(context, found, latest)
    if found != latest:
        context.folder.check_room(_ROOM_BYTES)
        folder.path.mkdir(exist_ok=True)
        context.archive.keep(latest)  # an earlier release's is not among them yet
        if reads := match.reads if match else context.archive.read_reads(found.reads):
            Archive(folder).keep_reads(reads)
    script = read_text(folder.run_script)
    result, rendered = config_and_script(context, found, folder)
    if found.seal:  # one that a requeued job began with may have none
        result = replace(result, seal=archive.seal(result))
    # Unlike run.sh, the command has this user's paths, which are no reason to change a committed file.
    is_unchanged = latest is not None and _without_command(result) == _without_command(latest)
    is_unchanged = is_unchanged and read_text(folder.run_script) == script
    if not is_unchanged:
        folder.write_result(result)
    if not (is_unchanged and folder.report.exists()):
        _restore_or_write_report(context, result, rendered, folder, match.source if match else None)
    if not is_unchanged:
        Archive(folder).keep(result)
        Archive(folder).tidy(result)
        _drop_answered(context, result, was_stored=match is not None and match.source.result.status is Status.VETTED)
    return result


def _without_command(result: Result) -> str:
    """As text, in which NaN equals itself."""
    return as_stored(replace(result, command=None, env={}))


def _drop_answered(context: Context, result: Result, was_stored: bool) -> None:
    """A tuning that vetted nothing is out of date once a later one has, on the same hardware."""
    unvetted = context.folder.unvetted
    if result.status is Status.VETTED and not was_stored and unvetted.path.exists():
        earlier = unvetted.read_result_if_whole()
        if earlier is None or fingerprint.hardware(earlier.fingerprint) == fingerprint.hardware(result.fingerprint):
            shutil.rmtree(unvetted.path)


def for_any_nodes(context: Context, result: Result, home: Path, resume: Resume | None = None) -> RenderedJob:
    """The job with the result's config, for a script that a later allocation can run."""
    job = context.job
    config = result.config
    assert config
    local_ranks = {member.hello.local_rank for member in context.leader.members}
    anywhere = job.rendezvous.anywhere(bool(local_ranks - {job.rendezvous.local_rank}))
    return job.write(config.candidate, context.problem_of(result), home, None, config.memory_fraction, anywhere, resume)


def config_and_script(context: Context, result: Result, folder: ResultFolder) -> tuple[Result, RenderedJob | None]:
    """Applies the result's knobs to today's files. The result comes back with today's nodes and command."""
    result = replace(result, nodes=context.node_count, tasks=context.tasks.count)
    is_vetted = result.status is Status.VETTED
    if not is_vetted:
        folder.run_script.unlink(missing_ok=True)
    if not result.proposals:
        folder.proposal_script.unlink(missing_ok=True)
    config = result.config
    if config is None:
        return result, None
    rendered = folder.place_config(lambda home: for_any_nodes(context, result, home), for_script=True)
    if result.edits is None or not edits.are_current(result.edits, rendered):
        result = replace(result, edits=edits.of(context, result, folder))
    _write_scripts(context, result, rendered, folder)
    command, env = run_script.for_result(rendered, context.job.environment, context.secrets)
    if not is_vetted:
        return replace(result, proposals=[replace(result.proposals[0], command=command, env=env)]), rendered
    assert result.facts and result.as_given
    state = folder.read_state()
    state.written_for |= {str(output): dict(config.candidate) for output in context.outputs(result.facts)}
    folder.write_state(state)
    adopted = result.adopted or adoption.settings_with(context, result, result.as_given.candidate)
    return replace(result, command=command, env=env, adopted=adopted), rendered


def _write_scripts(context: Context, result: Result, rendered: RenderedJob, folder: ResultFolder) -> None:
    job = context.job
    git_ignore.write(folder, rendered.folder)
    checks, local_checks = script_checks.of(result, rendered)
    update(folder.local_script, run_script.local_lines(rendered, job.environment, local_checks))
    path = folder.run_script
    hardware = " ".join(listing.hardware(result).split())
    title = f"The job with the settings that autofit vetted on {hardware}. It does not need autofit."
    if result.status is not Status.VETTED:
        path = folder.proposal_script
        title = "A proposal: it fits, but it changes the training. See result.json."
    guard_file = context.folder.guard_of(fingerprint.training(job))
    guard = [os.fsdecode(guard_file.read_bytes())] if guard_file.exists() else []
    script = run_script.render(
        rendered, job.environment, folder.path, context.secrets, title, context.tasks, guard, checks
    )
    update(path, script, 0o777)


def _restore_or_write_report(
    context: Context,
    result: Result,
    rendered: RenderedJob | None,
    folder: ResultFolder,
    source: Stored | None,
) -> None:
    """After `autofit clean`, or in another checkout, a new page would lack the charts."""
    kept = context.archive.report_of(result)
    if kept and source and not source.folder.trial_numbers(1, source.result.reads):
        update(folder.report, kept)
        return
    is_elsewhere = source and source.folder.path != context.folder.unvetted.path
    report(context, result, rendered, folder, source if is_elsewhere else None)


def report(
    context: Context,
    result: Result,
    rendered: RenderedJob | None,
    folder: ResultFolder | None = None,
    source: Stored | None = None,
) -> None:
    """`source` has the trials, if they are not the result's own in this job's folder."""
    folder = folder or context.folder
    try:
        write_whole(folder.report, _page(context, result, rendered, folder, source or Stored(result, context.folder)))
    except Exception as error:  # no page is worth losing the training for
        folder.report.unlink(missing_ok=True)  # it is another result's
        say(f"warning: report.html could not be written: {type(error).__name__}: {error}")


def _page(context: Context, result: Result, rendered: RenderedJob | None, folder: ResultFolder, source: Stored) -> str:
    from autofit.report import page, result_page  # these take as long to import as a whole reuse takes

    trials = [trial for trial in source.folder.read_trials(1) if trial.reads == source.result.reads]
    problem = context.problem_of(result) if result.config else None
    command = " ".join(page.by_option(context.job.command, context.secrets))
    changes = page.changes(context.job.as_given(), rendered, context.secrets) if rendered else {}
    made = result_page.page(result, trials, source.folder.trial_folder, problem, command, str(folder), changes)
    return page.render(made)
