"""One whole plan."""

from __future__ import annotations

import dataclasses
import math

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.plan import Forecast, Plan
from autofit.knobs import KNOBS, packages_for, training_of
from autofit.planning import edits, options
from autofit.planning.plan_input import PlanInput
from autofit.predict.predictor import Prediction

ERROR = 0.10  # most predictions for real GPUs are within it: docs/benchmarks.md


def forecast(inputs: PlanInput, candidate: Candidate, prediction: Prediction) -> Forecast:
    hardware, sizes = inputs.hardware, inputs.predictor.sizes(candidate, inputs.hardware)
    fullness = max(
        prediction.needed_bytes / hardware.card.capacity_bytes,
        prediction.host_bytes / (hardware.host_bytes or math.inf),
    )
    tokens = prediction.samples_per_second * sizes.length * sizes.workload.sequences
    return Forecast(
        knobs=dict(candidate),
        fits=fullness <= 1,
        near_limit=abs(fullness - 1) <= ERROR,
        peak_allocated_bytes=prediction.allocated_bytes,
        peak_device_bytes=prediction.device_bytes,
        needed_device_bytes=prediction.needed_bytes,
        peak_host_bytes=prediction.host_bytes,
        peak_at=prediction.moment,
        breakdown=prediction.breakdown,
        samples_per_second=prediction.samples_per_second,
        tokens_per_second=tokens if sizes.shape.has_text else None,
        changes_training=[knob for knob in candidate.changes_from(inputs.given) if KNOBS[knob].changes_training],
    )


def plan(inputs: PlanInput) -> Plan:
    hardware, predictor, given, problem = inputs.hardware, inputs.predictor, inputs.given, inputs.problem()
    shape, assumptions = predictor.model.shape, list(inputs.assumptions)
    as_given = forecast(inputs, given, predictor.predict(given, hardware))
    pinned, free = options.explorers(inputs)
    try:
        found = pinned.options()
    except UsageError:
        if inputs.job:
            raise
        found = []
    if not inputs.job and inputs.options.pins and not any(training_of(c) == training_of(given) for c, _ in found):
        found = free.options()
        assumptions.append("the pins only describe the job: nothing fits within them, so the options go beyond")
    ranked = [forecast(inputs, *option) for option in found]
    if inputs.job:
        lines = [edits.edits(inputs.job, candidate, problem) for candidate, _ in found]
        ranked = [dataclasses.replace(option, edits=own) for option, own in zip(ranked, lines, strict=True)]
        missing = {name for candidate, _ in found for name in packages_for(candidate)} - set(inputs.job.packages)
        assumptions += [f"{name} can be installed" for name in sorted(missing)]
    fewest, without_offload = free.fewest_gpus()
    longest, longest_as_given = free.longest_cutoff(), free.longest_of(given) if shape.has_text else None
    if predictor.model.failure:
        assumptions.insert(
            0, f"activations are as usual for its width: it cannot be traced ({predictor.model.failure})"
        )
    return Plan(
        model=str(predictor.workload.model),
        parameters=shape.parameters,
        trainable_parameters=shape.adapters or shape.parameters,
        card=hardware.card.name,
        gpus=hardware.gpus,
        nodes=hardware.nodes,
        device_capacity_bytes=hardware.card.capacity_bytes,
        host_capacity_bytes=hardware.host_bytes,
        headroom=inputs.options.headroom,
        global_batch=problem.global_batch,
        as_given=as_given,
        options=ranked,
        longest_cutoff=longest,
        longest_cutoff_as_given=longest_as_given or None,
        fewest_gpus=fewest,
        fewest_gpus_without_offload=without_offload,
        assumptions=assumptions,
    )
