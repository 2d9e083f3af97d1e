"""Gets a result from trials: by confirming a stored winner again, or else by a search."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from autofit.core.result import Result, Status
from autofit.hardware import slurm
from autofit.report import notes, progress
from autofit.search.search import search
from autofit.store import fingerprint
from autofit.tuning import check, conclusion, warm_start
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.history import TrialHistory
from autofit.tuning.launches import Launches
from autofit.tuning.prior import Priors
from autofit.tuning.reconfirm import reconfirm
from autofit.tuning.reuse import Match


def measure(context: Context, match: Match | None, retunes: bool) -> Result:
    job = context.job
    context.folder.withdraw_result()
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
    context.archive.drop(parts)
    return replace(
        result,
        fingerprint=parts,
        steering=context.options.steering(),
        reads=launches.reads.name,
        schedule=fingerprint.schedule(job, result.facts),
        sandbox=sandbox,
    )


def _search(context: Context, budget: Budget, launches: Launches, retunes: bool) -> Result:
    folder = context.folder
    state = folder.read_state()
    if retunes:
        state.retuned_by = slurm.job_id(context.job.environment)
        if not state.retuning:
            state.first_trial = folder.next_number()
            state.retuning = True
    folder.write_state(state)
    history = TrialHistory(context, launches, state.first_trial)
    progress.search_begins(str(folder), context.node_count, budget.seconds, len(history.all))
    if cost := budget.cost(context.gpu_count):
        progress.say(cost)
    own = history.all[0] if history.all else history.run_as_given()
    result = conclusion.without_search(history.problem(), own)
    if result is None:
        check.pins(history.problem())
        with contextlib.ExitStack() as exits:
            priors = Priors(context, exits)
            answer = search(
                lambda: (history.problem(), history.all),
                history.run,
                lambda: budget.is_short(history.all),
                lambda problem, layouts: priors.prior(problem, history.model_config(), layouts),
                lambda problem: [] if retunes else warm_start.find(folder, problem, history.all),
            )
        result = conclusion.conclude(answer, history.problem(), history.all)
        if answer.not_worth_more:
            result = replace(result, too_short_at=fingerprint.length(context.job))
    state.retuning = False
    folder.write_state(state)
    assert result.facts
    return replace(result, facts=replace(result.facts.without_lengths(), sources=own.facts.sources))
