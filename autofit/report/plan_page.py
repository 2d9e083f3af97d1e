"""The page for a plan."""

from dataclasses import replace

from autofit.core.plan import Fit, Forecast, Plan
from autofit.core.units import size
from autofit.report import charts, nodes, phrases
from autofit.report import plan as in_words
from autofit.report.page import Other, Page


def _why(option: Forecast, first: Forecast) -> str:
    if harms := [knob for knob in option.changes_training if knob not in first.changes_training]:
        return f"it changes the training by its {' and '.join(harms)}"
    behind = 1 - option.samples_per_second / first.samples_per_second
    return f"{behind:.0%} slower" if behind >= 0.005 else "about as fast, with more changes"


def page(plan: Plan) -> Page:
    def point(option: Forecast, kind: str) -> charts.Point:
        label = f"{in_words.changes(option, plan)}: {size(option.needed_device_bytes)}"
        return charts.Point(option.needed_device_bytes, option.samples_per_second if option.fits else 0, kind, label)

    def lost(option: Forecast) -> Other:
        speed = phrases.rate(option.samples_per_second)
        return Other(in_words.changes(option, plan), size(option.needed_device_bytes), speed, _why(option, best))

    own = plan.as_given
    without_options = Page(
        tone="good" if own.verdict is Fit.FITS else "bad",
        headline=f"predicted: it {in_words.verdict(plan)}",
        job=in_words.subject(plan),
        basis="predicted",
        rows=[*in_words.doubts(plan), *in_words.limits(plan)],
        hints=["Nothing here was measured. autofit tune vets a config with real trials."],
        parts={f"{name} (predicted, as given)": amount for name, amount in in_words.parts(own).items()},
        by_nodes=nodes.table(plan.by_nodes, plan) if plan.by_nodes else None,
    )
    if not plan.options:
        return without_options
    best, *others = plan.options
    points = [point(own, "given"), point(best, "chosen"), *(point(option, "fits") for option in others)]
    return replace(
        without_options,
        tone="good" if own.verdict is Fit.FITS else "warn",
        rows=[("best option", in_words.changes(best, plan)), *without_options.rows],
        changes={"for the best option": best.edits} if best.edits else {},
        trials=charts.speed_against_memory(points, plan.device_capacity_bytes, plan.headroom),
        others=list(map(lost, others)),
    )
