"""Becoming the training, so that its signals, stdin and exit status are its own."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from typing import NoReturn

from autofit.cluster.leader import Leader
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.result import Result, Status
from autofit.core.serial import build
from autofit.hardware.node import free_port
from autofit.report.progress import say
from autofit.tuning import recipe, requeue
from autofit.tuning.context import Context


def train(context: Context, result: Result) -> NoReturn:
    """On all nodes. The job's own rendezvous is used again, now that no trial is left that could hold it."""
    job, folder = context.job, context.folder
    requeue.note_start(context, result)
    if result.status is not Status.VETTED:
        as_given(job.command, context.team)
    assert result.facts and result.as_given
    problem, candidate = context.problem(result.facts, result.as_given.candidate), build(Candidate, result.knobs)
    # Jobs that share a node would all take the launcher's default.
    port = free_port() if job.moves and job.rendezvous.port is None and not context.team.members else None
    written = folder.place_config(lambda home: job.write(candidate, problem, home, port, result.memory_fraction))
    folder.hold_config(written)
    context.team.hand_over(recipe=recipe.of(written, candidate, problem, result.memory_fraction))
    say("starting the training")
    become(written.command, written.environment)


def as_given(command: list[str], team: Leader) -> NoReturn:
    team.hand_over(recipe=None)
    say("starting the job as given, UNVETTED")
    become(command, os.environ)


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    # Python ignores these, and an ignored signal stays so across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise UsageError(f"cannot start {command[0]}: {error.strerror}", "check that it runs by itself.") from None
