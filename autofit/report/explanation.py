"""An explanation in words."""

import re

from autofit.core.explanation import Explanation
from autofit.report import phrases

_PHASES = phrases.PHASES | {
    "load": "while loading the model",
    "resume": "while loading a checkpoint",
    "data": "while preparing data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer_step": "in the optimizer step",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a log's text must not steer the terminal


def render(told: Explanation) -> str:
    lines = [told.summary]
    if told.line is not None:
        line = f"line {told.line_number:,}" if told.file == "-" else f"line {told.line_number:,} of {told.file}"
        rank = "" if told.rank is None else f"rank {told.rank}"
        step = "" if told.step is None else f"with the progress bar at {told.step}"
        said = f"{told.line[:150]}…" if len(told.line) > 150 else told.line
        lines += [f"  where    {phrases.joined(line, rank, _PHASES.get(told.phase or '', ''), step)}"]
        lines += [f"  it said  {said}"]
    lines += [f"  note     {text}" for text in told.readings.values()]
    if told.cures:
        lines += ["\nwhat to do, most promising first"]
    for number, cure in enumerate(told.cures, 1):
        remarks = {"predicted": cure.predicted, "changes the training": cure.changes_training}
        lines += [f"  {number}. {phrases.with_remarks(cure.what, remarks)}"]
        lines += [f"       {line}" for line in cure.lines]
    if told.plan:
        lines += ["", *(f"assumed  {text}" for text in told.plan.assumptions)]
    elif told.kind == "device_oom":
        lines += ["\nFor lines from your own files that are predicted to fit: autofit explain LOG -- COMMAND..."]
    return _CONTROL.sub("?", "\n".join(lines)) + "\n"
