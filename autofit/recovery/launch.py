"""`launch --recover` on the leader: starts a supervised training, anew or after a crash."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from autofit.core.facts import CHECKPOINT_SUFFIXES
from autofit.core.recovery import Crash, Resume
from autofit.core.result import Result, Status
from autofit.hardware import slurm
from autofit.recovery import cause
from autofit.recovery.record import Record, RecordFolder, has_content
from autofit.report import recoveries
from autofit.report.progress import say
from autofit.store import fingerprint
from autofit.store.reads import Kind
from autofit.supervise.order import Restart, Supervision
from autofit.tuning import handover, reuse
from autofit.tuning.context import Context
from autofit.tuning.tune import tune


class SupervisedLaunch:
    """`run` gives an exit status, unless this process becomes the supervisor."""

    def __init__(self, context: Context, supervision: Supervision, print_result: Callable[[Result], None]) -> None:
        self._context = context
        self._supervision = supervision
        self._print_result = print_result
        self._name = fingerprint.training(context.job)
        self._home = RecordFolder(context.folder, self._name)

    def run(self, restart: Restart | None) -> int:
        context = self._context
        record = self._home.read()
        changes = self._changes_since(record) if record else "its settings"
        if restart:
            say(recoveries.crashed(restart.crash))
            if record is None or changes:
                say(recoveries.edited(changes))
                return restart.crash.status
            record.crash = restart.crash
            return self._recover(record, restart.restarts + 1) or restart.crash.status
        earlier = None if changes or (context.options.retune and not reuse.has_retuned(context)) else record
        if earlier and self._is_unfinished(earlier) and (status := self._recover(earlier, 0)):
            return status
        result = tune(context)
        self._print_result(result)
        if not handover.may_train(context, result):
            return result.status.exit
        if result.status is not Status.VETTED:
            say("warning: a job that is not vetted is not recovered either")
            handover.train(context, result)
        self._begin(result, earlier)

    def _changes_since(self, record: Record) -> str:
        """Another script or config would not go on with the same training."""
        assert record.result.facts
        now = self._context.fingerprint(record.result.facts.sources)
        changes = [
            change for change in fingerprint.differences(record.fingerprint, now) if change.kind is not Kind.MACHINE
        ]
        return reuse.describe_changes([change for change in changes if not change.what.endswith(CHECKPOINT_SUFFIXES)])

    def _is_unfinished(self, record: Record) -> bool:
        """Whether this launch is to go on where an earlier one has ended."""
        environment = self._context.job.environment
        if record.crash is None and self._home.running_marker.exists():
            record.crash = cause.killed_by_slurm(record, environment)
        if record.crash:
            say(f"its last launch has not finished: {recoveries.crashed(record.crash)}")
        is_requeued = slurm.is_requeued(environment) and slurm.job_id(environment) in record.slurm_jobs
        return bool(record.crash or (is_requeued and record.recoveries))

    def _recover(self, record: Record, restarts: int) -> int | None:
        """`restarts` counts this one, and is 0 in a new launch. None leaves the job to start as it usually does."""
        from autofit.recovery.aftermath import Aftermath  # it imports the search

        context = self._context
        context.folder.lock(on_wait=lambda: say(f"waiting for another autofit that is using {context.folder}"))
        self._home.running_marker.unlink(missing_ok=True)
        self._home.write(record)
        crash: Crash | None = record.crash
        way = Aftermath(context, record).settle(restarts)
        if way is None:
            return None
        if not restarts:
            self._print_result(record.result)
        if way.reason:
            return crash.status if crash else Status.JOB_FAILED.exit
        if way.resume is None:
            self._set_output_aside(record)
        self._start(record, way.resume, restarts)

    def _set_output_aside(self, record: Record) -> None:
        """Many Trainer scripts refuse a folder that is not empty, or resume from whatever is in it."""
        assert record.result.facts
        named = {
            os.path.basename(os.path.normpath(one.value)) for one in self._context.job.settings if one.is_output_folder
        }
        for output in self._context.job.outputs() if record.result.facts.trainer else ():
            if output.name in named and has_content(output) and not self._context.folder.path.is_relative_to(output):
                names = (output.with_name(f"{output.name}.failed-{number}") for number in itertools.count(1))
                aside = next(name for name in names if not os.path.lexists(name))
                with contextlib.suppress(OSError):  # a mount point
                    output.rename(aside)
                    output.mkdir()
                    say(f"what it had written is now in {recoveries.shown(aside)}")

    def _begin(self, result: Result, earlier: Record | None) -> NoReturn:
        """A job that resumes by itself, as after a time limit, keeps the checkpoints of its earlier launches."""
        context = self._context
        assert result.facts
        framework = context.job.opened(result.facts).framework
        has_setting = bool(framework.resume_setting(context.options.resume_place))
        if warning := recoveries.nothing_to_resume(result, has_setting):
            say(f"warning: {warning}")
        first = context.folder.read_state().first_trial
        record = Record(
            name=self._name,
            result=result,
            trials=context.folder.trial_numbers(first, result.reads),
            fingerprint=context.fingerprint(result.facts.sources),
            began_at=time.time(),
            had_output=any(map(has_content, context.outputs(result.facts))),
        )
        if earlier and earlier.result.knobs == result.knobs:
            record = replace(record, began_at=earlier.began_at, starts=earlier.starts, slurm_jobs=earlier.slurm_jobs)
        self._start(record, None, 0)

    def _start(self, record: Record, resume: Resume | None, restarts: int) -> NoReturn:
        context = self._context
        environment = context.job.environment
        record.started_at = time.time()
        record.launched_at = record.launched_at if restarts else record.started_at
        record.starts += 1
        record.held_bytes = record.held_bytes if restarts else context.held_bytes
        record.crash = None
        record.is_crash_told = False
        if job_id := slurm.job_id(environment):
            record.slurm_jobs = list(dict.fromkeys([*record.slurm_jobs, job_id]))
            record.slurm_step = slurm.step_id(environment)
            record.log = slurm.log_file(environment)
            record.log_bytes = cause.size_of(record.log)
        self._home.write(record)
        self._home.running_marker.touch()
        reuse.note_start(context, record.result)
        # config/ is run.sh's, which has no checkpoint to resume from and may have another config.
        request, held_fd = handover.prepare(
            context, record.result, self._home.config if record.recoveries else None, resume
        )
        links = context.leader.hand_over(request, restarts)
        say(recoveries.starting(restarts, context.options.recover or 0))
        self._supervision.become(
            request.job.command,
            request.job.environment,
            node=context.nodes[0].name if links else "",
            restarts=restarts,
            leads=True,
            links=links,
            record=str(self._home.record_file),
            marker=str(self._home.running_marker),
            held_fds=() if held_fd is None else (held_fd,),
        )
