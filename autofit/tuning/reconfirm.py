"""After a change to the job: one launch of the stored winner, which saves a new search if it still holds."""

from __future__ import annotations

import dataclasses
import math

from autofit.core.answer import Answer
from autofit.core.candidate import Candidate
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.result import Result
from autofit.core.serial import build
from autofit.core.trial import Purpose, Request, Trial, Verdict
from autofit.engines import engine_of
from autofit.guards import loop
from autofit.guards.gradients import disagreement, same_start
from autofit.report import words
from autofit.report.progress import say
from autofit.search import split_check
from autofit.store.reads import Kind
from autofit.tuning import conclusion
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches
from autofit.tuning.reuse import Match, told

_FOLLOWED = ("cutoff", "eval_batch")  # the job's own new value is kept, where the winner had its old one
_ROOMIER = 1.25  # with this much more memory to spare, a faster config is likely to fit


class OutdatedError(Exception):
    """Why only a new search will do."""


def reconfirm(context: Context, match: Match, launches: Launches) -> Result | None:
    try:
        return _Reconfirmation(context, match, launches).run()
    except OutdatedError as reason:
        say(f"a new search begins, since {reason}")
        return None


class _Reconfirmation:
    def __init__(self, context: Context, match: Match, launches: Launches) -> None:
        assert match.result.facts and match.result.as_given
        self._context, self._match, self._launches, self._stored = context, match, launches, match.result
        self._facts = context.with_stated_clipping(match.result.facts)
        self._given, self._winner = match.result.as_given.candidate, build(Candidate, match.result.knobs)
        self._kinds = {change.kind for change in match.changes}
        self._trials: list[Trial] = []

    def run(self) -> Result:
        self._follow_settings()
        problem = self._context.problem(self._facts, self._given)
        if problem.topology.global_batch(self._winner.samples_per_rank) != problem.global_batch:
            raise OutdatedError("the stored config does not keep the global batch")
        confirmed = self._launch(
            Request(purpose=Purpose.CONFIRM, candidates=(self._winner,), window=self._winner.accumulation), problem
        )
        outcome = next(iter(confirmed.outcomes), None)
        if outcome is None or outcome.verdict is not Verdict.FITS:
            raise OutdatedError(f"the stored config is now {words.verdict(outcome) if outcome else 'not measurable'}")
        self._check_same_job(confirmed)
        problem = self._context.problem(self._todays_facts(confirmed.facts), self._given)
        answer = self._check_same_training(confirmed, problem)
        return conclusion.confirmed_again(self._stored, answer, problem, self._trials, told(self._match.changes))

    def _launch(self, request: Request, problem: Problem) -> Trial:
        if not self._launches.has_time():
            raise OutdatedError("there is no time for a confirmation")
        self._trials.append(self._launches.run(request, problem, self._trials))
        return self._trials[-1]

    def _follow_settings(self) -> None:
        """The winner is written over the job's settings, and would hide a change to them."""
        now, reads = self._context.job.stated(self._facts), self._match.reads
        before = reads.stated if reads else {knob: self._given[knob] for knob in now}
        if Kind.SPLIT in self._kinds and self._winner.micro_batch != self._given.micro_batch:
            raise OutdatedError("the job asks for another batch")
        if self._context.world_size not in (None, self._stored.world_size):
            raise OutdatedError("it has another number of ranks")
        for knob in sorted(knob for knob in {*before, *now} if before.get(knob) != now.get(knob)):
            if knob not in _FOLLOWED or knob not in now or self._winner[knob] != self._given[knob]:
                raise OutdatedError(f"the job asks for another {knob}")
            self._given, self._winner = (config.replace(**{knob: now[knob]}) for config in (self._given, self._winner))

    def _check_same_job(self, confirmed: Trial) -> None:
        before, now, memory = self._facts, confirmed.facts, confirmed.outcomes[0].memory
        defaults = {flag.names: flag.default for flag in before.flags}
        overridden = (flag for flag in now.flags if flag.value != flag.default and flag.names in defaults)
        set_by_job = {setting.name for setting in self._context.job.settings()}
        if any(defaults[flag.names] != flag.default and flag.dest not in set_by_job for flag in overridden):
            raise OutdatedError("the script has other defaults for what was tuned")
        if any(now.keys.get(key, default) != default for key, default in before.keys.items()):
            raise OutdatedError("the script has other defaults")
        if engine_of(self._winner) is not engine_of(self._given) and now.training:
            asked = now.trainer.max_grad_norm or 0.0 if now.trainer else now.training.script_clipping
            if before.engine_clipping in (None, "auto") and not math.isclose(asked, now.training.clipping):
                raise OutdatedError("the job asks for other gradient clipping")
        if before.model and now.model and before.model.parameters != now.model.parameters:
            raise OutdatedError("it is another model")
        stored = self._stored
        if memory and stored.peak_device_bytes and self._winner != self._given:
            more_capacity = (memory.capacity_bytes or math.inf) / (stored.device_capacity_bytes or math.inf)
            if more_capacity * stored.peak_device_bytes / max(memory.device_bytes, 1) > _ROOMIER:
                raise OutdatedError("there is now room for a faster config")

    def _todays_facts(self, seen: Facts) -> Facts:
        """The knobs stay as the job gives them, not as the winner set them."""
        trainer = self._facts.trainer
        if trainer and seen.trainer:
            length = {name: getattr(seen.trainer, name) for name in ("max_steps", "num_train_epochs")}
            trainer = dataclasses.replace(trainer, **length)
        return dataclasses.replace(
            self._facts, trainer=trainer, data=seen.data, device=seen.device, sources=seen.sources
        )

    def _check_same_training(self, confirmed: Trial, problem: Problem) -> Answer:
        stored, winner = self._stored, self._winner
        if self._loop_holds(confirmed):
            return Answer(confirmed=confirmed, gradients_agree="gradients" in stored.checked)
        if not split_check.applies(winner, self._given) or "micro_batch" in stored.changes_training:
            return Answer(confirmed=confirmed)
        while (found := split_check.check(confirmed, self._trials, problem)).request:
            self._launch(found.request, problem)
        if found.objection:
            raise OutdatedError(found.objection.cause)
        only_split = winner.replace(micro_batch=self._given.micro_batch, accumulation=self._given.accumulation)
        return Answer(confirmed=confirmed, gradients_agree=found.gradients_agree and only_split == self._given)

    def _loop_holds(self, confirmed: Trial) -> bool:
        """Whether what was shown of the stored winner's training still stands."""
        before, now = self._stored.loop, confirmed.loop
        if before is None or now is None:
            return False
        if not self._kinds & {Kind.CODE, Kind.SETTING}:
            return True
        if confirmed.variant != self._stored.variant:  # a new learning rate would hide one that now follows the split
            return False
        before = dataclasses.replace(
            before, settings={k: v for k, v in before.settings.items() if k != "gradient clipping"}
        )
        if loop.settings_differ(before, now, ""):
            return False
        same_weights = not (before.gradient and now.gradient) or same_start(before.gradient, now.gradient)
        rows = [facts.data and facts.data.rows for facts in (self._facts, confirmed.facts)]
        if Kind.CODE not in self._kinds and not (before.samples == now.samples and same_weights and rows[0] == rows[1]):
            return True  # the setting chose other data or weights, which explains another gradient
        if loop.course_differs(before, now, "") or not (before.gradient and now.gradient):
            return False
        bits, terms = self._facts.compute_bits, self._winner.accumulation
        return before.samples == now.samples and not disagreement(before.gradient, now.gradient, bits, terms)
