"""The closing summary, which `autofit show` prints again."""

import shlex
from collections.abc import Iterator

from autofit.core.result import LeftOut, Result, Status, Vetted
from autofit.core.trial import Verdict
from autofit.core.units import duration, size
from autofit.report import phrases, recoveries
from autofit.report.phrases import Row

_STATUSES = {
    Status.VETTED: "vetted",
    Status.NOTHING_FITS: "nothing allowed fits",
    Status.JOB_FAILED: "the job fails as given",
    Status.OUT_OF_TIME: "out of time",
    Status.UNVETTED: "this job cannot be tuned",
}


def _figures(config: Vetted, result: Result) -> Iterator[Row]:
    assert result.as_given
    given = result.as_given.candidate
    changes = [f"{knob} {given[knob]} → {value}" for knob, value in config.candidate.changes_from(given).items()]
    is_adopted = any(note.startswith(phrases.ADOPTED) for note in config.notes)
    why_none = "the job has the tuned values" if is_adopted else "no config was clearly faster than the job as given"
    yield "changed", ", ".join(changes) or f"nothing: {why_none}"
    ranks = phrases.counted(result.world_size, f"{result.device} rank")
    nodes = f" of {result.nodes} nodes" if result.nodes > 1 else ""
    yield "global batch", f"{result.global_batch} on {ranks}{nodes}"
    yield from (("cost", cost) for cost in config.costs)
    if config.samples_per_second:
        samples = f"{phrases.rate(config.samples_per_second)} samples/s {phrases.spread(config.speed_uncertainty)}"
        tokens = f", {phrases.rate(config.tokens_per_second)} tokens/s" if config.tokens_per_second else ""
        yield "speed", f"{samples}{tokens} (measured)"
    if config.mfu:
        method = "the model's arithmetic without recomputation or padding, over the dense peak at the job's precision"
        yield "MFU", f"{phrases.percent(config.mfu)} (from the measured speed: {method})"
    if config.data_wait_share is not None:
        share = phrases.percent(config.data_wait_share)
        yield "data wait", f"{share} of the time (measured: the device was idle while the loader fetched a batch)"
    if result.as_given.verdict is not Verdict.FITS:
        yield "as given", phrases.verdict(result.as_given)
    elif config.speedup and config.speedup != 1 and changes:
        label = "gain" if config.speedup > 1 else "cost"
        yield label, f"{config.speedup:.2f} times the speed of the job as given (measured)"
    if config.peak_device_bytes:
        limit = f" of {size(config.device_capacity_bytes)}" if config.device_capacity_bytes else ""
        kind = "on the device" if result.device == "cuda" else "of tensors"
        device = f"{size(config.peak_device_bytes)}{limit} {kind}"
        host = "fullest host" if result.nodes > 1 else "host"
        yield "peak", f"{device}, {size(config.peak_host_bytes or 0)} on the {host} (measured)"
    if config.projected_training_seconds:
        yield "training", f"about {duration(config.projected_training_seconds)} of steps (projected from the speed)"
    if config.projected_gpu_hours:
        gpus = phrases.counted(result.world_size, "GPU")
        yield "GPU-hours", f"{phrases.gpu_hours(config.projected_gpu_hours)} (projected: that time on {gpus})"


def findings(result: Result, with_checks: bool) -> Iterator[Row]:
    """The config with its figures and notes, or else how the job fares as given."""
    if config := result.config:
        yield from _figures(config, result)
        if with_checks:
            yield "checked", ", ".join(config.checked)
            yield from (("not checked", f"{check}: {reason}") for check, reason in config.unchecked.items())
        yield from (("note", note) for note in config.notes)
    elif result.as_given and result.status is not Status.JOB_FAILED:
        yield "as given", phrases.verdict(result.as_given)
    yield from recoveries.rows(result)


def left_out(result: Result, in_full: bool) -> Iterator[Row]:
    """The report has all. The summary has what the user may have expected, or can do something about."""
    for fixed in result.fixed_in_code:
        if in_full or fixed.has_gain:
            freeing = f"to free it, {fixed.change}. Predicted: {fixed.gain}"
            yield "fixed", f"{fixed.knob}, in code at {fixed.where}; {freeing}"
    by_reason: dict[str, dict[str, list[str]]] = {}  # the values, by knob
    for key, reason in result.left_out.items():
        is_shown = in_full or result.notable_left_out is None or key in result.notable_left_out
        if is_shown and not any(key in fixed.left_out for fixed in result.fixed_in_code):
            knob, _, value = key.partition("=")
            by_reason.setdefault(reason, {}).setdefault(knob, []).append(value)
    for reason, by_knob in by_reason.items():
        named = ", ".join(str(LeftOut(knob, "|".join(values))) for knob, values in by_knob.items())
        yield "left out", f"{named}: {reason}"


def of_tuning(result: Result, folder: str) -> Iterator[Row]:
    if result.sandbox:
        yield "sandbox", f"{result.sandbox.tier}; it cannot stop {result.sandbox.cannot_stop}"
    yield "tuning", f"{phrases.counted(result.launches, 'launch', 'es')} in {duration(result.tuning_seconds)}"
    script = "run.sh" if result.status is Status.VETTED else "proposal.sh"
    written = f"{script}, config/, " if result.config else ""
    yield "files", f"{written}result.json and report.html in {folder}"


def headline(result: Result) -> str:
    return phrases.joined(_STATUSES[result.status], result.reason, by=": ")


def hints(result: Result) -> list[str]:
    return [*(f"to accept this, add {shlex.join(proposal.accept)}" for proposal in result.proposals), *result.advice]


def summary(result: Result, folder: str) -> str:
    lines = [headline(result)]
    if result.error:
        lines += ["", result.error.rstrip(), ""]
    rows = [*findings(result, with_checks=True), *left_out(result, in_full=False), *of_tuning(result, folder)]
    lines += [f"  {label:<13}{text}" for label, text in rows]
    return "\n".join(lines + [f"hint: {hint}" for hint in hints(result)])
