"""What every task but the first does: it runs the leader's trials on its own node, and then the leader's answer."""

from __future__ import annotations

import dataclasses
import os
import shutil
from pathlib import Path

from autofit.cluster.channel import Message
from autofit.cluster.follower import Follower
from autofit.config.editor import RenderedJob
from autofit.core.errors import NodeError, UsageError
from autofit.core.options import Options
from autofit.core.serial import build
from autofit.hardware import gpus
from autofit.hardware.host import HostMemory
from autofit.job.job import Job
from autofit.probe.events import ProbeConfig
from autofit.run.launch import RECORDS, Machine
from autofit.store.folder import task_folder
from autofit.tuning.context import scratch_for
from autofit.tuning.handover import become
from autofit.tuning.recipe import Recipe
from autofit.tuning.sandboxing import for_follower


def follow(follower: Follower, job: Job | None, options: Options, machine: Machine | None = None) -> int:
    """Gives the leader's exit status. A task without a job has said so in its hello, and is only dismissed."""
    training: RenderedJob | None = None
    hide = job.secrets.hide if job else str
    while (order := follower.order())["kind"] != "leave":
        try:
            if job and order["kind"] == "trial":
                _trial(follower, job, options, order, machine)
            elif job and order["kind"] == "prepare":
                own = RenderedJob(command=job.command, environment=job.environment)
                training = _written(follower, job, options, order) if order["recipe"] else own
                follower.send("ready")
            elif training and order["kind"] == "go":
                become(training.command, training.environment)
        except NodeError:
            raise
        except UsageError as error:
            follower.send("error", message=hide(str(error)), hint=error.hint)
        except OSError as error:
            follower.send("error", message=hide(str(error)), hint="mend that, and run the same command again.")
    follower.wait_for_leader_to_end()
    return int(order["status"])


def _written(follower: Follower, job: Job, options: Options, order: Message) -> RenderedJob:
    if order["recipe"] is None:
        return job.as_given(order["port"])
    return build(Recipe, order["recipe"]).write(job, options, follower.index, order.get("port"))


def _trial(follower: Follower, job: Job, options: Options, order: Message, machine: Machine | None) -> None:
    written, folder = _written(follower, job, options, order), task_folder(Path(order["folder"]), follower.index)
    shutil.rmtree(folder, ignore_errors=True)  # of an earlier attempt, on a node that does not share the folder
    folder.mkdir(parents=True, exist_ok=True)
    asked = build(ProbeConfig, order["plan"])
    plan = dataclasses.replace(
        asked,
        records=str(folder / RECORDS),
        scratch=str(scratch_for(options) / f"{os.path.basename(asked.scratch)}-{follower.index}"),
        owner_pid=os.getpid(),
        outputs=list(dict.fromkeys([*asked.outputs, *map(str, job.outputs(written.folder))])),
        held_before_bytes=gpus.held_bytes(),
    )
    plan = for_follower(plan, job)
    here = machine or Machine(host=HostMemory(job.environment), secrets=job.secrets)
    before = gpus.visible(job.environment) or []
    follower.attend(lambda: here.start(written, plan, folder), lambda: gpus.wait_until_free(before))
