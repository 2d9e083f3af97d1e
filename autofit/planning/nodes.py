"""The same training on several numbers of nodes, each with its fastest config."""

import dataclasses
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.plan import Forecast, NodeComparison, NodeCount, NodeObstacle
from autofit.hardware.catalog import MOST_GPUS
from autofit.knobs import SPLIT
from autofit.planning import length
from autofit.planning.edits import edits
from autofit.planning.options import Explorer
from autofit.planning.plan_input import PlanInput
from autofit.predict.speed import BYTES_PER_GIGABIT

USUAL_UPDATES = 1000  # that are compared where the job's own number is not known


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What the command line says of the comparison."""

    counts: tuple[int, ...]  # ascending
    gpus_per_node: int | None = None
    steps: int | None = None
    samples: int | None = None


def _on_nodes(inputs: PlanInput, nodes: int, per_node: int) -> PlanInput:
    """With the global batch that the job has on its own GPUs."""
    moved = inputs.on(dataclasses.replace(inputs.hardware, gpus=nodes * per_node, per_node=per_node))
    options = dataclasses.replace(inputs.problem.options, global_batch=inputs.problem.global_batch)
    return dataclasses.replace(moved, problem=dataclasses.replace(moved.problem, options=options))


def _fastest(inputs: PlanInput) -> Forecast | None:
    pins = inputs.problem.options.pins
    if inputs.job:
        return Explorer(inputs, pins).fastest()
    # Without a command, a pin of one value describes the job, whose split cannot stay on another number of GPUs.
    choices = {knob: values for knob, values in pins.items() if len(values) > 1}
    kept = {knob: values for knob, values in pins.items() if knob not in SPLIT} | choices
    return Explorer(inputs, kept).fastest() or Explorer(inputs, choices).fastest()


def _row(inputs: PlanInput, updates: int) -> NodeCount:
    problem = inputs.problem
    gpus = inputs.hardware.gpus
    row = NodeCount(nodes=inputs.hardware.topology.nodes, gpus=gpus)
    try:
        found = _fastest(inputs)
    except UsageError:  # no micro-batch and accumulation give the global batch
        obstacle = NodeObstacle.GLOBAL_BATCH if problem.global_batch % gpus else NodeObstacle.PINS
        return dataclasses.replace(row, obstacle=obstacle)
    if found is None:
        return dataclasses.replace(row, obstacle=NodeObstacle.MEMORY)
    lines = edits(inputs.job, Candidate(found.knobs), problem) if inputs.job else []
    seconds = updates * problem.global_batch / found.samples_per_second
    fastest = dataclasses.replace(inputs.weighed(found), edits=lines)
    return dataclasses.replace(row, fastest=fastest, seconds=seconds, gpu_hours=seconds * gpus / 3600)


def compare(inputs: PlanInput, wanted: Wanted) -> NodeComparison:
    per_node = wanted.gpus_per_node or inputs.hardware.on_fullest_node
    if wanted.counts[-1] * per_node > MOST_GPUS:
        message = f"cannot plan for {wanted.counts[-1]:,} nodes of {per_node} GPUs"
        raise UsageError(message, f"keep --nodes within {MOST_GPUS:,} GPUs.")
    known = length.of_job(inputs, wanted.steps, wanted.samples)
    updates = known.updates if known else USUAL_UPDATES
    return NodeComparison(
        gpus_per_node=per_node,
        network_gigabits_per_second=inputs.predictor.network_bytes_per_second / BYTES_PER_GIGABIT,
        updates=updates,
        updates_from=known.source if known else None,
        rows=[_row(_on_nodes(inputs, count, per_node), updates) for count in wanted.counts],
    )
