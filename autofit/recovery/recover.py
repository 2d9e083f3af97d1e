"""From a crash to the config and the checkpoint with which the training goes on, or to why it cannot."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autofit.core.recovery import LateFailure, Resume
from autofit.core.result import Result
from autofit.core.trial import Purpose, Request
from autofit.engines.base import SHARDING_OR_OFFLOAD
from autofit.guards.resumption import Finding, Lapse
from autofit.knobs import SPLIT
from autofit.recovery import checkpoints
from autofit.recovery.checkpoints import Checkpoint, Flaw
from autofit.recovery.leaner import Found, LeanerSearch
from autofit.recovery.proof import prove
from autofit.recovery.record import Record, RecordFolder
from autofit.report import recoveries
from autofit.report.progress import say
from autofit.store.reads import Reads
from autofit.tuning.budget import Budget
from autofit.tuning.checkpoints import find
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches

ANEW_SECONDS = 15 * 60  # of training, that may be done again from the start
_MOST_CHECKPOINTS = 3
_MOST_PROOFS = 6


@dataclass(frozen=True, kw_only=True)
class Way:
    """How the training can go on. With a `reason` it cannot, and the rest is for the next submission."""

    reason: str = ""
    leaner: Found | None = None  # None keeps the config
    checkpoint: Checkpoint | None = None
    resume: Resume | None = None
    finding: Finding = field(default_factory=Finding)


class Recovering:
    """The trials after one crash. Without a `failure` the job was only interrupted, and keeps its config."""

    def __init__(self, context: Context, record: Record, failure: LateFailure | None, exits: contextlib.ExitStack):
        assert record.result.facts
        self._context = context
        self._record = record
        self._facts = record.result.facts
        self._home = RecordFolder(context.folder, record.name)
        self._failure = failure
        self._failures = [*record.failures, failure] if failure else []
        budget = Budget(context.options.time_budget_seconds, context.job.environment)
        self.launches = Launches(context, budget)
        exits.callback(self.launches.sandboxing.close)
        self._stored = [trial for trial in context.folder.read_trials(1) if trial.number in record.trials]
        if self._stored and self._stored[0].request.purpose is Purpose.AS_GIVEN:
            self.launches.trials = list(self._stored)
            self.launches.reads = context.archive.read_reads(record.result.reads) or Reads()
            if failure and failure.neighbour_bytes:  # so that no later search takes these trials for its own
                self.launches.reads = replace(self.launches.reads, name=Reads().name)
                context.archive.write_reads(self.launches.reads)
        self._search = LeanerSearch(context, self.launches, budget, exits)

    @functools.cached_property
    def patterns(self) -> list[str]:
        """Of its checkpoints. Where those that are known match nothing, a trial shows where this very run saves."""
        record = self._record
        if not (record.has_shown_patterns or any(checkpoints.matching(record.patterns))):
            if self.launches.trials:
                self.launches.run(Request.alone(Purpose.CONFIRM, record.result.candidate), self.launches.problem())
            else:
                self.launches.run_as_given()
            record.patterns += checkpoints.patterns_of(self.launches.trials[-1].facts)
            record.has_shown_patterns = True
        return record.patterns

    @functools.cached_property
    def _all_checkpoints(self) -> list[Checkpoint]:
        """Newest first, and with those of other runs."""
        candidate = self._record.result.candidate
        found = (checkpoints.read(path, candidate, self._facts) for path in checkpoints.matching(self.patterns))
        return sorted(found, key=lambda one: (one.saved.update or 0, one.written_at), reverse=True)

    @functools.cached_property
    def own_checkpoints(self) -> list[Checkpoint]:
        """Newest first. A launch that has begun from the first update has left those of earlier launches behind."""
        record = self._record
        own = [
            one
            for one in self._all_checkpoints
            if one.written_at >= record.began_at
            and checkpoints.is_surely_own(one.path, record.began_at, record.starts, record.slurm_jobs)
        ]
        new = [one for one in own if one.written_at >= record.launched_at]
        return new if any(one.flaw is None for one in new) else own

    def _named_checkpoints(self) -> list[Checkpoint]:
        """That the user has told it to resume from. Weights alone are only where it starts."""
        named = [setting.value for setting in self._context.job.settings if setting.names_checkpoint]
        path = find(named, (), of_trainer=bool(self._facts.trainer))
        found = [checkpoints.read(path, self._record.result.candidate, self._facts)] if path else []
        return [one for one in found if one.flaw is None]

    def find_way(self, seconds_trained: float) -> Way:
        own = self.own_checkpoints
        complete = [one for one in own if one.flaw is None]
        for one in own[: own.index(complete[0]) if complete else _MOST_CHECKPOINTS]:
            say(f"passing over {recoveries.shown(one.path)}: {one.flaw and one.flaw.value}")
        if complete := complete or self._named_checkpoints():
            way = self._resume(complete[:_MOST_CHECKPOINTS])
        elif kept := [one for one in own if one.flaw is Flaw.NO_OPTIMIZER]:
            way = Way(reason=recoveries.no_optimizer(kept[0].path), checkpoint=kept[0])
        elif self._has_foreign_output():
            # The job may resume from that by itself when it is submitted again.
            has_checkpoints = bool(self._all_checkpoints)
            leaner = self._leaner(resumes=has_checkpoints, held=SPLIT if has_checkpoints else ())
            return Way(reason=recoveries.FOREIGN_OUTPUT, leaner=leaner)
        elif seconds_trained > ANEW_SECONDS:
            way = Way(reason=recoveries.too_late(seconds_trained), checkpoint=next(iter(own), None))
        else:
            leaner = self._leaner(resumes=False)
            return Way(leaner=leaner, reason="" if leaner else recoveries.NOTHING_LEANER)
        return replace(way, leaner=self._leaner(resumes=False)) if way.reason else way

    def _has_foreign_output(self) -> bool:
        others = (one for one in self._all_checkpoints if one not in self.own_checkpoints)
        is_new = self._record.began_at.__le__
        return self._record.had_output or any(
            is_new(one.written_at) or not checkpoints.is_in_version(one.path) for one in others
        )

    def _leaner(self, *, resumes: bool, held: Sequence[str] = ()) -> Found | None:
        return self._search.find(self._failures, resumes=resumes, held=held) if self._failures else None

    def _may_keep_config(self, checkpoint: Checkpoint) -> bool:
        """A new process is rid of a leak, and a neighbour may have left. Otherwise it would fail in the same place."""
        if self._failure is None:
            return True
        has_got_on = checkpoint.written_at > self._record.started_at
        return len(self._failures) == len(self._record.failures) + 1 and bool(
            has_got_on or self._failure.neighbour_bytes
        )

    def _resume(self, complete: list[Checkpoint]) -> Way:
        context = self._context
        last = complete[0]
        held = list(SPLIT) if context.job.opened(self._facts).framework.resumes_only_own_split() else []
        reasons = []
        for _ in range(_MOST_PROOFS):
            checkpoint = complete[0]
            leaner = self._leaner(resumes=True, held=held)
            if leaner is None and not self._may_keep_config(checkpoint):
                reasons.append(recoveries.NOTHING_LOADS)
                break
            result: Result = leaner.result if leaner else self._record.result
            path = checkpoints.for_micro_batch(checkpoint, result.candidate.micro_batch, self._home.path)
            resume = Resume(path=str(path), place=context.options.resume_place)
            say(f"checking that it resumes from {recoveries.shown(checkpoint.path)}")
            proof = prove(context, self.launches, result, checkpoint, resume)
            finding = proof.finding
            if finding.lapse is None:
                return Way(leaner=leaner, checkpoint=checkpoint, resume=resume, finding=finding)
            say(f"  {finding.reason}")
            if proof.ran_out and self._failures:
                self._failures.append(LateFailure(candidate=result.candidate, verdict=proof.ran_out))
                continue
            reasons.append(recoveries.does_not_resume(checkpoint.path, finding, self._has_resume_setting()))
            suspects = SPLIT if finding.may_follow_split else SHARDING_OR_OFFLOAD
            is_ignored = finding.lapse is Lapse.IGNORED
            if not is_ignored and any(result.candidate[k] != self._record.result.candidate[k] for k in suspects):
                held += suspects
                continue
            complete = complete[1:]
            if is_ignored or not complete:
                break
        kept = last if last in self.own_checkpoints else None
        return Way(reason=next(iter(reasons), recoveries.NOTHING_LOADS), checkpoint=kept)

    def _has_resume_setting(self) -> bool:
        framework = self._context.job.opened(self._facts).framework
        return bool(framework.resume_setting(self._context.options.resume_place))
