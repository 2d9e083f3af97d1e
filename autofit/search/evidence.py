"""What the trials so far have shown to fit, and what they rule out: only what is sure to fail too."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from autofit.core.candidate import Candidate, Value
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Speed, Trial, Verdict
from autofit.engines import engine_of, value_of
from autofit.knobs import KNOBS, layout_of
from autofit.search.space import searched_knobs

Setting = tuple[str, Value]  # a knob, or "engine", with its value
# Under one engine, these are known to leave the host's memory about as it is. Any other knob may change it.
_DEVICE_ONLY = ("sharding", "attention", "fused_loss", "allocator", "fused_optimizer", "padding")


class Evidence:
    """The outcomes of all trials, as today's options judge them. `rejected` are winners that failed a later check."""

    def __init__(self, problem: Problem, trials: Sequence[Trial], rejected: Sequence[Outcome] = ()) -> None:
        self._problem = problem
        self._eval_batch = max(problem.options.pins.get("eval_batch", ()), default=problem.given.eval_batch)
        self._found = [(trial, judged) for trial in trials for o in trial.outcomes if (judged := self._judge(o))]
        self.may_shorten = self._accepts_shortened_updates()
        if not self.may_shorten:  # then their crashes say nothing about the candidates
            self._found = [(t, o) for t, o in self._found if not (_is_shortened(t) and o.verdict.is_breakdown)]
        self.outcomes = [outcome for _, outcome in self._found] + list(rejected)
        self._failures = [outcome for outcome in self.outcomes if outcome.verdict is not Verdict.FITS]
        self._breakdowns = [o for o in self._failures if o.verdict.is_breakdown and not o.may_lack_memory]
        self.swept = {layout_of(trial.request.launched) for trial in trials if trial.request.purpose is Purpose.SWEEP}
        self._suspects, self._culprits = self._blame_breakdowns()
        self.fits: dict[Candidate, Outcome] = {}
        # A sweep's measurement ranks a candidate better than any other, because its candidates took turns.
        for trial, outcome in sorted(self._found, key=lambda pair: pair[0].request.purpose is not Purpose.SWEEP):
            trains = outcome.verdict is Verdict.FITS or (outcome.phase == "eval" and outcome.memory is not None)
            if trains and trial.request.purpose is not Purpose.REFERENCE:
                self.fits.setdefault(self.key(outcome.candidate), outcome)

    def _judge(self, outcome: Outcome) -> Outcome | None:
        """A stored trial may have been judged with another --headroom. None if it now says nothing."""
        is_over = outcome.memory is not None and outcome.memory.exceeds(self._problem.options.headroom)
        if outcome.verdict is Verdict.FITS and is_over:
            return replace(outcome, verdict=Verdict.OVER_LIMIT, reason="it leaves too little headroom")
        if outcome.verdict is Verdict.CUT_SHORT or (outcome.verdict is Verdict.OVER_LIMIT and not is_over):
            return None
        return outcome

    def _accepts_shortened_updates(self) -> bool:
        """A script may check its own global batch. That shows as a crash in loading that only sweeps have."""
        if any(_is_shortened(trial) and outcome.phase != "load" for trial, outcome in self._found):
            return True
        crashes = [(_is_shortened(trial), o.reason) for trial, o in self._found if o.verdict is Verdict.CRASHED]
        return all((False, reason) in crashes for shortened, reason in crashes if shortened)

    def _blame_breakdowns(self) -> tuple[set[Setting], set[Setting]]:
        """Suspects are settings that have only ever broken down. Culprits explain a breakdown that came again."""
        knobs = {"micro_batch", "engine", *searched_knobs()} - {"cutoff"}  # shorter samples break nothing

        def changed(outcome: Outcome) -> set[Setting]:
            settings = ((knob, value_of(outcome.candidate, knob)) for knob in knobs)
            return {(knob, value) for knob, value in settings if value != value_of(self._problem.given, knob)}

        cleared = set().union(*(changed(o) for o in self.outcomes if not o.verdict.is_breakdown and o.phase != "load"))
        culprits: set[Setting] = set()
        # Two alike convict a setting if it is the only one that they share, and three convict all that they share.
        for group in (*itertools.combinations(self._breakdowns, 2), *itertools.combinations(self._breakdowns, 3)):
            shared = set.intersection(*map(changed, group)) - cleared
            if "sharding" in dict(shared):  # the engine's other shardings may still work
                shared = {(knob, value) for knob, value in shared if knob != "engine"}
            if len({outcome.reason for outcome in group}) == 1 and (len(shared) == 1 or len(group) == 3):
                culprits |= shared
        return set().union(*map(changed, self._breakdowns)) - cleared, culprits

    def key(self, candidate: Candidate) -> Candidate:
        """The candidate as `fits` and the space have it: a measurement of training holds for any evaluation batch."""
        return candidate.replace(eval_batch=self._eval_batch)

    def rate(self, candidate: Candidate) -> float:
        """The measured samples per second, or 0."""
        outcome = self.fits.get(candidate)
        return outcome.speed.samples_per_second if outcome and outcome.speed else 0.0

    def count_suspects(self, candidate: Candidate) -> int:
        return sum(value_of(candidate, knob) == value for knob, value in self._suspects)

    def written_files_fail(self) -> bool:
        """Whether the written files themselves are what breaks: whatever they say, the same error ends the load."""
        later = [outcome for trial, outcome in self._found if trial.request.purpose is not Purpose.AS_GIVEN]
        if len(later) < 3 or not all(o.verdict.is_breakdown and o.phase == "load" for o in later):
            return False
        engines = {engine_of(outcome.candidate) for outcome in later}
        may_be_one_engine = len(engines) == 1 and engine_of(self._problem.given) not in engines
        return len({outcome.reason for outcome in later}) == 1 and not may_be_one_engine

    def _fitted_in(self, *purposes: Purpose) -> list[tuple[Trial, Outcome]]:
        return [(t, o) for t, o in self._found if t.request.purpose in purposes and o.verdict is Verdict.FITS]

    def confirmation(self, candidate: Candidate) -> Trial | None:
        return next((trial for trial, o in self._fitted_in(Purpose.CONFIRM) if o.candidate == candidate), None)

    def fresh_speeds(self, candidate: Candidate) -> list[Speed]:
        """From launches that measured only this candidate, at its true accumulation."""
        fitted = self._fitted_in(Purpose.AS_GIVEN, Purpose.CONFIRM)
        return [o.speed for _, o in fitted if o.speed and self.key(o.candidate) == self.key(candidate)]

    def _eval_batches(self) -> list[int]:
        """The evaluation batches that may be used, largest first."""
        if pinned := self._problem.options.pins.get("eval_batch"):
            return sorted(map(int, pinned), reverse=True)
        own = self._problem.given.eval_batch or 1
        is_ignored = any("eval_batch" in outcome.blame for outcome in self._failures)
        return [own] if is_ignored or "eval_batch" in self._problem.constraints.fixed else list(range(own, 0, -1))

    def _evaluates_at_micro_batch(self) -> bool:
        """A script with no setting for its evaluation's batch mostly takes it from the training's."""
        return self._problem.facts.trainer is None and "eval_batch" in self._problem.constraints.fixed

    def with_eval_batch(self, candidate: Candidate) -> Candidate:
        """After one failure, at most the micro-batch, which fits with a backward pass as well. After two, the least."""
        failed = (o.candidate for o in self._failures if o.phase == "eval" and o.verdict.lacks_memory)
        too_large = [other.eval_batch or 1 for other in failed if is_no_leaner(candidate, other, ["cutoff"])]
        if not too_large or candidate.eval_batch is None:
            return candidate
        most = min(too_large[0] // 2, candidate.micro_batch) if len(too_large) == 1 else 0
        batches = self._eval_batches()
        return candidate.replace(eval_batch=next((batch for batch in batches if batch <= most), batches[-1]))

    def ruled_out(self, candidate: Candidate, resident_bytes: Callable[[Candidate], float]) -> Outcome | None:
        """The failure that rules it out, if one does."""
        for knob, value in self._culprits:
            if value_of(candidate, knob) == value:
                return next(o for o in self._breakdowns if value_of(o.candidate, knob) == value)
        return next((o for o in self._failures if self._rules_out(o, candidate, resident_bytes)), None)

    def _rules_out(self, failure: Outcome, candidate: Candidate, resident_bytes: Callable[[Candidate], float]) -> bool:
        failed = failure.candidate
        given = self._problem.given
        if failure.blame == ("eval_batch",):  # unless it is pinned, the job's own is used from now on
            return self._eval_batch != given.eval_batch
        if failure.blame:
            is_the_one = self.key(failed) == self.key(candidate) != self.key(given)
            return is_the_one or _shares_the_blame(candidate, failure, given)
        if failure.phase == "eval" and failure.verdict.lacks_memory:
            if (failed.eval_batch or 1) > self._eval_batches()[-1] or not is_no_leaner(candidate, failed, ["cutoff"]):
                return False
            if self._evaluates_at_micro_batch() and candidate.micro_batch < failed.micro_batch:
                return False
            # At the least batch, only freeing what stays on the device between steps can help.
            lacking_bytes = failure.memory.device_bytes - self._problem.budget_bytes if failure.memory else 0
            freed_bytes = resident_bytes(failed) - resident_bytes(candidate)
            return freed_bytes <= max(lacking_bytes, 0.02 * resident_bytes(failed))
        if failure.verdict.lacks_device_memory:
            return lacks_device_memory_too(candidate, failure)
        if failure.verdict is Verdict.HOST_OOM:
            return _lacks_host_memory_too(candidate, failure, self._problem)
        if failure.verdict is Verdict.CRASHED and given.cutoff and failed.cutoff == given.cutoff:
            candidate = candidate.replace(cutoff=given.cutoff)  # a shorter cutoff does not mend a crash
        return self.key(failed) == self.key(candidate)


def is_no_leaner(candidate: Candidate, other: Candidate, knobs: Iterable[str]) -> bool:
    """Whether, in each of these knobs, it has the other's value or one that is known to take more device memory."""
    changed = (knob for knob in knobs if candidate[knob] != other[knob] and KNOBS[knob].cost.acts_on_device)
    return all(KNOBS[knob].domain.takes_more_memory(candidate[knob], other[knob]) for knob in changed)


def lacks_device_memory_too(candidate: Candidate, failure: Outcome) -> bool:
    failed = failure.candidate
    if failure.phase == "save" and candidate.optimizer != failed.optimizer:
        return False
    if failure.phase in ("load", "save"):
        return is_no_leaner(candidate, failed, (knob.name for knob in KNOBS.values() if knob.cost.acts_at_load))
    if candidate.accumulation == 1 < failure.window:
        return False  # without accumulation, no gradients are alive during the forward pass
    return is_no_leaner(candidate, failed, ["micro_batch", *searched_knobs()])


def _lacks_host_memory_too(candidate: Candidate, failure: Outcome, problem: Problem) -> bool:
    failed = failure.candidate
    known = (*_DEVICE_ONLY, "offload", "checkpointing", "cutoff")
    others = ["engine", *(knob for knob in searched_knobs() if knob not in known)]
    if any(value_of(candidate, knob) != value_of(failed, knob) for knob in others):
        return False
    if not is_no_leaner(failed, candidate, ["offload"]):  # what is leaner on the device is heavier on the host
        return False
    if failure.phase != "step" or (failed.offload != "none" and failed.checkpointing != "offload"):
        return True  # the activations were not the cause
    keeps_all_on_host = not problem.on_cuda and candidate.checkpointing == "off"
    keeps_as_much = keeps_all_on_host or candidate.checkpointing == failed.checkpointing
    return keeps_as_much and is_no_leaner(candidate, failed, ["micro_batch", "cutoff"])


def _shares_the_blame(candidate: Candidate, failure: Outcome, given: Candidate) -> bool:
    """Whether it has the values that a guard has blamed."""
    first = failure.blame[0]
    if first in KNOBS and KNOBS[first].is_blamed_whole:
        return candidate[first] != given[first]
    if all(candidate[knob] == given[knob] for knob in searched_knobs()):
        return False  # the job's own settings train as the job does, by definition
    return all(value_of(candidate, knob) == value_of(failure.candidate, knob) for knob in failure.blame)


def _is_shortened(trial: Trial) -> bool:
    """Whether it ran with less accumulation than its candidate has, as a sweep does to save time."""
    return trial.request.window != trial.request.candidates[0].accumulation


def outside_fault(trials: Sequence[Trial]) -> Outcome | None:
    """The failure that ended the last trial, if it was the machine's or the launcher's. Its config is tried again."""
    launched = trials[-1].request.launched
    # The first trial ran from the job's own files, and not from written ones.
    fitted = (o.candidate for trial in trials[1:-1] for o in trial.outcomes if o.verdict is Verdict.FITS)
    has_loaded = any(candidate.replace(accumulation=launched.accumulation) == launched for candidate in fitted)
    should_load = has_loaded and not _is_shortened(trials[-1])  # a script may refuse a shortened update
    for outcome in trials[-1].outcomes:
        breaks_in_load = outcome.verdict.is_breakdown and outcome.phase == "load"
        if outcome.verdict is Verdict.OUTSIDE_FAULT or (should_load and breaks_in_load):
            return outcome
    return None
