"""The flow of a tuning: check the input, reuse a result or measure one, and write it out."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autofit.core.result import Result, Status
from autofit.report.progress import say
from autofit.store import archive
from autofit.tuning import check, requeue, reuse, write_out
from autofit.tuning.context import Context


@dataclass(frozen=True)
class Tuned:
    """A tuning's result, and what `launch` may do with it."""

    result: Result
    reused: bool
    runs_as_given: bool  # it is not vetted, and nothing is known against the job as it is


def tune(context: Context) -> Tuned:
    """Leaves the folder locked, so that a hand-over can claim its files first."""
    check.before_trials(context)
    folder = context.folder
    folder.lock(on_wait=lambda: say(f"waiting for another autofit that is using {folder}"))
    retunes = context.options.retune and not requeue.has_retuned(context)
    found = requeue.begun_with(context)
    stored = match = None
    if found is None and not retunes:
        stored = folder.read_result()
        match = reuse.best_match(context, stored)
    if match and match.reads and not match.changes:
        found = match.result
        if found is not stored:
            context.archive.keep(stored)
            context.archive.write_reads(match.reads)  # they may be another folder's
    is_reused = found is not None
    if found is None:
        from autofit.tuning.measure import measure  # it imports the search

        context.archive.keep(stored)
        found = measure(context, match, retunes)

    result, rendered = write_out.config_and_script(context, found)
    if found.seal or not is_reused:  # a result that a requeued job began with may have none
        result = replace(result, seal=archive.seal(result))
    folder.write_result(result)
    if result != stored or not folder.report.exists():
        try:
            write_out.report(context, result, rendered)
        except Exception as error:  # no page is worth losing the training for
            say(f"warning: report.html could not be written: {type(error).__name__}: {error}")
    return Tuned(result, is_reused, _runs_as_given(context, result))


def _runs_as_given(context: Context, result: Result) -> bool:
    if result.status not in (Status.UNVETTED, Status.OUT_OF_TIME):
        return False
    if result.as_given is None or result.facts is None:
        return True
    given = result.as_given.candidate
    resumed = context.resumed(result.facts, given)
    return not result.as_given.verdict.lacks_memory and (resumed is None or resumed.sharding == given.sharding)
