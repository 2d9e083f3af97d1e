"""From a log's first real failure, and the job if it is known, to what to change."""

import dataclasses

from autofit.core.explanation import Cure, Explanation, Figures
from autofit.core.plan import Forecast, Plan
from autofit.core.units import size
from autofit.diagnose import frames
from autofit.diagnose.error_messages import Cause
from autofit.diagnose.finding import Finding
from autofit.explain import cures, figures
from autofit.hardware import catalog
from autofit.planning.plan import plan
from autofit.planning.plan_input import PlanInput
from autofit.predict.predictor import ERROR
from autofit.report.plan import changes, verdict

_SHOWN = 3
_GUESSED = (Cause.KILLED, Cause.ABORTED, Cause.SMALL_SHM, Cause.AFTERMATH, Cause.NO_CUDNN_ENGINE)


def _planned(inputs: PlanInput, kind: str, oom: Figures | None, readings: dict[str, str]) -> tuple[Plan, Plan]:
    """The plan as it stands, and one for hardware so small that the job fails on it too, as the log says it does."""
    made = plan(inputs)
    if kind == "device_oom" and (not made.as_given.fits or readings.keys() & {"stranger", "capped"}):
        return made, made
    if kind == "host_oom":
        smaller = dataclasses.replace(inputs.hardware, host_bytes=int(made.as_given.peak_host_bytes * 0.9))
    else:
        needed = made.as_given.needed_device_bytes
        left = max(needed - max(oom.request_bytes if oom else 0, needed * ERROR), needed / 2)
        card = dataclasses.replace(inputs.hardware.card, gib=catalog.limited_to(int(left)).gib)
        smaller = dataclasses.replace(inputs.hardware, card=card)
    return made, plan(inputs.on(smaller))


def _beside_the_log(made: Plan, kind: str, oom: Figures | None) -> str:
    if kind == "host_oom":
        return f"predicted: the job takes {size(made.as_given.peak_host_bytes)} of each host, without its data"
    said = f"predicted: the job {verdict(made)}"
    if oom and oom.capacity_bytes and abs(oom.capacity_bytes / made.device_capacity_bytes - 1) > ERROR:
        return f"{said}; but the card in the log has {size(oom.capacity_bytes)}, so check --gpus"
    if made.as_given.fits:
        return f"{said}; the log shows otherwise, so something took memory that its settings do not tell of"
    return said


def _predicted_cures(made: Plan, kind: str) -> list[Cure]:
    def needs(option: Forecast) -> int:
        return option.peak_host_bytes if kind == "host_oom" else option.needed_device_bytes

    leaner = [option for option in made.options if needs(option) < needs(made.as_given)]
    same = [option for option in leaner if not option.changes_training]
    where = " of the host" if kind == "host_oom" else ""
    found = []
    for option in [*same[:_SHOWN], *(option for option in leaner if option.changes_training)]:
        what = f"{changes(option, made)}, which needs {size(needs(option))}{where}"
        found.append(Cure(what, tuple(option.edits), changes_training=bool(option.changes_training), predicted=True))
    if kind == "device_oom" and not same and (made.fewest_gpus or 0) > made.gpus:
        found.insert(0, Cure(f"use {made.fewest_gpus} GPUs or more", predicted=True))
    return found


def explain(found: Finding | None, inputs: PlanInput | None) -> Explanation:
    if found is None:
        cure = Cure("if the job did fail, its reason went to stderr or to another node's log")
        return Explanation(kind="other", cause=None, summary="this log shows no failure", cures=[cure])
    trace = frames.last_traceback(found.before)
    kind = found.cause.kind
    phase = "save" if found.cause is Cause.BROKEN_SAVE else frames.phase(trace)
    summary, advice = cures.KNOWN[found.cause]
    oom = figures.read(found.message) if kind == "device_oom" else None
    readings = figures.readings(oom) if oom else {}
    tensor = frames.place(trace)
    cost = inputs.predictor.cost(inputs.problem.given, inputs.hardware) if inputs else None
    if oom and (guess := figures.tensor(oom, tensor, phase, cost)):
        tensor, readings["tensor"] = guess
    made = None
    predicted: list[Cure] = []
    if inputs and found.cause.is_about_memory:
        made, tighter = _planned(inputs, kind, oom, readings)
        readings["prediction"] = _beside_the_log(made, kind, oom)
        predicted = _predicted_cures(tighter, kind) if phase not in ("eval", "save", "resume") else []
    if found.cause in (Cause.DEVICE_OOM, Cause.NO_CUDNN_ENGINE):
        usual = [] if predicted else cures.usual(readings, phase, tensor, trace)
        is_crowded = oom is not None and figures.is_crowded_by_ranks(oom)
        advice = (*cures.first_aid(readings, phase, tensor, is_crowded), *usual, *advice)
    if found.is_mention:
        readings["mention"] = "no traceback goes with this line, so it may only be a remark"
    if found.went_on:
        readings["went_on"] = "the job made progress after this, and no later cause is named"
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
        figures=oom,
        readings=readings,
        cures=[*advice, *predicted],
        plan=made,
    )
