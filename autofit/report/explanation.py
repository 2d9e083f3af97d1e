"""An explanation in words."""

from __future__ import annotations

import re

from autofit.core.explanation import Explanation

_PHASES = {
    "load": "while loading the model",
    "resume": "while loading a checkpoint",
    "data": "while preparing data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer_step": "in the optimizer step",
    "eval": "in evaluation",
    "save": "while saving",
}


def render(told: Explanation) -> str:
    lines = [told.summary]
    if told.line is not None:
        where = [
            f"line {told.line_number:,}" + f" of {told.file}" * (told.file != "-"),
            told.rank is not None and f"rank {told.rank}",
        ]
        where += [_PHASES.get(told.phase or "", ""), told.step is not None and f"with the progress bar at {told.step}"]
        lines += [f"  where    {', '.join(part for part in where if isinstance(part, str) and part)}"]
        lines += [f"  it said  {told.line[:150]}{'…' * (len(told.line) > 150)}"]
    lines += [f"  note     {text}" for text in told.readings.values()]
    lines += ["\nwhat to do, most promising first"] * bool(told.cures)
    for number, cure in enumerate(told.cures, 1):
        remarks = ["predicted"] * cure.predicted + ["changes the training"] * cure.changes_training
        lines += [f"  {number}. {cure.what}" + f" ({', '.join(remarks)})" * bool(remarks)]
        lines += [f"       {line}" for line in cure.lines]
    if told.plan:
        lines += ["", *(f"assumed  {text}" for text in told.plan.assumptions)]
    elif told.kind == "device_oom":
        lines += ["\nFor lines from your own files that are predicted to fit: autofit explain LOG -- COMMAND..."]
    return (
        re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines)) + "\n"
    )  # a log's text must not steer the terminal
