"""Writes what the user gets besides result.json: config/, run.sh or proposal.sh, and report.html."""

import os
from dataclasses import replace
from pathlib import Path

from autofit.config.editor import RenderedJob
from autofit.core.recovery import Resume
from autofit.core.result import Result, Status
from autofit.report.progress import say
from autofit.store import fingerprint, run_script
from autofit.store.folder import write_whole
from autofit.tuning.context import Context


def for_any_nodes(context: Context, result: Result, home: Path, resume: Resume | None = None) -> RenderedJob:
    """The job with the result's config, for a script that a later allocation can run."""
    job = context.job
    config = result.config
    assert config
    local_ranks = {member.hello.local_rank for member in context.leader.members}
    anywhere = job.rendezvous.anywhere(bool(local_ranks - {job.rendezvous.local_rank}))
    return job.write(config.candidate, context.problem_of(result), home, None, config.memory_fraction, anywhere, resume)


def config_and_script(context: Context, result: Result) -> tuple[Result, RenderedJob | None]:
    """Applies the result's knobs to today's files. The result comes back with today's nodes and command."""
    result = replace(result, nodes=context.node_count, tasks=context.tasks.count)
    config = result.config
    if config is None:
        return result, None
    job = context.job
    folder = context.folder
    problem = context.problem_of(result)
    rendered = folder.place_config(lambda home: for_any_nodes(context, result, home))
    command, env = run_script.for_result(rendered, job.environment, context.secrets)
    if result.status is Status.VETTED:
        path = folder.run_script
        title = "The job with the settings that autofit vetted. It does not need autofit."
        folder.proposal_script.unlink(missing_ok=True)
        state = folder.read_state()
        state.written_for |= {str(output): dict(config.candidate) for output in context.outputs(problem.facts)}
        folder.write_state(state)
        result = replace(result, command=command, env=env)
    else:
        path = folder.proposal_script
        title = "A proposal: it fits, but it changes the training. See result.json."
        result = replace(result, proposals=[replace(result.proposals[0], command=command, env=env)])
    guard_file = folder.guard_of(fingerprint.training(job))
    guard = [os.fsdecode(guard_file.read_bytes())] if guard_file.exists() else []
    script = run_script.render(rendered, job.environment, folder.path, context.secrets, title, context.tasks, guard)
    write_whole(path, script, 0o777)
    return result, rendered


def report(context: Context, result: Result, rendered: RenderedJob | None) -> None:
    try:
        _write_report(context, result, rendered)
    except Exception as error:  # no page is worth losing the training for
        say(f"warning: report.html could not be written: {type(error).__name__}: {error}")


def _write_report(context: Context, result: Result, rendered: RenderedJob | None) -> None:
    from autofit.report import page, result_page  # these take as long to import as a whole reuse takes

    folder = context.folder
    stored = folder.read_trials(folder.read_state().first_trial)
    trials = [trial for trial in stored if trial.reads == result.reads]  # none, if it is another folder's result
    problem = context.problem_of(result) if result.config else None
    command = " ".join(page.by_option(context.job.command, context.secrets))
    changes = page.changes(context.job.as_given(), rendered, context.secrets) if rendered else {}
    made = result_page.page(result, trials, folder.trial_folder, problem, command, str(folder), changes)
    write_whole(folder.report, page.render(made))
