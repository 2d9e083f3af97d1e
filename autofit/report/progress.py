"""Progress: plain lines, and on a terminal a live line under them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from autofit.core.problem import Problem
from autofit.core.trial import Purpose, Request, Trial
from autofit.core.units import duration, size
from autofit.hardware import slurm
from autofit.report import phrases

if TYPE_CHECKING:  # a reused result does not wait for the code that runs trials
    from autofit.run.trial.events import TrialEvents

_PURPOSES = {
    Purpose.AS_GIVEN: "the job as given",
    Purpose.SWEEP: "measuring",
    Purpose.CONFIRM: "confirming from the written files",
    Purpose.REFERENCE: "comparing gradients",
    Purpose.RESUME: "resuming",
    Purpose.SPLIT_CHECK: "watching the loop under another split",
}


def say(text: str) -> None:
    """Of srun's tasks, only the first talks."""
    if slurm.task(os.environ) == 0:
        print(f"autofit: {text}", file=sys.stderr, flush=True)


def search_begins(folder: str, nodes: int, budget_seconds: float | None, stored_trials: int) -> None:
    where = f"{folder} on {nodes} nodes" if nodes > 1 else folder
    within = "" if budget_seconds is None else f", within {duration(budget_seconds)}"
    going_on = f", going on from {stored_trials} stored trials" if stored_trials else ""
    say(f"tuning in {where}{within}{going_on}")


def _live_line(number: int, request: Request | None, seen: TrialEvents, started: float, end: float | None) -> str:
    setting = seen.current.setting
    candidate = request.candidates[setting] if request else None
    split = phrases.split(candidate) if candidate else ""
    memory = seen.memory(setting)
    peak = f"peak {size(memory.device_bytes)}" if memory and memory.device_bytes else ""
    speed = phrases.speed(seen.speed(setting, candidate.accumulation if candidate else None))
    clock = duration(time.time() - started) if end is None else f"{duration(max(end - time.time(), 0))} left"
    return phrases.joined(f"trial {number}", split, seen.current.phase.replace("_", " "), peak, speed, clock, by=" · ")


@contextlib.contextmanager
def running(
    number: int, request: Request | None, problem: Problem | None, end: float | None
) -> Iterator[Callable[[TrialEvents], None]]:
    """Announces a trial, and gives what updates its live line. `end` is when the time budget ends."""
    what = _PURPOSES[Purpose.AS_GIVEN]
    if request and problem:
        count = f" {len(request.candidates)} settings" if request.purpose is Purpose.SWEEP else ""
        layout = phrases.layout(request.candidates[0], problem.given)
        what = phrases.joined(_PURPOSES[request.purpose] + count, layout, by=" with ")
    say(f"trial {number}: {what}")
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda seen: None
        return
    from rich.console import Console  # slow to import, and a log has no use for it
    from rich.text import Text

    line = functools.partial(_live_line, number, request, started=time.time(), end=end)
    with Console(stderr=True).status("", refresh_per_second=4) as status:
        yield lambda seen: status.update(Text(line(seen), no_wrap=True, overflow="ellipsis"))


def finished(trial: Trial) -> None:
    if trial.out_of_scope:
        return
    split_is_unknown = trial.request.purpose is Purpose.AS_GIVEN and trial.facts.device is None
    for outcome in trial.outcomes:
        split = "" if split_is_unknown else f"{phrases.split(outcome.candidate)}: "
        say(f"  {split}{phrases.measured(outcome)}")
