"""The page for a result, from its trials."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.result import CHECKS, Result, Status
from autofit.core.trial import Outcome, Purpose, Trial, Verdict, outcomes_of
from autofit.core.units import size
from autofit.predict.prior import Prior
from autofit.report import charts, phrases, summary
from autofit.report.page import Other, Page
from autofit.run.trial import RECORDS
from autofit.run.trial.records import EventReader

_TONES = {Status.VETTED: "good", Status.JOB_FAILED: "bad"}
_TIE = 0.03
_NOT_TRIED = "any other config was pinned out, or its predicted gain was not worth a launch in the time that there was"


def _memory_parts(outcome: Outcome, problem: Problem) -> dict[str, float]:
    """A trial measures only the sum of the tensors, so the cost model splits it."""
    memory = outcome.memory
    assert memory
    prior = Prior(problem)
    resident = min(prior.resident_bytes(outcome.candidate), memory.allocated_bytes)
    gradients = min(prior.gradient_bytes(outcome.candidate), memory.allocated_bytes - resident)
    parts = {
        "weights and optimizer state (predicted)": resident,
        "gradients (predicted)": gradients,
        "activations and temporaries (the rest of the measured tensors)": memory.allocated_bytes - resident - gradients,
        "the allocator's cache (measured)": memory.device_bytes - memory.context_bytes - memory.allocated_bytes,
        "the CUDA context (measured)": memory.context_bytes,
    }
    return {name: amount for name, amount in parts.items() if amount > memory.device_bytes / 1000}


def _outcomes(trials: Sequence[Trial]) -> list[Outcome]:
    """One for each config, fastest first: the one that ranked it, unless it failed later."""
    found: dict[Candidate, Outcome] = {}
    sweeps_first = sorted(trials, key=lambda trial: trial.request.purpose is not Purpose.SWEEP)
    for outcome in outcomes_of(trial for trial in sweeps_first if trial.request.purpose is not Purpose.REFERENCE):
        if outcome.candidate not in found or outcome.verdict not in (Verdict.FITS, Verdict.CUT_SHORT):
            found[outcome.candidate] = outcome
    return sorted(found.values(), key=lambda outcome: -_rate(outcome))


def _rate(outcome: Outcome) -> float:
    return outcome.speed.samples_per_second if outcome.speed and outcome.verdict is Verdict.FITS else 0.0


def _why_lost(outcome: Outcome, winner: Outcome | None, result: Result) -> str:
    if outcome.verdict is not Verdict.FITS:
        return phrases.verdict(outcome)
    if outcome.memory and outcome.memory.exceeds(result.steering.get("headroom", 0)):
        return "it leaves too little headroom"
    for knob, values in result.steering.get("pins", {}).items():
        if outcome.candidate[knob] not in values:
            return f"its {knob} is not one that --pin gives"
    if winner is None or not (_rate(outcome) and _rate(winner)):
        return "it was not confirmed"
    if outcome.candidate.cutoff != winner.candidate.cutoff:
        return "its cutoff is shorter"
    if outcome.is_twin_of(winner):
        return "the same, before its allocator or evaluation batch was made safe"
    behind = 1 - _rate(outcome) / _rate(winner)
    if behind < -_TIE:
        return "faster in one trial, but it changes the training, is left out below, or its gain is within the noise"
    return f"{behind:.0%} slower" if behind >= 0.005 else "a tie"


def page(
    result: Result,
    trials: Sequence[Trial],
    trial_folder: Callable[[int], Path],
    problem: Problem | None,
    job: str,
    folder: str,
    changes: dict[str, list[str]],
) -> Page:
    """The memory that it shows is the confirmation's, or else the last trial's. Only a config has a `problem`."""
    given = result.as_given.candidate if result.as_given else Candidate()
    chosen = result.config.candidate if result.config else given
    outcomes = _outcomes(trials)
    winners = (own for own in outcomes if own.candidate.replace(accumulation=chosen.accumulation) == chosen)
    winner = next(winners, None) if result.config else None
    limit_bytes = result.facts.device.capacity_bytes if result.facts and result.facts.device else None
    points = []
    others = []
    for outcome in outcomes:
        name = phrases.with_remarks(phrases.config(outcome.candidate, given), {"as given": outcome.candidate == given})
        ran_out = outcome.verdict is Verdict.DEVICE_OOM
        peak_bytes = outcome.memory.device_bytes if outcome.memory else None
        if at_bytes := limit_bytes if ran_out else peak_bytes:
            kind = _kind(outcome, winner, given)
            points.append(charts.Point(at_bytes, _rate(outcome), kind, f"{name}: {phrases.measured(outcome)}"))
        if outcome is not winner and result.status is not Status.JOB_FAILED:
            memory = "" if ran_out or peak_bytes is None else size(peak_bytes)
            speed = phrases.speed(outcome.speed, unit="") if _rate(outcome) else ""
            others.append(Other(name, memory, speed, _why_lost(outcome, winner, result)))
    left_out = list(summary.left_out(result, in_full=True))
    if result.config:
        left_out.append(("not tried", _NOT_TRIED))
    uncut = (trial.facts.data for trial in trials if trial.facts.data and trial.request.launched.cutoff == given.cutoff)
    data = next(uncut, None)
    config = result.config or result
    shown = next((trial for trial in reversed(trials) if config.confirmed_in_trial in (None, trial.number)), None)
    timeline = None
    if shown:
        with contextlib.suppress(OSError):
            seen = EventReader(str(trial_folder(shown.number) / RECORDS)).new()
            timeline = charts.memory_over_time(seen, limit_bytes)
    return Page(
        tone=_TONES.get(result.status, "warn"),
        headline=summary.headline(result),
        job=job,
        basis="measured",
        rows=[*summary.findings(result, with_checks=False), *summary.of_tuning(result, folder)],
        hints=summary.hints(result),
        error=result.error,
        changes=changes,
        trials=charts.speed_against_memory(points, limit_bytes, result.steering.get("headroom", 0)),
        parts=_memory_parts(shown.outcomes[0], problem) if shown and shown.outcomes and problem else {},
        timeline=timeline,
        lengths=charts.lengths(data.lengths, chosen.cutoff) if data and data.lengths else None,
        others=others,
        left_out=left_out,
        checks=[(name, name in config.checked, config.unchecked.get(name, "nothing was confirmed")) for name in CHECKS],
    )


def _kind(outcome: Outcome, winner: Outcome | None, given: Candidate) -> str:
    if outcome is winner:
        return "chosen"
    if outcome.candidate == given:
        return "given"
    return "fits" if outcome.verdict is Verdict.FITS else "fails"
