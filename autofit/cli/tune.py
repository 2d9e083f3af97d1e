"""`autofit tune`, and the part of `autofit launch` that comes before training."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autofit.cli import arguments

if TYPE_CHECKING:
    from autofit.store.folder import ResultFolder
    from autofit.tuning.tune import Tuned


@dataclass(frozen=True)
class Run:
    command: list[str]  # the job as given
    tuned: Tuned
    folder: ResultFolder | None  # None if the job was never read


def tuned(name: str, words: list[str]) -> Run:
    parsed = arguments.parse(name, words)

    from autofit.cli import options
    from autofit.core.errors import OutOfScopeError
    from autofit.core.result import Result, Status
    from autofit.hardware import slurm
    from autofit.job.job import Job, resolve_program
    from autofit.report.progress import say
    from autofit.report.summary import summary
    from autofit.store.folder import as_json
    from autofit.tuning.context import Context
    from autofit.tuning.tune import Tuned, tune

    chosen = options.read(parsed.own)
    command = resolve_program(parsed.command, os.environ, parsed.implied)
    if slip := slurm.node_rank_slip(os.environ):
        say(f"warning: {slip}")
    try:
        job = Job(command, os.environ, chosen.places)
        if slurm.has_sibling_tasks(os.environ):
            raise OutOfScopeError("srun started it as one of several tasks, and autofit tunes from one")
    except OutOfScopeError as error:
        run = Run(
            command, Tuned(Result(status=Status.UNVETTED, reason=str(error)), None, False, runs_as_given=True), None
        )
        say(f"this job cannot be tuned: {error}")
    else:
        for warning in job.warnings:
            say(f"warning: {warning.message}; {warning.hint}")
        for word in job.arguments:
            if arguments.own_flag(word) in ("--memory-limit", "--pin", "--allow", "--retune", "--time-budget"):
                say(f"warning: {word} comes after the script, so it is the script's; autofit's options go before it")
        context = Context(job, chosen)
        run = Run(command, tune(context), context.folder)
        say(f"{'reusing the stored result, ' * run.tuned.reused}{summary(run.tuned.result, str(context.folder))}")
    if "json" in parsed.own:
        sys.stdout.write(as_json(run.tuned.result))
    return run


def run(words: list[str]) -> int:
    return tuned("tune", words).tuned.result.status.exit
