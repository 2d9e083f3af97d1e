"""Progress: plain lines, and on a terminal a live line under them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.trial import Purpose, Request, Speed, Trial
from autofit.core.units import duration, size
from autofit.hardware import slurm
from autofit.report import phrases

_PURPOSES = {
    Purpose.AS_GIVEN: "the job as given",
    Purpose.SWEEP: "measuring",
    Purpose.CONFIRM: "confirming from the written files",
    Purpose.REFERENCE: "comparing gradients",
    Purpose.SPLIT_CHECK: "watching the loop under another split",
}


@dataclass(frozen=True, kw_only=True)
class Moment:
    """A running trial, as of now."""

    stage: str
    candidate: Candidate | None
    peak_bytes: int | None
    speed: Speed | None
    seconds: float
    seconds_left: float | None


def say(text: str) -> None:
    """Of srun's tasks, only the first talks."""
    if slurm.task(os.environ) == 0:
        print(f"autofit: {text}", file=sys.stderr, flush=True)


def search_begins(folder: str, nodes: int, budget_seconds: float | None, stored_trials: int) -> None:
    where = f"{folder} on {nodes} nodes" if nodes > 1 else folder
    within = "" if budget_seconds is None else f", within {duration(budget_seconds)}"
    going_on = f", going on from {stored_trials} stored trials" if stored_trials else ""
    say(f"tuning in {where}{within}{going_on}")


def _headline(number: int, request: Request | None, given: Candidate | None) -> str:
    if request is None or given is None:
        return f"trial {number}: {_PURPOSES[Purpose.AS_GIVEN]}"
    count = f" {len(request.candidates)} settings" if request.purpose is Purpose.SWEEP else ""
    layout = phrases.layout(request.candidates[0], given)
    return phrases.joined(f"trial {number}: {_PURPOSES[request.purpose]}{count}", layout, by=" with ")


def _live_line(number: int, moment: Moment) -> str:
    split = phrases.split(moment.candidate) if moment.candidate else ""
    stage = moment.stage.replace("_", " ")
    peak = f"peak {size(moment.peak_bytes)}" if moment.peak_bytes else ""
    clock = duration(moment.seconds) if moment.seconds_left is None else f"{duration(max(moment.seconds_left, 0))} left"
    return phrases.joined(f"trial {number}", split, stage, peak, phrases.speed(moment.speed), clock, by=" · ")


@contextlib.contextmanager
def running(number: int, request: Request | None, given: Candidate | None) -> Iterator[Callable[[Moment], None] | None]:
    """Gives None where there is no live line."""
    say(_headline(number, request, given))
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    from rich.console import Console  # slow to import, and a log has no use for it
    from rich.text import Text

    with Console(stderr=True).status("", refresh_per_second=4) as status:
        yield lambda moment: status.update(Text(_live_line(number, moment), no_wrap=True, overflow="ellipsis"))


def finished(trial: Trial) -> None:
    if trial.out_of_scope:
        return
    split_is_unknown = trial.request.purpose is Purpose.AS_GIVEN and trial.facts.device is None
    for outcome in trial.outcomes:
        split = "" if split_is_unknown else f"{phrases.split(outcome.candidate)}: "
        say(f"  {split}{phrases.measured(outcome)}")
