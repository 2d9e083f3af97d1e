"""From a log's first real failure, and the job if it is known, to what to change."""

from __future__ import annotations

import dataclasses

from autofit.core.explanation import Cure, Explanation, Figures
from autofit.core.plan import Forecast, Plan
from autofit.core.units import size
from autofit.diagnose import figures, frames
from autofit.diagnose.finding import Finding
from autofit.diagnose.spellings import Cause
from autofit.explain import cures, findings
from autofit.hardware import catalog
from autofit.planning import plan
from autofit.planning.plan_input import PlanInput
from autofit.report.plan import changes, verdict

_SHOWN = 3
_GUESSED = (Cause.KILLED, Cause.ABORTED, Cause.SMALL_SHM, Cause.AFTERMATH, Cause.NO_CUDNN_ENGINE)


def _planned(inputs: PlanInput, kind: str, told: Figures | None, own: dict[str, str]) -> tuple[Plan, Plan]:
    """The plan as it stands, and one for hardware so small that the job fails on it too, as the log says it does."""
    made = plan.plan(inputs)
    if kind == "device_oom" and (not made.as_given.fits or own.keys() & {"stranger", "capped"}):
        return made, made
    if kind == "host_oom":
        smaller = dataclasses.replace(inputs.hardware, host_bytes=int(made.as_given.peak_host_bytes * 0.9))
    else:
        needed = made.as_given.needed_device_bytes
        left = max(needed - max(told.request_bytes if told else 0, needed * plan.ERROR), needed / 2)
        card = dataclasses.replace(inputs.hardware.card, gib=catalog.limited_to(int(left)).gib)
        smaller = dataclasses.replace(inputs.hardware, card=card)
    return made, plan.plan(dataclasses.replace(inputs, hardware=smaller))


def _beside_the_log(made: Plan, kind: str, told: Figures | None) -> str:
    if kind == "host_oom":
        return f"predicted: the job takes {size(made.as_given.peak_host_bytes)} of each host, without its data"
    said = f"predicted: the job {verdict(made)}"
    if told and told.capacity_bytes and abs(told.capacity_bytes / made.device_capacity_bytes - 1) > plan.ERROR:
        return f"{said}; but the card in the log has {size(told.capacity_bytes)}, so check --gpus"
    return (
        said
        + "; the log shows otherwise, so something took memory that its settings do not tell of" * made.as_given.fits
    )


def _predicted_cures(made: Plan, kind: str) -> list[Cure]:
    def needs(option: Forecast) -> int:
        return option.peak_host_bytes if kind == "host_oom" else option.needed_device_bytes

    options = [option for option in made.options if needs(option) < needs(made.as_given)]
    same, other = ([option for option in options if bool(option.changes_training) is harms] for harms in (False, True))
    found = [
        Cure(
            f"{changes(option, made)}, which needs {size(needs(option))}" + " of the host" * (kind == "host_oom"),
            tuple(option.edits),
            changes_training=bool(option.changes_training),
            predicted=True,
        )
        for option in [*same[:_SHOWN], *other]
    ]
    if kind == "device_oom" and not same and (made.fewest_gpus or 0) > made.gpus:
        found.insert(0, Cure(f"use {made.fewest_gpus} GPUs or more", predicted=True))
    return found


def explain(found: Finding | None, inputs: PlanInput | None) -> Explanation:
    if found is None:
        cure = Cure("if the job did fail, its reason went to stderr or to another node's log")
        return Explanation(kind="other", cause=None, summary="this log shows no failure", cures=[cure])
    trace, kind = frames.last_traceback(found.before), found.cause.kind
    phase = "save" if found.cause is Cause.BROKEN_SAVE else frames.phase(trace)
    summary, advice = cures.KNOWN[found.cause]
    told = figures.read(found.message) if kind == "device_oom" else None
    own, tensor, made = findings.readings(told) if told else {}, frames.place(trace), None
    sizes = inputs.predictor.sizes(inputs.given, inputs.hardware) if inputs else None
    if told and (guess := findings.tensor(told, tensor, phase, sizes)):
        tensor, own["tensor"] = guess
    predicted: list[Cure] = []
    if inputs and kind.endswith("oom"):
        made, tighter = _planned(inputs, kind, told, own)
        own["prediction"] = _beside_the_log(made, kind, told)
        predicted = _predicted_cures(tighter, kind) if phase not in ("eval", "save", "resume") else []
    if found.cause in (Cause.DEVICE_OOM, Cause.NO_CUDNN_ENGINE):
        usual = [] if predicted else cures.usual(own, phase, tensor, trace)
        advice = (*cures.first_aid(own, phase, tensor), *usual, *advice)
    if found.is_mention:
        own["mention"] = "no traceback goes with this line, so it may only be a remark"
    if found.went_on:
        own["went_on"] = "the job made progress after this, and no later cause is named"
    return Explanation(
        kind=kind,
        cause=found.cause.value,
        summary=summary,
        certain=found.cause not in _GUESSED and not (found.went_on or found.is_mention),
        file=found.file,
        line=found.line[:1000],
        line_number=found.line_number,
        rank=found.rank,
        phase=phase,
        step=found.step,
        figures=told,
        readings=own,
        cures=[*advice, *predicted],
        plan=made,
    )
