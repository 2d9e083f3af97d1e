"""`launch --recover` on the leader: starts a supervised training, anew or after a crash."""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from autofit.core.errors import UsageError
from autofit.core.recovery import Crash, Resume
from autofit.core.result import Result, Status
from autofit.hardware import slurm
from autofit.recovery import cause, changes, checkpoints
from autofit.recovery.record import Record, RecordFolder, has_content
from autofit.report import recoveries
from autofit.report.progress import say
from autofit.store import fingerprint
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
        return self._after_crash(restart) if restart else self._launch()

    def _after_crash(self, restart: Restart) -> int:
        crash = replace(restart.crash, message=self._context.secrets.hide(restart.crash.message))
        say(recoveries.crashed(crash))
        home = RecordFolder(self._context.folder, restart.training)
        record = home.read()
        if record is None or record.started_at != restart.started_at:
            say(recoveries.RECORD_LOST)
            return crash.status
        record.crash = crash
        if changed := changes.since(record, self._context) or ("its settings" if record.name != self._name else ""):
            home.write(record)
            say(recoveries.edited(changed))
            return crash.status
        return self._recover(record, restart.restarts + 1) or crash.status

    def _launch(self) -> int:
        context = self._context
        earlier = self._home.read()
        if earlier and changes.since(earlier, context):
            earlier = None
        if earlier and self._is_unfinished(earlier) and (status := self._recover(earlier, 0)):
            return status
        self._refuse_to_overwrite()
        first_trial = context.folder.next_number()
        result = tune(context, trains=True)
        self._print_result(result)
        if not handover.may_train(context, result):
            return result.status.exit
        if result.status is not Status.VETTED:
            say("warning: a job that is not vetted is not recovered either")
            handover.train(context, result)
        self._begin(result, earlier, first_trial)

    def _refuse_to_overwrite(self) -> None:
        """A job that was edited after a crash cannot be resumed as the same training, and must not lose it either."""
        job = self._context.job
        if any(setting.names_checkpoint for setting in job.settings):
            return
        for home in RecordFolder.all_in(self._context.folder):
            record = home.read()
            if record and (record.crash or record.recoveries) and record.result.facts:
                has_same_output = record.name == self._name or set(record.patterns) & set(checkpoints.named_by(job))
                found = checkpoints.whole_since(record) if has_same_output else None
                if found and (changed := changes.since(record, self._context) or record.name != self._name):
                    raise UsageError(
                        *recoveries.would_overwrite(found.path, "its settings" if changed is True else changed)
                    )

    def _is_unfinished(self, record: Record) -> bool:
        """Whether this launch is to go on where an earlier one has ended."""
        environment = self._context.job.environment
        if record.crash is None and self._home.running_marker.exists():
            record.crash = cause.killed_by_slurm(record, environment)
        if record.crash:
            say(f"its last launch has not finished: {recoveries.crashed(record.crash)}")
        return bool(record.crash or record.recoveries)

    def _recover(self, record: Record, restarts: int) -> int | None:
        """`restarts` counts this one, and is 0 in a new launch. None leaves the job to start as it usually does."""
        from autofit.recovery.aftermath import Aftermath  # it imports the search

        context = self._context
        context.folder.lock(on_wait=lambda: say(f"waiting for another autofit that is using {context.folder}"))
        self._home.running_marker.unlink(missing_ok=True)
        self._home.write(record)
        crash: Crash | None = record.crash
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # SLURM's warning of the time limit was meant for the training
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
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
        outputs = checkpoints.named_outputs(self._context.job) if record.result.facts.trainer else ()
        for output in outputs:
            if has_content(output) and not self._context.folder.path.is_relative_to(output):
                names = (output.with_name(f"{output.name}.failed-{number}") for number in itertools.count(1))
                aside = next(name for name in names if not os.path.lexists(name))
                with contextlib.suppress(OSError):  # a mount point
                    output.rename(aside)
                    output.mkdir()
                    say(f"what it had written is now in {recoveries.shown(aside)}")

    def _begin(self, result: Result, earlier: Record | None, first_trial: int) -> NoReturn:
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
            patterns=checkpoints.named_by(context.job) if result.facts.trainer else [],
            had_output=any(map(has_content, context.outputs(result.facts))),
        )
        # Only a trial of this very launch tells: a script may name the folder after its seed, or after a variable.
        if context.folder.next_number() > first_trial:
            seen = (checkpoints.patterns_of(trial.facts) for trial in context.folder.read_trials(first_trial))
            record.patterns = list(dict.fromkeys(itertools.chain(record.patterns, *seen)))
            record.has_shown_patterns = True
        try:
            self._home.write(record)
        except OSError as error:
            say(f"warning: cannot write {error.filename}: {error.strerror}. So the training runs without --recover")
            handover.train(context, result)
        self._home.guard.unlink(missing_ok=True)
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
            training=record.name,
            started_at=record.started_at,
            leads=True,
            links=links,
            record=str(self._home.record_file),
            marker=str(self._home.running_marker),
            held_fds=() if held_fd is None else (held_fd,),
        )
