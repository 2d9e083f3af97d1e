"""One whole plan."""

import dataclasses
from collections.abc import Iterator

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.plan import Forecast, Plan
from autofit.knobs import packages_for
from autofit.planning import nodes
from autofit.planning.edits import edits
from autofit.planning.options import Explorer
from autofit.planning.plan_input import PlanInput


def _hints(inputs: PlanInput, options: list[Forecast]) -> Iterator[str]:
    """What might fit beyond the knobs, where nothing does with the same training."""
    shape = inputs.predictor.shape
    workload = inputs.predictor.workload
    if any(not option.changes_training for option in options):
        return
    if not shape.frozen:
        yield "LoRA needs no gradients or optimizer state for the model: try --method lora or qlora"
    if shape.is_quantized and inputs.hardware.gpus > 1:
        yield f"a {shape.stored_as} checkpoint cannot be sharded: take the 16-bit one, and quantize it under FSDP"
    if shape.fused_experts and inputs.problem.given.quantization != "none" and not workload.quantizes_experts:
        yield "the experts are not quantized: transformers 4 would do that, as would Axolotl's quantize_moe_experts"


def plan(inputs: PlanInput, compared: nodes.Wanted | None = None) -> Plan:
    job = inputs.job
    hardware = inputs.hardware
    predictor = inputs.predictor
    problem = inputs.problem
    assumptions = list(inputs.assumptions)
    as_given = inputs.weighed(predictor.predict(problem.given, hardware))
    pins = problem.options.pins
    # Without a command, a pin of one value only describes the job.
    free = Explorer(inputs, {knob: values for knob, values in pins.items() if job or len(values) > 1})
    try:
        found = Explorer(inputs, pins).options()
    except UsageError:
        if job:
            raise
        found = []
    if not job and pins and all(option.changes_training for option in found):
        found = free.options()
        assumptions.append("the pins only describe the job: nothing fits within them, so the options go beyond")
    found = list(map(inputs.weighed, found))
    if job:
        found = [dataclasses.replace(option, edits=edits(job, Candidate(option.knobs), problem)) for option in found]
        missing = {name for option in found for name in packages_for(Candidate(option.knobs))} - set(job.packages)
        assumptions += [f"{name} can be installed" for name in sorted(missing)]
    fewest, without_offload = free.fewest_gpus()
    longest = free.longest_cutoff()
    longest_as_given = free.longest_of(problem.given)
    by_nodes = nodes.compare(inputs, compared) if compared else None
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
        headroom=problem.options.headroom,
        global_batch=problem.global_batch,
        as_given=as_given,
        options=found,
        longest_cutoff=longest,
        longest_cutoff_as_given=longest_as_given,
        fewest_gpus=fewest,
        fewest_gpus_without_offload=without_offload,
        assumptions=assumptions,
        no_gpus_suffice=None if fewest else free.obstacle(),
        not_modelled=[setting.name for setting in inputs.unmodelled],
        hints=list(_hints(inputs, found)),
        versions=dict(predictor.workload.versions.pairs),
        by_nodes=by_nodes,
    )
