"""Starts the training in place of autofit, on all nodes."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from autofit.cluster.leader import Leader
from autofit.config.editor import RenderedJob
from autofit.core.errors import CannotWriteError
from autofit.core.recovery import Resume
from autofit.core.result import Result, Status
from autofit.hardware.node import free_port
from autofit.report.progress import say
from autofit.run.processes import become
from autofit.run.request import LaunchRequest
from autofit.store.config_copies import put_on_disk
from autofit.tuning import reuse
from autofit.tuning.context import Context


def may_train(context: Context, result: Result) -> bool:
    """Whether a config is vetted, or else nothing is known against the job as it is."""
    if result.status not in (Status.UNVETTED, Status.OUT_OF_TIME):
        return result.status is Status.VETTED
    if result.as_given is None or result.facts is None:
        return True
    given = result.as_given.candidate
    resumed = context.resumed(result.facts, given)
    return not result.as_given.verdict.lacks_memory and (resumed is None or resumed.sharding == given.sharding)


def prepare(
    context: Context, result: Result, home: Path | None = None, resume: Resume | None = None
) -> tuple[LaunchRequest, int | None]:
    """Writes the training's files to `home`, or else to config/. Then it also gives the descriptor that holds them.

    The job's own rendezvous is used again, now that no trial is left that could hold it.
    """
    job = context.job
    problem = context.problem_of(result)
    candidate = result.candidate
    fraction = result.memory_fraction
    # Jobs that share a node would all take the launcher's default.
    port = free_port() if job.may_move_nodes and job.rendezvous.port is None and not context.leader.members else None
    held_fd = None
    if home:
        rendered = job.write(candidate, problem, home, port, fraction, resume=resume)
        put_on_disk(rendered)
    else:
        try:
            rendered = context.folder.place_config(lambda home: job.write(candidate, problem, home, port, fraction))
        except OSError:
            rendered = _place_elsewhere(context, lambda home: job.write(candidate, problem, home, port, fraction))
        else:
            with contextlib.suppress(OSError):  # in a folder that cannot be written, nothing replaces them either
                held_fd = context.folder.hold_config(rendered)
    request = LaunchRequest(job=rendered, candidate=candidate, problem=problem, memory_fraction=fraction, resume=resume)
    return request, held_fd


def _place_elsewhere(context: Context, write: Callable[[Path], RenderedJob]) -> RenderedJob:
    """The result folder is full or another user's. The files stay, since autofit is gone when the training ends."""
    named = [context.options.scratch, context.job.environment.get("TMPDIR")]
    folders = [*map(str, filter(None, named)), "/tmp", "/dev/shm"]
    for folder in folders:
        with contextlib.suppress(OSError):
            rendered = write(Path(tempfile.mkdtemp(prefix="autofit-config-", dir=folder)) / "config")
            put_on_disk(rendered)
            say(f"the training's config is in {rendered.folder}")
            return rendered
    cause = f"cannot write the training's config to {context.folder} or {', '.join(folders)}"
    raise CannotWriteError(cause, "free some space, or name another folder with --scratch.")


def train(context: Context, result: Result) -> NoReturn:
    reuse.note_start(context, result)
    if result.status is not Status.VETTED:
        as_given(context.job.command, context.leader)
    request, _ = prepare(context, result)
    context.leader.hand_over(request)
    say("starting the training")
    become(request.job.command, request.job.environment)


def as_given(command: list[str], leader: Leader) -> NoReturn:
    leader.hand_over()
    say("starting the job as given, UNVETTED")
    become(command, os.environ)
