"""The page for a result, from its trials."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autofit.core.candidate import Candidate
from autofit.core.result import CHECKS, Result, Status, Vetted
from autofit.core.serial import build
from autofit.core.trial import Outcome, Purpose, Trial, Verdict
from autofit.core.units import size
from autofit.probe.events import Record
from autofit.report import charts, summary, words
from autofit.report.page import Other, Page

_TONES = {Status.VETTED: "good", Status.JOB_FAILED: "bad"}
_TIE = 0.03
_IN_SECTIONS = ("checked", "not checked", "left out", "fixed")


def shown(result: Result) -> Vetted | None:
    return result if result.status is Status.VETTED else next(iter(result.proposals), None)


def _outcomes(trials: Sequence[Trial]) -> list[Outcome]:
    """One for each config: the one that ranked it, unless it failed later."""
    found: dict[Candidate, Outcome] = {}
    for trial in sorted(trials, key=lambda trial: trial.request.purpose is not Purpose.SWEEP):
        for outcome in trial.outcomes if trial.request.purpose is not Purpose.REFERENCE else ():
            if outcome.candidate not in found or outcome.verdict not in (Verdict.FITS, Verdict.CUT_SHORT):
                found[outcome.candidate] = outcome
    return sorted(found.values(), key=lambda outcome: -_rate(outcome))


def _rate(outcome: Outcome) -> float:
    return outcome.speed.samples_per_second if outcome.speed and outcome.verdict is Verdict.FITS else 0.0


def _name(candidate: Candidate, given: Candidate) -> str:
    return ", ".join(filter(None, [words.split(candidate), words.layout(candidate, given)])) + " (as given)" * (
        candidate == given
    )


def _why(outcome: Outcome, winner: Outcome | None, result: Result) -> str:
    own, pins = outcome.candidate, result.steering.get("pins", {})
    if outcome.verdict is not Verdict.FITS:
        return words.verdict(outcome)
    if outcome.memory and outcome.memory.exceeds(result.steering.get("headroom", 0)):
        return "it leaves too little headroom"
    if barred := [knob for knob, values in pins.items() if own[knob] not in values]:
        return f"its {barred[0]} is not one that --pin gives"
    if winner is None or not (_rate(outcome) and _rate(winner)):
        return "it was not confirmed"
    if own.cutoff != winner.candidate.cutoff:
        return "its cutoff is shorter"
    if own.replace(allocator=winner.candidate.allocator, eval_batch=winner.candidate.eval_batch) == winner.candidate:
        return "the same, before its allocator or evaluation batch was made safe"
    behind = 1 - _rate(outcome) / _rate(winner)
    if behind < -_TIE:
        return "faster in one trial, but it changes the training, is left out below, or its gain is within the noise"
    return f"{behind:.0%} slower" if behind >= 0.005 else "a tie"


def _timeline(records: Sequence[Record], limit: int | None) -> charts.Chart | None:
    first = min((record["rank"] for record in records if record["kind"] == "memory"), default=None)
    own = [record for record in records if record["rank"] == first]
    began = start = min((record["time"] for record in own if record["kind"] == "device"), default=0.0)
    spans = []
    for record in (record for record in own if record["kind"] == "memory"):
        spans.append(charts.Span(record["phase"], start - began, record["time"] - began, record["held_bytes"]))
        start = record["time"]
    curve = sorted((time - began, held) for record in own for time, held in record.get("curve", ()))
    return charts.memory_over_time(spans, curve, limit) if spans and began else None


def _points(
    outcomes: list[Outcome], winner: Outcome | None, given: Candidate, limit: int | None
) -> Iterator[charts.Point]:
    for outcome in outcomes:
        ran_out = outcome.verdict is Verdict.DEVICE_OOM
        if memory := limit if ran_out else outcome.memory and outcome.memory.device_bytes:
            kind = "fits" if outcome.verdict is Verdict.FITS else "fails"
            kind = "chosen" if outcome is winner else "given" if outcome.candidate == given else kind
            label = f"{_name(outcome.candidate, given)}: {words.measured(outcome)}"
            yield charts.Point(memory, _rate(outcome), kind, label)


def page(
    result: Result,
    trials: Sequence[Trial],
    records: Sequence[Record],
    *,
    job: str,
    folder: str,
    changes: dict[str, list[str]],
    parts: dict[str, float],
) -> Page:
    """`records` are those of the launch whose memory is shown over time."""
    vetted, outcomes, rows = shown(result), _outcomes(trials), list(summary.rows(result, folder, in_full=True))
    given = result.as_given.candidate if result.as_given else Candidate(micro_batch=1, accumulation=1)
    chosen = build(Candidate, vetted.knobs) if vetted else None
    winner = next(
        (o for o in outcomes if chosen and o.candidate.replace(accumulation=chosen.accumulation) == chosen), None
    )
    limit = result.facts.device.capacity_bytes if result.facts and result.facts.device else None
    points = list(_points(outcomes, winner, given, limit))
    data = next((t.facts.data for t in trials if t.facts.data and t.request.launched.cutoff == given.cutoff), None)
    others = [
        Other(
            config=_name(o.candidate, given),
            memory=size(o.memory.device_bytes) if o.memory and o.verdict is not Verdict.DEVICE_OOM else "",
            speed=f"{words.rate(_rate(o))} {words.spread(o.speed.uncertainty)}" if o.speed and _rate(o) else "",
            why=_why(o, winner, result),
        )
        for o in outcomes
        if o is not winner and result.status is not Status.JOB_FAILED
    ]
    untried = [
        (
            "not tried",
            "any other config was pinned out, or its predicted gain was not worth a launch in the time that there was",
        )
    ] * (vetted is not None)
    return Page(
        tone=_TONES.get(result.status, "warn"),
        headline=summary.headline(result),
        job=job,
        basis="measured",
        rows=[row for row in rows if row[0] not in _IN_SECTIONS],
        hints=summary.hints(result),
        error=result.error,
        changes=changes,
        trials=charts.speed_against_memory(points, limit, result.steering.get("headroom", 0))
        if any(p.speed for p in points)
        else None,
        parts=parts,
        timeline=_timeline(records, limit),
        lengths=charts.lengths(data.lengths, (chosen or given).cutoff) if data and data.lengths else None,
        others=others,
        left_out=[*(row for row in rows if row[0] in _IN_SECTIONS[2:]), *untried],
        checks=[
            (
                check.replace("_", " "),
                check in (vetted or result).checked,
                (vetted or result).unchecked.get(check, "nothing was confirmed"),
            )
            for check in CHECKS
        ],
    )
