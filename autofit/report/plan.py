"""A plan in words."""

import math
from collections.abc import Iterator

from autofit.core.plan import Condition, Fit, Forecast, Plan
from autofit.core.units import size
from autofit.report import nodes, phrases

_PARTS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "buffers": "buckets, gathered weights and temporaries",
    "activations": "activations",
    "attention": "attention scores and masks",
    "logits": "logits and the loss",
}
_PHASES = {"load": "loading", "step": "training", "eval": "evaluation", "save": "saving"}
_OBSTACLES = {
    "host": "the host's memory is too small",
    "weights": "the weights are too large, and nothing that this job can use shards them",
    "optimizer": "the optimizer's state is too large, and nothing that this job can use shards it",
    "gradients": "the gradients are too large, and nothing that this job can use shards them",
    "buffers": "the weights that each GPU must gather at once are too large",
}
_SHOWN = 5  # of the options that keep the training


def changes(option: Forecast, plan: Plan) -> str:
    return phrases.knob_changes(option.knobs, plan.as_given.knobs)


def _host_decides(plan: Plan) -> bool:
    own = plan.as_given
    on_device = own.needed_device_bytes / plan.device_capacity_bytes
    return own.verdict is not Fit.FITS and own.peak_host_bytes / (plan.host_capacity_bytes or math.inf) > on_device


def _condition(condition: Condition) -> str:
    otherwise = f"; {size(condition.otherwise_bytes)} if not" if condition.otherwise_bytes else ""
    return f"{condition.holds_if}{otherwise}"


def verdict(plan: Plan) -> str:
    own = plan.as_given
    capacity = plan.device_capacity_bytes
    needs = f"needs {size(own.needed_device_bytes)} of {size(capacity)}"
    if _host_decides(plan):
        needs = f"needs {size(own.peak_host_bytes)} of each node's {size(plan.host_capacity_bytes or 0)} of host memory"
    if own.verdict is Fit.FITS_IF:
        return f"fits if {_condition(own.conditions[0])}. As assumed it {needs}"
    if own.verdict is Fit.NEAR_LIMIT:
        return f"is near the limit as given, and {'may' if own.fits else 'will probably'} run out: it {needs}"
    if own.fits and own.needed_device_bytes > capacity * (1 - plan.headroom):
        needs += f", which leaves less than the {plan.headroom:.0%} that the options below keep free"
    return f"{'fits' if own.fits else 'does not fit'} as given: it {needs}"


def doubts(plan: Plan) -> Iterator[phrases.Row]:
    """How sure the verdict is."""
    own = plan.as_given
    least, most = own.needed_range_bytes
    yield "range", f"{size(least)} to {size(most)}, from the prediction's error and from what is assumed"
    untold = own.conditions[1:] if own.verdict is Fit.FITS_IF else own.conditions
    yield from (("only if", _condition(condition)) for condition in untold)
    if plan.not_modelled:
        yield "not modelled", ", ".join(plan.not_modelled)
    yield "tensors in", ", ".join(f"{name} {size(own.allocated_by_phase[phase])}" for phase, name in _phases(own))


def _phases(own: Forecast) -> list[tuple[str, str]]:
    return [(phase, name) for phase, name in _PHASES.items() if phase in own.allocated_by_phase]


def subject(plan: Plan) -> str:
    weights = f"{plan.parameters / 1e9:.3g} B weights"
    if plan.trainable_parameters != plan.parameters:
        weights += f", {plan.trainable_parameters / 1e6:,.0f} M trained"
    return f"{plan.model} ({weights}) on {plan.gpus} × {plan.card}"


def parts(own: Forecast) -> dict[str, int]:
    largest_first = sorted(own.breakdown.items(), key=lambda pair: -pair[1])
    named = {_PARTS[part]: amount for part, amount in largest_first if amount > own.peak_allocated_bytes / 200}
    beside = own.needed_device_bytes - own.peak_allocated_bytes
    return named | {"the context, and gaps between the allocator's blocks": beside}


def _options(plan: Plan) -> Iterator[str]:
    same = [option for option in plan.options if not option.changes_training][:_SHOWN]
    other = [option for option in plan.options if option.changes_training]
    yield "\nwhat fits with the same training, fastest first" if same else "\nnothing fits with the same training"
    for option in [*same, *other]:
        if other and option is other[0]:
            yield "what fits if the training may change, least harmful first"
        figures = f"{phrases.rate(option.samples_per_second):>7} samples/s {size(option.needed_device_bytes):>9}"
        offloads = option.knobs["offload"] != "none" or option.knobs["checkpointing"] == "offload"
        remarks = {f"{size(option.peak_host_bytes)} on the host": offloads}
        remarks["near the limit"] = option.verdict is Fit.NEAR_LIMIT
        remarks |= {f"if {own.holds_if}": bool(own.otherwise_bytes) for own in option.conditions[:1]}
        yield f"  {figures}  {phrases.with_remarks(changes(option, plan), remarks)}"
    if plan.options and plan.options[0].edits:
        yield from ["the first takes these changes", *(f"  {line}" for line in plan.options[0].edits)]


def limits(plan: Plan) -> Iterator[phrases.Row]:
    """How far the job can go, and what the prediction rests on."""

    def told(number: int | None) -> str:
        return f"{number:,}" if number else "none"

    if plan.as_given.knobs["cutoff"]:
        as_given = told(plan.longest_cutoff_as_given)
        yield "longest cutoff", f"{told(plan.longest_cutoff)} with the leanest options, {as_given} as given"
    if plan.fewest_gpus and plan.fewest_gpus == plan.fewest_gpus_without_offload:
        yield "fewest GPUs", str(plan.fewest_gpus)
    elif plan.fewest_gpus:
        unsure = "" if plan.host_capacity_bytes else ", if the host holds it"
        yield "fewest GPUs", f"{told(plan.fewest_gpus_without_offload)}, or {plan.fewest_gpus} with offload{unsure}"
    elif plan.no_gpus_suffice:
        why = _OBSTACLES.get(plan.no_gpus_suffice, "sharding does not shrink one sample's activations")
        yield "fewest GPUs", f"no number of these cards would do: {why}"
    yield from (("hint", text) for text in plan.hints)
    yield from (("assumed", text) for text in plan.assumptions)


def render(plan: Plan) -> str:
    own = plan.as_given
    memory = parts(own) | {f"on each node's host, in {_PHASES[own.host_peak_in]}": own.peak_host_bytes}
    lines = [
        f"PREDICTED, not measured: {subject(plan)}",
        verdict(plan),
        *(f"  {label:<14}{text}" for label, text in doubts(plan)),
        f"\nwhere the memory goes, on each GPU at {own.peak_at}",
        *(f"  {size(amount):>10}  {name}" for name, amount in memory.items()),
        *_options(plan),
        *(nodes.lines(plan.by_nodes, plan) if plan.by_nodes else ()),
        "",
        *(f"{label:<16}{text}" for label, text in limits(plan)),
    ]
    return "\n".join(lines) + "\n"
