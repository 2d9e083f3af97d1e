"""Starts the training in place of autofit, on all nodes."""

from __future__ import annotations

import os
from typing import NoReturn

from autofit.cluster.leader import Leader
from autofit.core.candidate import Candidate
from autofit.core.result import Result, Status
from autofit.core.serial import build
from autofit.hardware.node import free_port
from autofit.report.progress import say
from autofit.run.processes import become
from autofit.run.request import LaunchRequest
from autofit.tuning import requeue
from autofit.tuning.context import Context


def train(context: Context, result: Result) -> NoReturn:
    """The job's own rendezvous is used again, now that no trial is left that could hold it."""
    job = context.job
    requeue.note_start(context, result)
    if result.status is not Status.VETTED:
        as_given(job.command, context.leader)
    assert result.facts and result.as_given
    problem = context.problem(result.facts, result.as_given.candidate)
    candidate = build(Candidate, result.knobs)
    fraction = result.memory_fraction
    # Jobs that share a node would all take the launcher's default.
    port = free_port() if job.moves and job.rendezvous.port is None and not context.leader.members else None
    rendered = context.folder.place_config(lambda home: job.write(candidate, problem, home, port, fraction))
    context.folder.hold_config(rendered)
    context.leader.hand_over(
        LaunchRequest(job=rendered, candidate=candidate, problem=problem, memory_fraction=fraction)
    )
    say("starting the training")
    become(rendered.command, rendered.environment)


def as_given(command: list[str], leader: Leader) -> NoReturn:
    leader.hand_over()
    say("starting the job as given, UNVETTED")
    become(command, os.environ)
