"""The page for a plan."""

from __future__ import annotations

from autofit.core.plan import Forecast, Plan
from autofit.core.units import size
from autofit.report import charts, words
from autofit.report import plan as in_words
from autofit.report.page import Other, Page


def _why(option: Forecast, first: Forecast) -> str:
    if harms := [knob for knob in option.changes_training if knob not in first.changes_training]:
        return f"it changes the training by its {' and '.join(harms)}"
    behind = 1 - option.samples_per_second / first.samples_per_second
    return f"{behind:.0%} slower" if behind >= 0.005 else "about as fast, with more changes"


def page(plan: Plan) -> Page:
    own, options = plan.as_given, plan.options

    def point(option: Forecast, kind: str) -> charts.Point:
        label = f"{in_words.changes(option, plan)}: {size(option.needed_device_bytes)}"
        return charts.Point(option.needed_device_bytes, option.samples_per_second * option.fits, kind, label)

    points = [point(own, "given"), *(point(option, "fits" if at else "chosen") for at, option in enumerate(options))]
    best = [("best option", in_words.changes(options[0], plan))] if options else []
    return Page(
        tone="good" if own.fits and not own.near_limit else "warn" if options else "bad",
        headline=f"predicted: it {in_words.verdict(plan)}",
        job=in_words.subject(plan),
        basis="predicted",
        rows=[*best, *in_words.limits(plan), *(("assumed", text) for text in plan.assumptions)],
        hints=["Nothing here was measured. autofit tune vets a config with real trials."],
        changes={"for the best option": options[0].edits} if options and options[0].edits else {},
        trials=charts.speed_against_memory(points, plan.device_capacity_bytes, plan.headroom) if options else None,
        parts={f"{name} (predicted, as given)": amount for name, amount in in_words.parts(own).items()},
        others=[
            Other(
                config=in_words.changes(option, plan),
                memory=size(option.needed_device_bytes),
                speed=words.rate(option.samples_per_second),
                why=_why(option, options[0]),
            )
            for option in options[1:]
        ],
    )
