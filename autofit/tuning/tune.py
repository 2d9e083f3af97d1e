"""Tune or reuse, and write the result out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.result import Result, Status, Vetted
from autofit.core.serial import build
from autofit.core.splits import splits
from autofit.core.topology import Topology
from autofit.core.units import duration
from autofit.hardware import slurm
from autofit.report.progress import say
from autofit.store import archive, fingerprint, run_script
from autofit.store.folder import write_whole
from autofit.store.reads import Reads
from autofit.tuning import requeue, reuse
from autofit.tuning.context import Context

if TYPE_CHECKING:
    from autofit.tuning.budget import Budget
    from autofit.tuning.launches import Launches

V = TypeVar("V", bound=Vetted)


@dataclasses.dataclass(frozen=True)
class Tuned:
    result: Result
    reused: bool
    runs_as_given: bool = False  # it is not vetted, and nothing is known against the job as it is


def tune(context: Context) -> Tuned:
    """Leaves the folder locked, so that a hand-over can claim its files first."""
    context.check()
    _check_split(context)
    folder = context.folder
    folder.lock(on_wait=lambda: say(f"waiting for another autofit that is using {folder}"))
    retunes = context.options.retune and not requeue.has_retuned(context)
    reused, stored, match = requeue.begun_with(context), None, None
    if reused is None and not retunes:
        stored = folder.read_result()
        match = reuse.best_match(context, stored)
    if match and not match.changes:
        reused = match.result
    found = reused or _measure(context, stored, match, retunes)
    if match and match.reads and found is match.result and found is not stored:
        _set_aside(context, stored)
        context.archive.write_reads(match.reads)  # it may be another folder's
    result = dataclasses.replace(found, nodes=context.node_count, tasks=context.tasks.count)
    written = None
    if result.status is Status.VETTED:
        result, written = _write_out(context, result, result)
    elif result.proposals:
        proposal, written = _write_out(context, result.proposals[0], result)
        result = dataclasses.replace(result, proposals=[proposal])
    if found.seal or not reused:  # a result that a requeued job began with may have none
        result = dataclasses.replace(result, seal=archive.seal(result))
    folder.write_result(result)
    if result != stored or not folder.report.exists():
        _report(context, result, written)
    return Tuned(result, reused is not None, _runs_as_given(context, result))


def _report(context: Context, result: Result, written: RenderedJob | None) -> None:
    try:
        from autofit.tuning import reporting  # it takes as long as a whole reuse

        reporting.write(context, result, written)
    except Exception as error:  # no page is worth losing the training for
        say(f"warning: report.html could not be written: {type(error).__name__}: {error}")


def _runs_as_given(context: Context, result: Result) -> bool:
    if result.status not in (Status.UNVETTED, Status.OUT_OF_TIME):
        return False
    if result.as_given is None or result.facts is None:
        return True
    given = result.as_given.candidate
    resumed = context.resumed(result.facts, given)
    return not result.as_given.verdict.lacks_memory and (resumed is None or resumed.sharding == given.sharding)


def _check_split(context: Context) -> None:
    """Before any trial, as far as the command and the files tell the numbers."""
    options, world_size = context.options, context.world_size
    split_pinned = "micro_batch" in options.pins or "accumulation" in options.pins
    if world_size and (options.global_batch or split_pinned):
        own = context.job.stated_update()
        if total := options.global_batch or (own and own * world_size):
            splits(total, Topology(ranks=world_size), options)


def _set_aside(context: Context, stored: Result | None) -> None:
    """The job may be run again as it was then."""
    if stored and stored.status is Status.VETTED and stored.seal == archive.seal(stored):
        context.archive.keep(stored)


def _measure(context: Context, stored: Result | None, match: reuse.Match | None, retunes: bool) -> Result:
    from autofit.tuning.budget import Budget
    from autofit.tuning.launches import Launches
    from autofit.tuning.reconfirm import reconfirm

    options = context.options
    _set_aside(context, stored)
    context.folder.withdraw_result()
    budget = Budget(options.time_budget_seconds, context.job.environment)
    launches, result = Launches(context, budget), None
    with contextlib.closing(launches.sandboxing):
        if match:
            say(f"the stored result no longer holds as it is. Changed: {reuse.told(match.changes)}")
            result = reconfirm(context, match, launches)
        result = result or _search(context, budget, launches, retunes)
        sandbox = launches.sandboxing.facts
    parts = context.fingerprint(result.facts.sources if result.facts else ())
    context.archive.drop(parts)
    return dataclasses.replace(
        _with_variables_noted(result, launches.reads, context),
        fingerprint=parts,
        steering=options.steering(),
        reads=launches.reads.name,
        schedule=fingerprint.schedule(context.job, result.facts),
        sandbox=sandbox,
    )


def _with_variables_noted(result: Result, reads: Reads, context: Context) -> Result:
    """Their values are not stored, so run.sh cannot set them."""
    is_set = (name for name in reads.script_variables if name in reads.variables and name in context.job.environment)
    written = {setting.label for setting in context.job.settings()}
    names = [name for name in is_set if name not in written]
    if not names or result.status is not Status.VETTED:
        return result
    note = f"the script reads {', '.join(names)} from its environment; set the same for run.sh"
    return dataclasses.replace(result, notes=[*result.notes, note])


def _search(context: Context, budget: Budget, launches: Launches, retunes: bool) -> Result:
    from autofit.search.search import search
    from autofit.tuning import conclusion, warm_start
    from autofit.tuning.prior import Priors
    from autofit.tuning.trials import Trials

    folder = context.folder
    state = folder.read_state()
    if retunes and not state.retuning:
        state.first_trial, state.retuning = folder.next_number(), True
    state.retuned_by = slurm.job_id(context.job.environment) if retunes else state.retuned_by
    folder.write_state(state)
    trials = Trials(context, launches, state.first_trial)
    nodes = f" on {context.node_count} nodes" * (context.node_count > 1)
    within = f", within {duration(budget.seconds)}" if budget.seconds is not None else ""
    going_on = f", going on from {len(trials.all)} stored trials" if trials.all else ""
    say(f"tuning in {folder}{nodes}{within}{going_on}")
    if cost := budget.cost(context.gpu_count):
        say(cost)
    own = trials.all[0] if trials.all else trials.run_as_given()
    result = conclusion.without_search(trials.problem(), own)
    if result is None:
        _check_pins(trials.problem().constraints.fixed, own.request.launched, context)
        with contextlib.ExitStack() as exits:
            priors = Priors(context, exits)
            answer = search(
                lambda: (trials.problem(), trials.all),
                trials.run,
                lambda: budget.is_short(trials.all),
                lambda problem, layouts: priors.prior(problem, trials.model_config(), layouts),
                lambda problem: [] if retunes else warm_start.find(folder, problem, trials.all),
            )
        result = conclusion.conclude(answer, trials.problem(), trials.all)
        if answer.not_worth_more:
            result = dataclasses.replace(result, too_short_at=fingerprint.length(context.job))
    state.retuning = False
    folder.write_state(state)
    return dataclasses.replace(result, facts=_for_reuse(result.facts, own.facts))


def _check_pins(fixed: Mapping[str, str], given: Candidate, context: Context) -> None:
    for knob, values in context.options.pins.items():
        if knob in fixed and given[knob] not in values:
            cause, _, hint = str(fixed[knob]).partition("; ")
            raise UsageError(f"cannot set {knob}: {cause}", f"{hint}.")


def _for_reuse(facts: Facts | None, own: Facts) -> Facts | None:
    if facts is None:
        return None
    return dataclasses.replace(facts.without_lengths(), sources=own.sources)


def _write_out(context: Context, vetted: V, result: Result) -> tuple[V, RenderedJob]:
    """The stored knobs, applied to today's files."""
    assert result.facts and result.as_given
    job, folder, secrets = context.job, context.folder, context.secrets
    problem, candidate = context.problem(result.facts, result.as_given.candidate), build(Candidate, vetted.knobs)
    local_ranks_differ = any(member.hello["local_rank"] != job.rendezvous.local_rank for member in context.team.members)
    anywhere = job.rendezvous.anywhere(local_ranks_differ)
    written = folder.place_config(
        lambda home: job.write(candidate, problem, home, None, vetted.memory_fraction, anywhere)
    )
    if vetted is result:
        path, title = folder.run_script, "The job with the settings that autofit vetted. It does not need autofit."
        folder.proposal_script.unlink(missing_ok=True)
        state = folder.read_state()
        state.written_for |= {str(output): dict(candidate) for output in context.outputs(result.facts)}
        folder.write_state(state)
    else:
        path, title = folder.proposal_script, "A proposal: it fits, but it changes the training. See result.json."
    write_whole(path, run_script.render(written, job.environment, folder.path, secrets, title, context.tasks), 0o777)
    variables = run_script.variables(written, job.environment)
    command = [run_script.shown(word, secrets) for word in written.command]
    env = {name: run_script.shown(value, secrets) for name, value in variables.items()}
    return dataclasses.replace(vetted, command=command, env=env), written
