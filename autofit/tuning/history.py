"""The trials of one search: those that are stored, and the running of more."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from autofit.core.problem import Problem
from autofit.core.trial import Purpose, Request, Trial, Verdict
from autofit.store import fingerprint
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches

_SAY_NOTHING = (Verdict.CUT_SHORT, Verdict.OUTSIDE_FAULT)


class TrialHistory:
    """The trials of today's job, from the job as given on. The search is a function of them."""

    def __init__(self, context: Context, launches: Launches, first: int) -> None:
        self._context = context
        self._launches = launches
        self.all = self._stored(first)

    def _stored(self, first: int) -> list[Trial]:
        """A job that broke down is tried anew: the user may have mended something that no fingerprint shows."""
        context = self._context
        stored = context.folder.read_trials(first)
        for own in reversed([trial for trial in stored if trial.request.purpose is Purpose.AS_GIVEN]):
            if not own.outcomes or own.outcomes[0].verdict.is_breakdown or own.outcomes[0].verdict in _SAY_NOTHING:
                continue
            if own.fingerprint != fingerprint.digest(context.fingerprint(own.facts.sources)):
                continue
            today = context.job.given(own.facts)
            if any(value is not None and knob not in own.request.launched for knob, value in today.items()):
                continue  # it was stored before that knob existed, so its value in these trials is not known
            reads = context.archive.read_reads(own.reads)
            if reads and not context.changes_in(reads):
                self._launches.reads = reads
                return [trial for trial in stored if trial.reads == own.reads and self._still_holds(trial, own)]
        return []

    def _still_holds(self, trial: Trial, own: Trial) -> bool:
        """A new split was confirmed for one length and warm-up. Its memory and speed hold for any."""
        has_other_split = trial.request.launched.micro_batch != own.request.launched.micro_batch
        if trial.request.purpose is not Purpose.CONFIRM or not has_other_split:
            return True
        return trial.schedule == fingerprint.schedule(self._context.job, trial.facts)

    def problem(self) -> Problem:
        own = self.all[0]
        given = own.request.candidates[0]
        facts = own.facts
        for later in self.all[1:]:
            facts = facts.completed_by(later.facts, same_data=later.request.launched.cutoff == given.cutoff)
        if facts.trainer and own.length != fingerprint.length(self._context.job):
            facts = dataclasses.replace(facts, length_is_stale=True)
        return self._context.problem(facts, given)

    def model_config(self) -> Path | None:
        paths = (self._context.folder.model_config(trial.number) for trial in self.all)
        return next(filter(Path.is_file, paths), None)

    def run_as_given(self) -> Trial:
        self.all.append(self._launches.run_as_given())
        return self.all[0]

    def run(self, request: Request) -> bool:
        if not self._launches.has_time():
            return False
        self.all.append(self._launches.run(request, self.problem(), self.all))
        return True
