"""A plan in words."""

from collections.abc import Iterator

from autofit.core.plan import Forecast, Plan
from autofit.core.units import size
from autofit.report import phrases

_PARTS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "buffers": "buckets, gathered weights and temporaries",
    "activations": "activations",
    "attention": "attention scores and masks",
    "logits": "logits and the loss",
}
_SHOWN = 5  # of the options that keep the training


def changes(option: Forecast, plan: Plan) -> str:
    changed = [f"{knob}={value}" for knob, value in option.knobs.items() if value != plan.as_given.knobs[knob]]
    return " ".join(changed) or "as given"


def _overfills_host(plan: Plan) -> bool:
    return 0 < (plan.host_capacity_bytes or 0) < plan.as_given.peak_host_bytes


def verdict(plan: Plan) -> str:
    own = plan.as_given
    capacity = plan.device_capacity_bytes
    close = ", but within the prediction's error of the limit" if own.near_limit else ""
    if _overfills_host(plan) and own.needed_device_bytes <= capacity:
        host = f"{size(own.peak_host_bytes)} of each node's {size(plan.host_capacity_bytes or 0)} of host memory"
        return f"does not fit as given{close}: it needs {host}"
    needs = f"it needs {size(own.needed_device_bytes)} of {size(capacity)}"
    if own.fits and own.needed_device_bytes > capacity * (1 - plan.headroom):
        needs += f", which leaves less than the {plan.headroom:.0%} that the options below keep free"
    fits = "fits" if own.fits else "does not fit"
    return f"{fits} as given{close}: {needs}"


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
        remarks = {f"{size(option.peak_host_bytes)} on the host": offloads, "near the limit": option.near_limit}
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
    elif _overfills_host(plan):
        yield "fewest GPUs", "no number of these cards would do: the host's memory is too small"
    else:
        yield "fewest GPUs", "no number of these cards would do: sharding does not shrink one sample's activations"
    if plan.trainable_parameters == plan.parameters and all(option.changes_training for option in plan.options):
        yield "hint", "LoRA needs no gradients or optimizer state for the model: try --method lora or qlora"
    yield from (("assumed", text) for text in plan.assumptions)


def render(plan: Plan) -> str:
    own = plan.as_given
    memory = parts(own) | {"on each node's host": own.peak_host_bytes}
    lines = [
        f"PREDICTED, not measured: {subject(plan)}",
        verdict(plan),
        f"\nwhere the memory goes, on each GPU at {own.peak_at}",
        *(f"  {size(amount):>10}  {name}" for name, amount in memory.items()),
        *_options(plan),
        "",
        *(f"{label:<16}{text}" for label, text in limits(plan)),
    ]
    return "\n".join(lines) + "\n"
