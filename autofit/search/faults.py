"""Failures that the config cannot have caused. They say nothing about it, so it is tried again."""

from __future__ import annotations

from collections.abc import Sequence

from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Trial, Verdict


def _has_run_before(trial: Trial, earlier: Sequence[Trial]) -> bool:
    """Whether a launch from written files has already loaded with the same settings, but for the accumulation."""
    launched = trial.request.launched
    if trial.request.window != trial.request.candidates[0].accumulation:
        return False  # a script may refuse a sweep's shortened update

    def is_same(candidate: Candidate) -> bool:
        return candidate.replace(accumulation=launched.accumulation) == launched

    return any(o.verdict is Verdict.FITS and is_same(o.candidate) for other in earlier[1:] for o in other.outcomes)


def outside_fault(trials: Sequence[Trial], index: int) -> Outcome | None:
    """The failure that ended this trial, if it was the machine's or the launcher's."""
    trial = trials[index]
    for outcome in trial.outcomes:
        if outcome.verdict is Verdict.OUTSIDE_FAULT:
            return outcome
        if outcome.verdict.is_breakdown and outcome.phase == "load" and _has_run_before(trial, trials[:index]):
            return outcome
    return None


def without_outside_faults(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for index, trial in enumerate(trials) if outside_fault(trials, index) is None]
