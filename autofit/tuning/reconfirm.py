"""After a change to the job: one launch of the stored winner, which saves a new search if it still holds."""

import math
from dataclasses import replace

from autofit.core.answer import Answer
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.result import Result
from autofit.core.trial import Purpose, Request, Trial, Verdict
from autofit.engines import engine_of
from autofit.guards import loop
from autofit.guards.gradients import disagreement, same_start
from autofit.knobs import SPLIT, batches_of
from autofit.probe.facts import CLIPPING
from autofit.report import phrases
from autofit.report.progress import say
from autofit.search import split_check
from autofit.store.reads import Kind
from autofit.tuning import conclusion
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches
from autofit.tuning.reuse import Match, describe_changes

_FOLLOWED = ("cutoff", "eval_batch")  # the job's own new value is kept, where the winner had its old one
_ROOMIER = 1.25  # with this much more memory to spare, a faster config is likely to fit


class OutdatedError(Exception):
    """Why only a new search will do."""


def reconfirm(context: Context, match: Match, launches: Launches) -> Result | None:
    say(f"the stored result no longer holds as it is. Changed: {describe_changes(match.changes)}")
    try:
        return _Reconfirmation(context, match, launches).run()
    except OutdatedError as reason:
        say(f"a new search begins, since {reason}")
        return None


