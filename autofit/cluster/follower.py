"""What every task but the first does: it runs the leader's launches on its own node, and then the leader's answer."""

import contextlib
import dataclasses
import os
import queue
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autofit.cluster.channel import Channel
from autofit.cluster.messages import Detached, Error, Go, Leave, Message, News, Prepare, Ready, Recipe, Start
from autofit.config.editor import RenderedJob
from autofit.core.errors import NodeError, UsageError
from autofit.core.options import Options
from autofit.hardware import gpus
from autofit.hardware.host import HostMemory
from autofit.job.job import Job
from autofit.probe.events import Event
from autofit.run.processes import become
from autofit.run.request import LaunchRequest
from autofit.run.runner import Launch
from autofit.run.sandbox import policy, scratch
from autofit.run.trial import RECORDS
from autofit.run.trial.launch import TrialLaunch
from autofit.run.trial.records import to_record
from autofit.store.config_copies import is_on_disk, put_on_disk
from autofit.store.fingerprint import digest
from autofit.store.folder import RUNS, task_folder

_BEAT_SECONDS = 5.0
_LAG_SECONDS = 1.0  # NFS may take a minute to show another node's files; a copy of one's own is quicker

Supervise = Callable[[RenderedJob, int, dict[str, Any]], None]  # given the restarts so far, and the channel


class Follower:
    """Carries out the leader's orders. Without a job it has said so in its Hello, and is only dismissed."""

    def __init__(
        self, channel: Channel, index: int, job: Job | None, options: Options, supervise: Supervise | None = None
    ) -> None:
        self._supervise = supervise
        self._channel = channel
        self._index = index
        self._job = job
        self._options = options
        self._orders: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while order := self._channel.receive():
            self._orders.put(order)
            if isinstance(order, Go):  # what follows is for the supervisor
                return
        self._orders.put(None)

    def _send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # the listener reports the loss
            self._channel.send(message)

    def follow(self) -> int:
        """Gives the leader's exit status, unless it becomes the training."""
        while not isinstance(order := self._orders.get(), Leave):
            if order is None:
                raise NodeError("task 0, which leads the search, is gone", "run the same command again to go on.")
            if self._job:
                try:
                    self._obey(order, self._job)
                except (UsageError, OSError) as error:
                    hint = error.hint if isinstance(error, UsageError) else "mend that, and run the same command again."
                    self._send(Error(message=self._job.secrets.hide(str(error)), hint=hint))
        # Wait for the leader to end: with --kill-on-bad-exit, a task that failed sooner would cut off its last lines.
        with contextlib.suppress(queue.Empty):
            self._orders.get(timeout=10)
        return order.status

    def _obey(self, order: Message, job: Job) -> None:
        match order:
            case Start():
                gpus_before = gpus.visible(job.environment) or []
                last_events = self._report_on(self.start(order, job))
                gpus.wait_until_free(gpus_before)
                self._send_news(last_events)
                self._send(Ready())
            case Prepare():
                self._training = RenderedJob(command=job.command, environment=job.environment)
                if order.recipe:
                    self._training = self.render(order.recipe, job, None)
                self._send(Ready())
            case Go(restarts=int(restarts)) if self._supervise:
                self._send(Detached())
                self._supervise(self._training, restarts, self._channel.export())
            case Go():
                become(self._training.command, self._training.environment)

    def render(self, recipe: Recipe | None, job: Job, port: int | None) -> RenderedJob:
        """Leaves its files on disk."""
        if recipe is None:
            return job.as_given(port)
        problem = dataclasses.replace(recipe.problem, options=self._options, packages=job.packages)

        def write(folder: Path) -> RenderedJob:
            return job.write(recipe.candidate, problem, folder, port, recipe.memory_fraction, resume=recipe.resume)

        rendered = write(Path(recipe.folder))
        own_digest = digest(rendered.files)
        deadline = time.monotonic() + _LAG_SECONDS
        while own_digest == recipe.files_digest and time.monotonic() < deadline:
            if is_on_disk(rendered):
                return rendered
            time.sleep(0.1)
        # Each node may have a config of its own. The digest keeps this copy apart from one that is still in use.
        own_folder = Path(f"{recipe.folder}-task-{self._index}-{own_digest[:6]}")
        rendered = write(own_folder)
        if not is_on_disk(rendered):
            put_on_disk(rendered)
        return rendered

    def start(self, order: Start, job: Job) -> Launch:
        rendered = self.render(order.recipe, job, order.port)
        if order.probe is None:
            return Launch(LaunchRequest(job=rendered))
        folder = task_folder(Path(order.probe.records).parent, self._index)
        shutil.rmtree(folder, ignore_errors=True)  # of an earlier attempt, on a node that does not share the folder
        folder.mkdir(parents=True, exist_ok=True)
        scratch_folder = scratch.choose(self._options.scratch, self._options.out or RUNS)
        config = dataclasses.replace(
            order.probe,
            records=str(folder / RECORDS),
            scratch=str(scratch_folder / f"{os.path.basename(order.probe.scratch)}-{self._index}"),
            owner_pid=os.getpid(),
            outputs=list(dict.fromkeys([*order.probe.outputs, *map(str, job.outputs(rendered.folder))])),
            held_before_bytes=gpus.held_bytes(),
        )
        request = LaunchRequest(job=rendered, probe=policy.for_follower(config, job))
        return TrialLaunch(request, HostMemory(job.environment), job.secrets)

    def _report_on(self, launch: Launch) -> list[Event]:
        """Until the leader has a new order, which is to stop or to leave. Gives the last events."""
        with contextlib.closing(launch):
            told_at = 0.0
            while self._orders.empty():
                if (events := launch.poll()) or time.monotonic() - told_at > _BEAT_SECONDS:
                    self._send_news(events)
                    told_at = time.monotonic()
            return launch.last_events()

    def _send_news(self, events: list[Event]) -> None:
        self._send(News(events=list(map(to_record, events)), sent_at=time.time()))
