"""A job whose own files have taken on the tuned values, all or some. The stored result holds for it too."""

import contextlib
from dataclasses import replace

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.result import Result
from autofit.core.trial import Outcome, Verdict
from autofit.job.job import Job
from autofit.report.phrases import ADOPTED
from autofit.store import file_names, fingerprint
from autofit.tuning.context import Context

_UNTRIED = "it has only some of the tuned values, and was not tried so"


def render(context: Context, result: Result, given: Candidate, candidate: Candidate, cap: float | None) -> RenderedJob:
    """Today's job with `candidate`, if `given` is what it has now. Nothing is written."""
    assert result.facts
    problem = context.problem(result.facts, given)
    return context.job.write(candidate, problem, context.folder.path / ".unwritten", None, cap)


def settings_with(context: Context, result: Result, given: Candidate) -> fingerprint.Parts:
    """The fingerprint of the settings that would run. Empty if they cannot be read as a job."""
    with contextlib.suppress(UsageError, OutOfScopeError):
        rendered = render(context, result, given, result.candidate, result.memory_fraction)
        assert rendered.folder
        texts = {rendered.folder / name: text for name, text in rendered.files.items()}
        return fingerprint.of_settings(Job(rendered.command, rendered.environment, context.job.mapped, texts=texts))
    return {}


def rebased(context: Context, stored: Result) -> Result | None:
    """The result as if today's job had been the one given. None unless what would run is just what was vetted."""
    assert stored.as_given and stored.facts
    winner = stored.candidate
    before = stored.as_given.candidate

    def settings(given: Candidate) -> fingerprint.Parts:
        return file_names.values_by_role(settings_with(context, stored, given))

    # A knob has been taken on if writing it changes nothing.
    untouched = settings(winner)
    tuned = winner.changes_from(before)
    taken = {
        knob: value for knob, value in tuned.items() if settings(winner.replace(**{knob: before[knob]})) == untouched
    }
    given = before.replace(**taken)
    if settings(given) != file_names.values_by_role(stored.adopted):
        return None
    # A tuned micro-batch without its accumulation is another training.
    problem = context.problem(stored.facts, given)
    if problem.global_batch != problem.topology.batch_of(winner):
        return None
    if not taken:
        return stored
    as_given = Outcome(candidate=given, verdict=Verdict.FITS, window=given.accumulation)
    if len(taken) < len(tuned):
        as_given = replace(as_given, verdict=Verdict.CUT_SHORT, reason=_UNTRIED)
    costs = dict(zip(stored.changes_training, stored.costs, strict=False))
    still_changed = [knob for knob in stored.changes_training if knob not in taken]
    return replace(
        stored,
        as_given=as_given,
        speedup=None,
        changes_training=still_changed,
        costs=[costs[knob] for knob in still_changed if knob in costs],
        notes=[*stored.notes, ADOPTED + ", ".join(taken)],
        facts=replace(stored.facts, knobs={knob: taken.get(knob, own) for knob, own in stored.facts.knobs.items()}),
    )