class _Reconfirmation:
    """One attempt to show that a stored winner still fits, and still trains as the job does."""

    def __init__(self, context: Context, match: Match, launches: Launches) -> None:
        assert match.result.facts and match.result.as_given
        self._context = context
        self._match = match
        self._launches = launches
        self._stored = match.result
        self._facts = _with_stated_clipping(match.result.facts, context)
        self._given = match.result.as_given.candidate
        self._winner = match.result.candidate
        self._kinds = {change.kind for change in match.changes}

    def run(self) -> Result:
        self._follow_settings()
        problem = self._context.problem(self._facts, self._given)
        if problem.topology.batch_of(self._winner) != problem.global_batch:
            raise OutdatedError("the stored config does not keep the global batch")
        confirmed = self._launch(Request.alone(Purpose.CONFIRM, self._winner), problem)
        if not confirmed.outcomes:
            raise OutdatedError("the stored config is now not measurable")
        if confirmed.outcomes[0].verdict is not Verdict.FITS:
            raise OutdatedError(f"the stored config is now {phrases.verdict(confirmed.outcomes[0])}")
        self._check_same_job(confirmed)
        problem = self._context.problem(self._todays_facts(confirmed.facts), self._given)
        answer = self._check_same_training(confirmed, problem)
        changed = describe_changes(self._match.changes)
        return conclusion.confirmed_again(self._stored, answer, problem, self._launches.trials, changed)

    def _launch(self, request: Request, problem: Problem) -> Trial:
        if not self._launches.run(request, problem):
            raise OutdatedError("there is no time for a confirmation")
        return self._launches.trials[-1]

    def _follow_settings(self) -> None:
        """The winner is written over the job's settings, and would hide a change to them."""
        now = self._context.job.stated(self._facts)
        before = self._match.reads.stated if self._match.reads else {knob: self._given[knob] for knob in now}
        if Kind.SPLIT in self._kinds and self._winner.changes_from(self._given).keys() & SPLIT:
            raise OutdatedError("the job asks for another batch")
        is_dealt_anew = self._winner["padding"] == "rebalanced" or self._winner.sequence_ranks > 1
        if is_dealt_anew and batches_of(self._winner) != batches_of(self._given) and self._kinds - {Kind.MACHINE}:
            # That rests on the job's own order, collator and loss, which only a launch as given shows.
            raise OutdatedError("the stored config deals the samples out anew, and must be held against today's job")
        if self._context.world_size not in (None, self._stored.world_size):
            raise OutdatedError("it has another number of ranks")
        # A winner that was stored before some knob existed does not write that knob, so it hides no change to it.
        for knob in sorted(knob for knob in self._winner if before.get(knob) != now.get(knob)):
            if knob not in _FOLLOWED or knob not in now or self._winner[knob] != self._given[knob]:
                raise OutdatedError(f"the job asks for another {knob}")
            self._given = self._given.replace(**{knob: now[knob]})
            self._winner = self._winner.replace(**{knob: now[knob]})

    def _check_same_job(self, confirmed: Trial) -> None:
        before = self._facts
        now = confirmed.facts
        defaults = {flag.names: flag.default for flag in before.flags}
        overridden = (flag for flag in now.flags if flag.value != flag.default and flag.names in defaults)
        set_by_job = {setting.name for setting in self._context.job.settings}
        if any(defaults[flag.names] != flag.default and flag.dest not in set_by_job for flag in overridden):
            raise OutdatedError("the script has other defaults for what was tuned")
        if any(now.keys.get(key, default) != default for key, default in before.keys.items()):
            raise OutdatedError("the script has other defaults")
        if engine_of(self._winner) is not engine_of(self._given) and now.training:
            asked = now.trainer.max_grad_norm if now.trainer else now.training.script_clipping
            if before.engine_clipping in (None, "auto") and not math.isclose(asked or 0.0, now.training.clipping):
                raise OutdatedError("the job asks for other gradient clipping")
        if before.model and now.model and before.model.parameters != now.model.parameters:
            raise OutdatedError("it is another model")
        stored = self._stored
        memory = confirmed.outcomes[0].memory
        if memory and stored.peak_device_bytes and self._winner != self._given:
            more_capacity = (memory.capacity_bytes or math.inf) / (stored.device_capacity_bytes or math.inf)
            if more_capacity * stored.peak_device_bytes / max(memory.device_bytes, 1) > _ROOMIER:
                raise OutdatedError("there is now room for a faster config")

    def _todays_facts(self, seen: Facts) -> Facts:
        """The knobs stay as the job gives them, not as the winner set them."""
        trainer = self._facts.trainer
        if trainer and seen.trainer:
            trainer = replace(trainer, max_steps=seen.trainer.max_steps, num_train_epochs=seen.trainer.num_train_epochs)
        facts = replace(self._facts, trainer=trainer, data=seen.data, device=seen.device, sources=seen.sources)
        return replace(facts, beside_config=seen.beside_config)

    def _check_same_training(self, confirmed: Trial, problem: Problem) -> Answer:
        if self._loop_holds(confirmed):
            return Answer(confirmed=confirmed, gradients_agree="gradients" in self._stored.checked)
        if not split_check.applies(self._winner, self._given) or "micro_batch" in self._stored.changes_training:
            return Answer(confirmed=confirmed)
        while (found := split_check.check(confirmed, self._launches.trials, problem)).request:
            self._launch(found.request, problem)
        if found.objection:
            raise OutdatedError(found.objection.cause)
        only_split = self._winner.changes_from(self._given).keys() <= set(SPLIT)
        return Answer(confirmed=confirmed, gradients_agree=found.gradients_agree and only_split)

    def _loop_holds(self, confirmed: Trial) -> bool:
        """Whether what was shown of the stored winner's training still stands."""
        before = self._stored.loop
        now = confirmed.loop
        if before is None or now is None:
            return False
        if not self._kinds & {Kind.CODE, Kind.SETTING}:
            return True
        if confirmed.variant != self._stored.variant:  # a new learning rate would hide one that now follows the split
            return False
        settings = {name: value for name, value in before.settings.items() if name != CLIPPING}
        before = replace(before, settings=settings)
        if loop.settings_differ(before, now, ""):
            return False
        same_weights = not (before.gradient and now.gradient) or same_start(before.gradient, now.gradient)
        rows = {facts.data.rows if facts.data else None for facts in (self._facts, confirmed.facts)}
        if Kind.CODE not in self._kinds and not (before.samples == now.samples and same_weights and len(rows) == 1):
            return True  # the setting chose other data or weights, which explains another gradient
        if loop.course_differs(before, now, "") or not (before.gradient and now.gradient):
            return False
        difference = disagreement(before.gradient, now.gradient, self._facts.compute_bits, self._winner.accumulation)
        return before.samples == now.samples and not difference


def _with_stated_clipping(facts: Facts, context: Context) -> Facts:
    """A DeepSpeed config that autofit makes has the job's clipping in it, as a number."""
    stated = [setting.clipping for setting in context.job.settings if setting.clipping is not None]
    if not stated or isinstance(facts.engine_clipping, (int, float)):
        return facts
    if facts.trainer:
        facts = replace(facts, trainer=replace(facts.trainer, max_grad_norm=stated[0]))
    if facts.training:
        facts = replace(facts, training=replace(facts.training, clipping=stated[0]))
    return facts
