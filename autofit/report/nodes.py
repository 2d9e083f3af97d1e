"""A plan's comparison of numbers of nodes, as a table and its footnotes."""

from collections.abc import Iterator
from typing import NamedTuple

from autofit.core.plan import Fit, NodeComparison, NodeCount, NodeObstacle, Plan
from autofit.core.units import duration, size
from autofit.report import phrases

HEADINGS = ("nodes", "GPUs", "time", "GPU-hours", "samples/s", "memory")


class NodeTable(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: list[tuple[list[str], str]]  # the figures, and the config or why there is none
    notes: list[str]


def _obstacle(row: NodeCount, plan: Plan) -> str:
    if row.obstacle is NodeObstacle.MEMORY:
        return "nothing fits with the same training"
    if row.obstacle is NodeObstacle.PINS:
        return f"no pinned micro_batch and accumulation give the global batch of {plan.global_batch}"
    below = plan.global_batch // row.gpus * row.gpus
    near = f"{below} or {below + row.gpus}" if below else str(row.gpus)
    return f"{row.gpus} GPUs cannot divide the global batch of {plan.global_batch} (--global-batch {near} would do)"


def _row(row: NodeCount, plan: Plan, usable: list[NodeCount]) -> tuple[list[str], str]:
    figures = [f"{row.nodes:,}", f"{row.gpus:,}"]
    option = row.fastest
    if option is None:
        return [*figures, *"-" * (len(HEADINGS) - len(figures))], _obstacle(row, plan)
    figures += [duration(row.seconds or 0), phrases.gpu_hours(row.gpu_hours or 0)]
    figures += [phrases.rate(option.samples_per_second), size(option.needed_device_bytes)]
    has_rivals = len(usable) > 1
    remarks = {
        "soonest done": has_rivals and row is min(usable, key=lambda other: other.seconds or 0),
        "fewest GPU-hours": has_rivals and row is min(usable, key=lambda other: other.gpu_hours or 0),
        "near the limit": option.verdict is Fit.NEAR_LIMIT,
    }
    remarks |= {f"if {own.holds_if}": bool(own.otherwise_bytes) for own in option.conditions[:1]}
    return figures, phrases.with_remarks(phrases.knob_changes(option.knobs, plan.as_given.knobs), remarks)


def _notes(compared: NodeComparison, plan: Plan) -> Iterator[str]:
    if compared.updates_from:
        yield f"the job makes {compared.updates:,} updates, {compared.updates_from}"
    else:
        yield f"the job's length is not known, so the times are for {compared.updates:,} updates (--steps, --samples)"
    yield "the times are of steps alone, without loading, evaluation and saving, and are rougher than their ratios"
    own = plan.as_given
    if own.tokens_per_second:
        tokens = round(own.tokens_per_second / own.samples_per_second)
        yield f"each sample is taken to have {tokens:,} tokens; shorter ones take less time"
    if any(row.nodes > 1 for row in compared.rows):
        network = f"{compared.network_gigabits_per_second:g} Gbit/s"
        yield f"each node sends and receives {network}, with no latency and no other traffic (--network)"


def table(compared: NodeComparison, plan: Plan) -> NodeTable:
    usable = [row for row in compared.rows if row.fastest]
    updates = f"{'' if compared.updates_from else 'each '}{compared.updates:,} updates"
    return NodeTable(
        title=f"on nodes of {compared.gpus_per_node} × {plan.card}, for {updates} of {plan.global_batch} samples",
        headings=HEADINGS,
        rows=[_row(row, plan, usable) for row in compared.rows],
        notes=list(_notes(compared, plan)),
    )


def lines(compared: NodeComparison, plan: Plan) -> Iterator[str]:
    shown = table(compared, plan)
    rows = [(list(shown.headings), "fastest config that fits"), *shown.rows]
    widths = [max(map(len, column)) for column in zip(*(figures for figures, _ in rows), strict=True)]
    yield f"\npredicted {shown.title}"
    for figures, text in rows:
        yield "  ".join(["", *map(str.rjust, figures, widths), text])
    yield from (f"  {note}" for note in shown.notes)
