"""One whole plan."""

from __future__ import annotations

import math

from autofit.core.errors import UsageError
from autofit.core.plan import Forecast, Plan
from autofit.knobs import KNOBS, packages_for, training_of
from autofit.planning.edits import edits
from autofit.planning.options import Explorer
from autofit.planning.plan_input import PlanInput
from autofit.predict.predictor import Prediction

ERROR = 0.10  # most predictions for real GPUs are within it: docs/benchmarks.md


def _forecast(inputs: PlanInput, prediction: Prediction, lines: list[str]) -> Forecast:
    candidate = prediction.candidate
    cost = prediction.cost
    fullness = max(
        prediction.needed_bytes / inputs.hardware.card.capacity_bytes,
        prediction.host_bytes / (inputs.hardware.host_bytes or math.inf),
    )
    tokens_per_second = prediction.samples_per_second * cost.length * cost.workload.sequences
    return Forecast(
        knobs=dict(candidate),
        fits=fullness <= 1,
        near_limit=abs(fullness - 1) <= ERROR,
        peak_allocated_bytes=prediction.allocated_bytes,
        peak_device_bytes=prediction.device_bytes,
        needed_device_bytes=prediction.needed_bytes,
        peak_host_bytes=prediction.host_bytes,
        peak_at=prediction.peak.name,
        breakdown=prediction.breakdown,
        samples_per_second=prediction.samples_per_second,
        tokens_per_second=tokens_per_second if cost.shape.has_text else None,
        changes_training=[knob for knob in candidate.changes_from(inputs.given) if KNOBS[knob].changes_training],
        edits=lines,
    )


def plan(inputs: PlanInput) -> Plan:
    job = inputs.job
    given = inputs.given
    hardware = inputs.hardware
    predictor = inputs.predictor
    problem = inputs.problem()
    assumptions = list(inputs.assumptions)
    as_given = _forecast(inputs, predictor.predict(given, hardware), [])
    pins = inputs.options.pins
    # Without a command, a pin of one value only describes the job.
    free = Explorer(inputs, {knob: values for knob, values in pins.items() if job or len(values) > 1})
    try:
        found = Explorer(inputs, pins).options()
    except UsageError:
        if job:
            raise
        found = []
    if not job and pins and not any(training_of(option.candidate) == training_of(given) for option in found):
        found = free.options()
        assumptions.append("the pins only describe the job: nothing fits within them, so the options go beyond")
    ranked = [_forecast(inputs, option, edits(job, option.candidate, problem) if job else []) for option in found]
    if job:
        missing = {name for option in found for name in packages_for(option.candidate)} - set(job.packages)
        assumptions += [f"{name} can be installed" for name in sorted(missing)]
    fewest, without_offload = free.fewest_gpus()
    longest = free.longest_cutoff()
    longest_as_given = free.longest_of(given)
    if predictor.model and (failure := predictor.model.failure):  # any of the traces above may have failed
        assumptions.insert(0, f"activations are as usual for its width: it cannot be traced ({failure})")
    return Plan(
        model=str(predictor.workload.model),
        parameters=predictor.shape.parameters,
        trainable_parameters=predictor.shape.trained,
        card=hardware.card.name,
        gpus=hardware.gpus,
        nodes=hardware.topology.nodes,
        device_capacity_bytes=hardware.card.capacity_bytes,
        host_capacity_bytes=hardware.host_bytes,
        headroom=inputs.options.headroom,
        global_batch=problem.global_batch,
        as_given=as_given,
        options=ranked,
        longest_cutoff=longest,
        longest_cutoff_as_given=longest_as_given,
        fewest_gpus=fewest,
        fewest_gpus_without_offload=without_offload,
        assumptions=assumptions,
    )
