"""The page for a result, from its trials."""

from __future__ import annotations

from collections.abc import Sequence

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.result import CHECKS, Result, Status
from autofit.core.trial import Outcome, Purpose, Trial, Verdict, outcomes_of
from autofit.core.units import size
from autofit.predict.prior import Prior
from autofit.probe import events
from autofit.report import charts, phrases, summary
from autofit.report.page import Other, Page

_TONES = {Status.VETTED: "good", Status.JOB_FAILED: "bad"}
_TIE = 0.03
_NOT_TRIED = "any other config was pinned out, or its predicted gain was not worth a launch in the time that there was"


def shown_trial(result: Result, trials: Sequence[Trial]) -> Trial | None:
    """The launch whose memory the page shows: the confirmation, or else the last."""
    for trial in reversed(trials):
        if result.config is None or trial.number == result.config.confirmed_in_trial:
            return trial
    return None


def memory_parts(outcome: Outcome, problem: Problem) -> dict[str, float]:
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


def _name(candidate: Candidate, given: Candidate) -> str:
    return phrases.with_remarks(phrases.config(candidate, given), {"as given": candidate == given})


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


def _timeline(of_trial: Sequence[events.Event], limit_bytes: int | None) -> charts.Chart | None:
    """The first rank's memory, from when it had its device."""
    rank = min((event.rank for event in of_trial if isinstance(event, events.Memory)), default=None)
    own = [event for event in of_trial if isinstance(event, events.ProbeEvent) and event.rank == rank]
    began = min((event.time for event in own if isinstance(event, events.Device)), default=None)
    if not began:
        return None
    spans: list[charts.Span] = []
    for peak in (event for event in own if isinstance(event, events.Memory)):
        start = spans[-1].end if spans else 0.0
        spans.append(charts.Span(peak.phase, start, peak.time - began, peak.held_bytes))
    samples = (sample for event in own if isinstance(event, (events.Memory, events.Beat)) for sample in event.curve)
    return charts.memory_over_time(spans, sorted((time - began, held) for time, held in samples), limit_bytes)


def page(
    result: Result,
    trials: Sequence[Trial],
    of_shown_trial: Sequence[events.Event],
    *,
    job: str,
    folder: str,
    changes: dict[str, list[str]],
    parts: dict[str, float],
) -> Page:
    given = result.as_given.candidate if result.as_given else Candidate()
    chosen = result.config.candidate if result.config else given
    outcomes = _outcomes(trials)
    winners = (own for own in outcomes if own.candidate.replace(accumulation=chosen.accumulation) == chosen)
    winner = next(winners, None) if result.config else None
    limit_bytes = result.facts.device.capacity_bytes if result.facts and result.facts.device else None
    points = []
    others = []
    for outcome in outcomes:
        name = _name(outcome.candidate, given)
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
        parts=parts,
        timeline=_timeline(of_shown_trial, limit_bytes),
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
