"""The closing summary, which `autofit show` prints again."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from autofit.core.problem import NO_GAIN
from autofit.core.result import Result, Status, Vetted
from autofit.core.trial import Verdict
from autofit.core.units import duration, size
from autofit.report import words

Row = tuple[str, str]


def _changes(vetted: Vetted, result: Result) -> list[str]:
    own = dict(result.as_given.candidate) if result.as_given else {}
    return [
        f"{knob} {own.get(knob)} → {value}" for knob, value in (vetted.knobs or {}).items() if value != own.get(knob)
    ]


def _figures(vetted: Vetted, result: Result) -> Iterator[Row]:
    yield (
        "changed",
        ", ".join(_changes(vetted, result)) or "nothing: no config was clearly faster than the job as given",
    )
    ranks = f"{result.world_size} {result.device} rank{'s' * (result.world_size != 1)}"
    yield "global batch", f"{result.global_batch} on {ranks}" + f" of {result.nodes} nodes" * (result.nodes > 1)
    for cost in vetted.costs:
        yield "cost", cost
    if vetted.samples_per_second:
        text = f"{words.rate(vetted.samples_per_second)} samples/s {words.spread(vetted.speed_uncertainty)}"
        tokens = f", {words.rate(vetted.tokens_per_second)} tokens/s" if vetted.tokens_per_second else ""
        yield "speed", f"{text}{tokens} (measured)"
    if result.as_given and result.as_given.verdict is not Verdict.FITS:
        yield "as given", words.verdict(result.as_given)
    elif vetted.speedup and vetted.speedup != 1 and _changes(vetted, result):
        ratio = f"{vetted.speedup:.2f} times the speed of the job as given (measured)"
        yield "gain" if vetted.speedup > 1 else "cost", ratio
    if vetted.peak_device_bytes:
        limit = f" of {size(vetted.device_capacity_bytes)}" if vetted.device_capacity_bytes else ""
        host = f"{size(vetted.peak_host_bytes or 0)} on the {'fullest ' * (result.nodes > 1)}host"
        kind = "on the device" if result.device == "cuda" else "of tensors"
        yield (
            "peak",
            f"{size(vetted.peak_device_bytes)}{limit} {kind}, {host} (measured)",
        )
    if vetted.projected_training_seconds:
        yield "training", f"about {duration(vetted.projected_training_seconds)} of steps (projected from the speed)"
    yield "checked", ", ".join(vetted.checked)
    for check, reason in vetted.unchecked.items():
        yield "not checked", f"{check}: {reason}"
    for note in vetted.notes:
        yield "note", note


def _left_out(result: Result, in_full: bool) -> Iterator[Row]:
    """The report has all. The summary has what the user may have expected, or can do something about."""
    by_reason: dict[str, list[str]] = {}
    for fixed in result.fixed_in_code:
        if in_full or fixed.gain != NO_GAIN:
            freeing = f"to free it, {fixed.change}. Predicted: {fixed.gain}"
            yield "fixed", f"{fixed.knob}, in code at {fixed.where}; {freeing}"
    for what, reason in result.left_out.items():
        is_shown = in_full or result.notable_left_out is None or what in result.notable_left_out
        if is_shown and not any(fixed.change in reason for fixed in result.fixed_in_code):
            by_reason.setdefault(reason, []).append(what)
    for reason, items in by_reason.items():
        by_knob: dict[str, list[str]] = {}
        for item in items:
            knob, _, value = item.partition("=")
            by_knob.setdefault(knob, []).append(value)
        named = ", ".join(f"{knob}={'|'.join(values)}".rstrip("=") for knob, values in by_knob.items())
        yield "left out", f"{named}: {reason}"


def rows(result: Result, folder: str, in_full: bool = False) -> Iterator[Row]:
    if result.status is Status.VETTED:
        yield from _figures(result, result)
    elif result.as_given and not result.proposals and result.status is not Status.JOB_FAILED:
        yield "as given", words.verdict(result.as_given)
    for proposal in result.proposals:
        yield from _figures(proposal, result)
    yield from _left_out(result, in_full)
    if result.sandbox:
        yield "sandbox", f"{result.sandbox.tier}; it cannot stop {result.sandbox.cannot_stop}"
    yield "tuning", f"{result.launches} launch{'es' * (result.launches != 1)} in {duration(result.tuning_seconds)}"
    script = (
        "run.sh, config/, " if result.status is Status.VETTED else "proposal.sh, config/, " * bool(result.proposals)
    )
    yield "files", f"{script}result.json and report.html in {folder}"


def headline(result: Result) -> str:
    status = {
        Status.VETTED: "vetted",
        Status.NOTHING_FITS: "nothing allowed fits",
        Status.JOB_FAILED: "the job fails as given",
        Status.OUT_OF_TIME: "out of time",
        Status.UNVETTED: "this job cannot be tuned",
    }[result.status]
    return f"{status}: {result.reason}" if result.reason else status


def hints(result: Result) -> list[str]:
    return [*(f"to accept this, add {shlex.join(proposal.accept)}" for proposal in result.proposals), *result.advice]


def summary(result: Result, folder: str) -> str:
    lines = [headline(result), *(["", result.error.rstrip(), ""] if result.error else [])]
    lines += [f"  {label:<13}{text}" for label, text in rows(result, folder)]
    return "\n".join(lines + [f"hint: {hint}" for hint in hints(result)])
