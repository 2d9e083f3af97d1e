"""Short phrases for configs, speeds and verdicts, which all that the user reads has in common."""

from autofit.core.candidate import Candidate, Values
from autofit.core.trial import Outcome, Speed, Verdict
from autofit.core.units import size

Row = tuple[str, str]  # a label and its text
_VERDICTS = {
    Verdict.FITS: "fits",
    Verdict.OVER_LIMIT: "over the limit",
    Verdict.DEVICE_OOM: "out of device memory",
    Verdict.TOO_TIGHT: "too tight",
    Verdict.HOST_OOM: "out of host memory",
    Verdict.HANG: "hung",
    Verdict.DISK_FULL: "disk full",
    Verdict.NOT_APPLIED: "not applied",
    Verdict.TRAINS_DIFFERENTLY: "trains differently",
    Verdict.BAD_SAVE: "saves a broken model",
    Verdict.CRASHED: "crashed",
    Verdict.OUTSIDE_FAULT: "failed for a cause outside the config",
    Verdict.CUT_SHORT: "cut short",
}
ADOPTED = "the job's own settings have taken on the tuned "  # begins a note
PHASES = {"load": "while loading", "eval": "in evaluation", "save": "while saving"}
_IN_SPLIT = ("micro_batch", "accumulation", "checkpointing")


def joined(*parts: str, by: str = ", ") -> str:
    """Leaves out the empty ones."""
    return by.join(part for part in parts if part)


def counted(count: int | None, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{ending}"


def with_remarks(text: str, remarks: dict[str, bool]) -> str:
    """Adds those that hold, in brackets."""
    shown = ", ".join(remark for remark, holds in remarks.items() if holds)
    return f"{text} ({shown})" if shown else text


def config(candidate: Candidate, given: Candidate) -> str:
    return joined(split(candidate), layout(candidate, given))


def layout(candidate: Candidate, given: Candidate) -> str:
    """What a launch has other than the split and checkpointing, where that is not the job's own or the plain value."""
    shown = candidate.changes_from(given)
    shown |= {knob: candidate[knob] for knob in ("sharding", "offload") if candidate[knob] != "none"}
    return ", ".join(f"{knob} {value}" for knob, value in shown.items() if knob not in _IN_SPLIT)


def split(candidate: Candidate) -> str:
    return f"{candidate.micro_batch} × {candidate.accumulation}, checkpointing {candidate.checkpointing}"


def knob_changes(knobs: Values, given: Values) -> str:
    """As --pin takes them."""
    return " ".join(f"{knob}={value}" for knob, value in knobs.items() if value != given[knob]) or "as given"


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{share:.{int(share < 0.1)}%}"


def gpu_hours(hours: float) -> str:
    return "under 0.01" if hours < 0.01 else rate(hours)


def spread(uncertainty: float | None) -> str:
    """One timed step has no spread, which is not the same as no error."""
    return f"± {uncertainty:.1%}" if uncertainty else "(one step)"


def speed(measured: Speed | None, unit: str = " samples/s") -> str:
    return f"{rate(measured.samples_per_second)}{unit} {spread(measured.uncertainty)}" if measured else ""


def verdict(outcome: Outcome) -> str:
    if outcome.verdict is Verdict.FITS:
        return "fits"
    where = PHASES.get(outcome.phase, "") if outcome.verdict.lacks_memory or outcome.verdict.is_breakdown else ""
    return f"{joined(_VERDICTS[outcome.verdict], where, by=' ')}: {outcome.reason}"


def measured(outcome: Outcome) -> str:
    if outcome.verdict is not Verdict.FITS or outcome.memory is None:
        return verdict(outcome)
    return joined(f"fits in {size(outcome.memory.device_bytes)}", speed(outcome.speed))
