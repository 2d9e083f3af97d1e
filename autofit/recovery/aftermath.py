"""Runs a recovery's trials, and stores what came of them: the record, the corrected result, run.sh and the report."""

import contextlib
import datetime
import time
from dataclasses import replace

from autofit.core.errors import UsageError
from autofit.core.recovery import Crash, LateFailure, Recovery
from autofit.core.result import Result, now
from autofit.recovery import cause, checkpoints, scripts
from autofit.recovery.record import Record, RecordFolder
from autofit.recovery.recover import Recovering, Way
from autofit.report import recoveries
from autofit.report.progress import say
from autofit.store import archive
from autofit.store.folder import StoredFailure
from autofit.tuning import write_out
from autofit.tuning.context import Context

_MOST_TOLD = 20  # recoveries in one result


class Aftermath:
    """One crash of a training, or its requeue after one."""

    def __init__(self, context: Context, record: Record) -> None:
        self._context = context
        self._record = record
        self._home = RecordFolder(context.folder, record.name)
        self._first_trial = context.folder.next_number()

    def settle(self, restarts: int) -> Way | None:
        """`restarts` would count this one. None if a new launch, which has 0, finds no checkpoint to go on from."""
        context = self._context
        record = self._record
        crash = record.crash
        failure = cause.late_failure(crash, record, context.held_bytes) if crash else None
        if failure and failure.neighbour_bytes:
            say(recoveries.neighbour(failure.neighbour_bytes))
        stored = context.folder.read_result()
        with contextlib.ExitStack() as exits:
            recovering = Recovering(context, record, failure, exits)
            context.archive.keep(stored)
            context.folder.run_script.unlink(missing_ok=True)  # without its guard it would overwrite the checkpoints
            try:
                has_work = bool(recovering.own_checkpoints)
                way = Way()
                if restarts or has_work or (crash and not record.is_crash_told):
                    way = recovering.find_way(crash.time - record.launched_at if crash else 0)
            except BaseException as error:  # run.sh must be put back, and the checkpoints kept from run.sh
                way = Way(reason=recoveries.interrupted(error), checkpoint=checkpoints.whole_since(record))
                self._store(way, failure, recovering, stored, is_told=True)
                if isinstance(error, UsageError):
                    return way
                raise
        if not (restarts or has_work) and (record.is_crash_told or crash is None):
            self._home.guard.unlink(missing_ok=True)
            return None  # the tuning writes run.sh again
        if restarts > (context.options.recover or 0) and not way.reason:
            way = replace(way, reason=recoveries.used_up(context.options.recover or 0))
        starts_as_usual = not (restarts or has_work)
        self._store(way, failure, recovering, stored, is_told=not starts_as_usual)
        return None if starts_as_usual else way

    def _recovery(self, crash: Crash, failure: LateFailure, way: Way) -> Recovery:
        record = self._record
        checkpoint = way.checkpoint if way.resume else None
        update = way.finding.update
        # The work in a complete checkpoint is not lost, also where autofit cannot go on from it.
        whole = way.checkpoint if way.checkpoint and way.checkpoint.flaw is None else None
        since = max(whole.written_at, record.started_at) if whole else record.started_at
        kept_updates = update or (whole and whole.saved.update) or 0
        facts = record.result.facts
        last = whole.saved.last_update if whole else facts and facts.trainer and facts.trainer.max_steps
        reached = crash.bars.get(str(last))
        return Recovery(
            time=datetime.datetime.fromtimestamp(crash.time).astimezone().isoformat(timespec="seconds"),
            verdict=crash.verdict,
            phase=crash.phase,
            error=self._context.secrets.hide(recoveries.first_words(crash.message)),
            node=crash.node,
            rank=crash.rank,
            neighbour_bytes=failure.neighbour_bytes,
            before=failure.candidate,
            after=way.leaner.result.candidate if way.leaner else None,
            restarted=not way.reason,
            reason=self._context.secrets.hide(way.reason),
            checkpoint=recoveries.shown(checkpoint.path) if checkpoint else None,
            update=update,
            lost_seconds=round(max(crash.time - since, 0), 1),
            lost_updates=None if reached is None else max(reached - kept_updates, 0),
            launches=self._context.folder.next_number() - self._first_trial,
            seconds=round(time.time() - crash.time, 1),
            unchecked=way.finding.unchecked,
        )

    def _as_stored(self, found: Result, recovering: Recovering) -> Result:
        before = self._record.result
        assert found.facts and before.facts
        return replace(
            found,
            facts=replace(found.facts.without_lengths(), sources=before.facts.sources),
            fingerprint=before.fingerprint,
            steering=before.steering,
            reads=recovering.launches.reads.name,
            schedule=before.schedule,
            tuned_at=now(),
            sandbox=recovering.launches.sandboxing.facts or before.sandbox,
        )

    def _store(
        self, way: Way, failure: LateFailure | None, recovering: Recovering, stored: Result | None, is_told: bool
    ) -> None:
        context = self._context
        record = self._record
        is_ours = stored is not None and stored.fingerprint == record.result.fingerprint
        for_later = stored if stored and is_ours else record.result
        told = list(for_later.recoveries)
        if record.crash and failure:
            recovery = self._recovery(record.crash, failure, way)
            if record.is_crash_told:  # by a launch that could not go on from it
                told = [one for one in told if one.time != recovery.time]
                record.recoveries.pop()
            told = [*told, recovery][-_MOST_TOLD:]
            record.recoveries.append(recovery)
            record.is_crash_told = True
        going_on = self._as_stored(way.leaner.result, recovering) if way.leaner else record.result
        if way.leaner and failure and not failure.neighbour_bytes:
            for_later = going_on
            self._keep_as_evidence(way.leaner.failure)
        if recovering.launches.trials:
            record.trials = [trial.number for trial in recovering.launches.trials]
        guard: list[str] = []
        if way.checkpoint and way.resume:
            path = way.checkpoint.path
            guard = scripts.going_on(context, self._home, going_on, way.resume, path, recovering.patterns)
        elif way.checkpoint:
            guard = scripts.refusing(way.checkpoint.path)
        scripts.write_guard(self._home, guard)
        result, rendered = write_out.config_and_script(context, replace(for_later, recoveries=told), context.folder)
        result = replace(result, seal=archive.seal(result))
        context.archive.drop(result.fingerprint)
        if reads := context.archive.read_reads(result.reads):
            context.archive.keep_reads(reads)
        context.folder.write_result(result)
        context.archive.tidy(result)
        write_out.report(context, result, rendered)
        context.archive.keep(result)
        if not way.reason:
            record.result = replace(going_on, recoveries=told)
            record.failures += [failure] if failure else []
        self._home.write(record)
        if way.reason and not record.crash:
            say(recoveries.cannot_go_on(way.reason))
        if is_told and record.crash:
            say(recoveries.outcome(told[-1], str(context.folder), is_guarded=bool(guard)))

    def _keep_as_evidence(self, failure: LateFailure) -> None:
        state = self._context.folder.read_state()
        job = self._context.job_of(self._record.result.fingerprint)
        state.late_failures = [*state.late_failures, StoredFailure(job=job, failure=failure)][-_MOST_TOLD:]
        self._context.folder.write_state(state)
