"""Gets a result from trials: by confirming a stored winner again, or else by a search."""

import contextlib
from dataclasses import replace

from autofit.core.errors import UsageError
from autofit.core.problem import Problem
from autofit.core.result import Result, Status, now
from autofit.core.trial import Purpose, Trial, Verdict
from autofit.hardware import slurm
from autofit.knobs import deals_otherwise
from autofit.knobs.padding import rebalances
from autofit.report import notes, progress
from autofit.search.search import search
from autofit.store import fingerprint
from autofit.tuning import conclusion, warm_start
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches
from autofit.tuning.prior import Priors
from autofit.tuning.reconfirm import reconfirm
from autofit.tuning.reuse import Match

_SAY_NOTHING = (Verdict.CUT_SHORT, Verdict.OUTSIDE_FAULT)


def measure(context: Context, match: Match | None, retunes: bool) -> Result:
    job = context.job
    budget = Budget(context.options.time_budget_seconds, job.environment)
    launches = Launches(context, budget)
    with contextlib.closing(launches.sandboxing):
        reconfirmed = reconfirm(context, match, launches) if match else None
        result = reconfirmed or _search(context, budget, launches, retunes)
        sandbox = launches.sandboxing.facts
    variables = launches.reads.variables_beside_settings(job)
    if variables and result.status is Status.VETTED:
        result = replace(result, notes=[*result.notes, notes.unstored_variables(variables)])
    parts = context.fingerprint(result.facts.sources if result.facts else ())
    return replace(
        result,
        fingerprint=parts,
        steering=context.options.steering(),
        reads=launches.reads.name,
        schedule=fingerprint.schedule(job, result.facts),
        order=fingerprint.order(job, result.facts.topology.ranks if result.facts else 1),
        sandbox=sandbox,
        tuned_at=now(),
        adopted={},
        edits=None,
    )


def _search(context: Context, budget: Budget, launches: Launches, retunes: bool) -> Result:
    folder = context.folder
    state = folder.read_state()
    if retunes:
        state.retuned_by = slurm.job_id(context.job.environment)
        if not state.retuning:
            state.first_trial = folder.next_number()
            state.retuning = True
            state.late_failures = []
    folder.write_state(state)
    launches.trials = _stored_trials(context, launches, state.first_trial)
    trials = launches.trials  # it grows with each launch
    progress.search_begins(str(folder), context.node_count, budget.seconds, len(trials))
    if cost := budget.cost(context.gpu_count):
        progress.say(cost)
    if not trials:
        launches.run_as_given()
    job = context.job_of(context.fingerprint(trials[0].facts.sources))
    launches.late_failures = tuple(stored.failure for stored in state.late_failures if stored.job == job)
    result = conclusion.without_search(launches.problem(), trials[0])
    if result is None:
        _check_pins(launches.problem())
        with contextlib.ExitStack() as exits:
            priors = Priors(context, exits)
            answer = search(
                lambda: (launches.problem(), trials),
                lambda request: launches.run(request, launches.problem()),
                lambda: budget.is_short(trials),
                lambda problem, layouts: priors.prior(problem, folder.first_model_config(trials), layouts),
                lambda problem: [] if retunes else warm_start.find(folder, problem, trials),
            )
        result = conclusion.conclude(answer, launches.problem(), trials)
        if launches.late_failures:
            result = notes.with_late_failure(result, launches.late_failures[-1].candidate, launches.problem().given)
        if answer.not_worth_more:
            result = replace(result, too_short_at=fingerprint.length(context.job))
    state.retuning = False
    folder.write_state(state)
    assert result.facts
    return replace(result, facts=replace(result.facts.without_lengths(), sources=trials[0].facts.sources))


def _stored_trials(context: Context, launches: Launches, first: int) -> list[Trial]:
    """Those of today's job. One that broke down is tried anew: the user may have mended what no fingerprint shows."""
    stored = context.folder.read_trials(first)
    for own in reversed([trial for trial in stored if trial.request.purpose is Purpose.AS_GIVEN]):
        if not own.outcomes or own.outcomes[0].verdict.is_breakdown or own.outcomes[0].verdict in _SAY_NOTHING:
            continue
        if own.fingerprint != fingerprint.identity(context.fingerprint(own.facts.sources)):
            continue
        today = context.job.given(own.facts)
        if any(value is not None and knob not in own.request.launched for knob, value in today.items()):
            continue  # it was stored before that knob existed, so its value in these trials is not known
        has_rebalanced = any(rebalances(trial.request.launched, own.request.launched) for trial in stored)
        if has_rebalanced and own.order != fingerprint.order(context.job, own.facts.topology.ranks):
            continue
        reads = context.archive.read_reads(own.reads)
        if reads and not context.changes_in(reads):
            launches.reads = reads
            return [trial for trial in stored if trial.reads == own.reads and _still_holds(trial, own, context)]
    return []


def _still_holds(trial: Trial, own: Trial, context: Context) -> bool:
    """A new split was confirmed for one length and warm-up. Its memory and speed hold for any."""
    if trial.request.purpose is not Purpose.CONFIRM or not deals_otherwise(
        trial.request.launched, own.request.launched
    ):
        return True
    return trial.schedule == fingerprint.schedule(context.job, trial.facts)


def _check_pins(problem: Problem) -> None:
    """Only the first trial shows which knobs the job has no setting for."""
    for knob, values in problem.options.pins.items():
        obstacle = problem.constraints.fixed.get(knob)
        if obstacle and problem.given[knob] not in values:
            raise UsageError(f"cannot set {knob}: {obstacle.cause}", f"{obstacle.next_step}.")
