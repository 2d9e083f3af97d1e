"""What the trials so far have shown to fit, and what they rule out."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from autofit.core.candidate import Candidate, Value
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Speed, Trial, Verdict
from autofit.diagnose.failures import may_lack_memory
from autofit.engines import engine_of, value_of
from autofit.knobs import KNOBS, layout_of

_LEANER = [knob.name for knob in KNOBS.values() if knob.choices]
_LOADING = [knob.name for knob in KNOBS.values() if knob.cost.acts_at_load]
_SUSPECTS = ("micro_batch", "engine", *_LEANER)

Pair = tuple[str, Value]


def _no_leaner(candidate: Candidate, other: Candidate, knobs: Sequence[str]) -> bool:
    changed = (knob for knob in knobs if candidate[knob] != other[knob])
    return all(KNOBS[knob].domain.takes_more_memory(candidate[knob], other[knob]) for knob in changed)


def _no_shorter(candidate: Candidate, other: Candidate) -> bool:
    return (candidate.cutoff or float("inf")) >= (other.cutoff or float("inf"))


def dominated(candidate: Candidate, failure: Outcome) -> bool:
    """Whether it needs at least the device memory that the failed one lacked."""
    failed = failure.candidate
    if failure.phase in ("load", "save"):
        return _no_leaner(candidate, failed, _LOADING) and (
            failure.phase == "load" or candidate.optimizer == failed.optimizer
        )
    # Without accumulation, no gradients are alive during the forward pass.
    accumulates = candidate.accumulation > 1 or failure.window == 1
    larger = candidate.micro_batch >= failed.micro_batch and _no_shorter(candidate, failed)
    return accumulates and larger and _no_leaner(candidate, failed, list(_LEANER))


class Evidence:
    def __init__(self, problem: Problem, trials: Sequence[Trial], rejected: Sequence[Outcome] = ()) -> None:
        self._problem = problem
        self._eval_batch = max(problem.options.pins.get("eval_batch") or [0]) or problem.given.eval_batch
        found = [(trial, judged) for trial in trials for o in trial.outcomes if (judged := self._under_headroom(o))]
        self.shortens = self._may_shorten(found)
        if not self.shortens:
            found = [(trial, o) for trial, o in found if not (_is_shortened(trial) and o.verdict.is_breakdown)]
        self._found = found
        self.outcomes = [outcome for _, outcome in found] + list(rejected)
        self.swept = {layout_of(trial.request.launched) for trial in trials if trial.request.purpose is Purpose.SWEEP}
        self._suspects, self._culprits = self._blame_breakdowns()
        self._failures = [outcome for outcome in self.outcomes if outcome.verdict is not Verdict.FITS]
        self.fits = self._fits()

    def key(self, candidate: Candidate) -> Candidate:
        """A measurement of training holds whatever the evaluation batch."""
        return candidate.replace(eval_batch=self._eval_batch)

    def rate(self, candidate: Candidate) -> float:
        """Of one that fits."""
        speed = self.fits[candidate].speed
        return speed.samples_per_second if speed else 0.0

    def suspicion(self, candidate: Candidate) -> int:
        return sum(candidate[knob] == value for knob, value in self._suspects)

    def _under_headroom(self, outcome: Outcome) -> Outcome | None:
        """A stored trial may have been judged with another --headroom."""
        over = bool(outcome.memory and outcome.memory.exceeds(self._problem.options.headroom))
        if outcome.verdict is Verdict.FITS and over:
            return dataclasses.replace(outcome, verdict=Verdict.OVER_LIMIT, reason="it leaves too little headroom")
        unknown = outcome.verdict is Verdict.CUT_SHORT or (outcome.verdict is Verdict.OVER_LIMIT and not over)
        return None if unknown else outcome

    @staticmethod
    def _may_shorten(found: Sequence[tuple[Trial, Outcome]]) -> bool:
        """A script may check its own global batch, and so refuse a sweep's shortened accumulation."""
        if any(_is_shortened(trial) and outcome.phase != "load" for trial, outcome in found):
            return True
        crashes = [(_is_shortened(trial), o.reason) for trial, o in found if o.verdict is Verdict.CRASHED]
        return all((False, reason) in crashes for shortened, reason in crashes if shortened)

    def _blame_breakdowns(self) -> tuple[set[Pair], set[Pair]]:
        """Values that have only ever broken down, and those of them that alone explain a repeated breakdown."""

        def pairs(outcome: Outcome) -> set[Pair]:
            values = {(knob, value_of(outcome.candidate, knob)) for knob in _SUSPECTS}
            return {pair for pair in values if pair[1] != value_of(self._problem.given, pair[0])}

        proven = {pair for o in self.outcomes if not o.verdict.is_breakdown and o.phase != "load" for pair in pairs(o)}
        breakdowns = [o for o in self.outcomes if o.verdict.is_breakdown and not may_lack_memory(o.reason)]
        broken = [(o.reason, pairs(o) - proven) for o in breakdowns]
        culprits: set[Pair] = set()
        for count in (2, 3):
            for group in itertools.combinations(broken, count):
                common = set.intersection(*(suspects for _, suspects in group))
                if any(knob == "sharding" for knob, _ in common):
                    common = {pair for pair in common if pair[0] != "engine"}
                if len({reason for reason, _ in group}) == 1 and (len(common) == 1 or count == 3):
                    culprits |= common
        return {pair for _, suspects in broken for pair in suspects}, culprits

    def _fits(self) -> dict[Candidate, Outcome]:
        """By the measurement that ranks each: a sweep's, whose candidates took turns, before any other."""
        fits: dict[Candidate, Outcome] = {}
        for trial, outcome in sorted(self._found, key=lambda pair: pair[0].request.purpose is not Purpose.SWEEP):
            trains = outcome.verdict is Verdict.FITS or (outcome.phase == "eval" and outcome.memory is not None)
            if trains and trial.request.purpose is not Purpose.REFERENCE:
                fits.setdefault(self.key(outcome.candidate), outcome)
        return fits

    def copies_fail(self) -> bool:
        """Whether the written files themselves are what breaks: whatever they say, the same error ends the load."""
        later = [outcome for trial, outcome in self._found if trial.request.purpose is not Purpose.AS_GIVEN]
        broken = [o for o in later if o.verdict.is_breakdown and o.phase == "load"]
        engines = {engine_of(outcome.candidate).name for outcome in broken}
        own_engine = len(engines) > 1 or engines == {engine_of(self._problem.given).name}
        return len(broken) == len(later) >= 3 and len({o.reason for o in broken}) == 1 and own_engine

    def confirmation(self, candidate: Candidate) -> Trial | None:
        for trial, outcome in self._found:
            if (
                trial.request.purpose is Purpose.CONFIRM
                and outcome.verdict is Verdict.FITS
                and outcome.candidate == candidate
            ):
                return trial
        return None

    def fresh_speeds(self, candidate: Candidate) -> list[Speed]:
        """From launches that measured it alone, at its true accumulation."""
        alone = (o for trial, o in self._found if trial.request.purpose in (Purpose.AS_GIVEN, Purpose.CONFIRM))
        own = self.key(candidate)
        return [o.speed for o in alone if o.speed and o.verdict is Verdict.FITS and self.key(o.candidate) == own]

    def failed_only_accumulating(self, candidate: Candidate) -> bool:
        """It has no accumulation, and ran out of memory in a sweep that had some."""
        twin = candidate.replace(accumulation=2)
        steps = (o for o in self._failures if o.verdict.lacks_device_memory and o.phase == "step")
        return candidate.accumulation == 1 and any(dominated(twin, outcome) for outcome in steps)

    def _eval_failures(self) -> Iterator[Outcome]:
        return (outcome for outcome in self._failures if outcome.phase == "eval" and outcome.verdict.lacks_memory)

    def _eval_batches(self) -> list[int]:
        """Those that may be used, largest first."""
        if pinned := self._problem.options.pins.get("eval_batch"):
            return sorted(map(int, pinned), reverse=True)
        own = self._problem.given.eval_batch or 1
        ignored = any("eval_batch" in outcome.blame for outcome in self._failures)
        return [own] if ignored or "eval_batch" in self._problem.constraints.fixed else list(range(own, 0, -1))

    def with_eval_batch(self, candidate: Candidate) -> Candidate:
        """After one failure, at most the micro-batch, which fits with a backward pass as well. After two, the least."""
        batches = self._eval_batches()
        failed = [o.candidate.eval_batch or 1 for o in self._eval_failures() if _no_shorter(candidate, o.candidate)]
        if not failed or candidate.eval_batch is None:
            return candidate
        most = min(min(failed) // 2, candidate.micro_batch) if len(failed) == 1 else 0
        return candidate.replace(eval_batch=next((batch for batch in batches if batch <= most), batches[-1]))

    def ruled_out(self, candidate: Candidate, resident_bytes: Callable[[Candidate], float]) -> Outcome | None:
        """The failure that rules it out, if one does."""
        if culprit := next((pair for pair in self._culprits if value_of(candidate, pair[0]) == pair[1]), None):
            return next(
                o for o in self._failures if o.verdict.is_breakdown and value_of(o.candidate, culprit[0]) == culprit[1]
            )
        return next((o for o in self._failures if self._rules_out(o, candidate, resident_bytes)), None)

    def _rules_out(self, failure: Outcome, candidate: Candidate, resident_bytes: Callable[[Candidate], float]) -> bool:
        failed, given = failure.candidate, self._problem.given
        if failure.blame:
            if failure.blame == ("eval_batch",):  # unless it is pinned, the job's own is used from now on
                return self._eval_batch != given.eval_batch
            if self.key(failed) == self.key(candidate) != self.key(given):
                return True
            if failure.blame[0] in KNOBS and not KNOBS[failure.blame[0]].choices:
                return candidate[failure.blame[0]] != given[failure.blame[0]]
            # The job's own settings train as the job does, by definition.
            own = layout_of(candidate) == layout_of(given) and candidate.checkpointing == given.checkpointing
            return not own and all(value_of(candidate, knob) == value_of(failed, knob) for knob in failure.blame)
        if failure.phase == "eval" and failure.verdict.lacks_memory:
            if (failed.eval_batch or 1) > self._eval_batches()[-1] or not _no_shorter(candidate, failed):
                return False
            lacking = failure.memory.device_bytes - self._problem.budget_bytes if failure.memory else 0
            return resident_bytes(failed) - resident_bytes(candidate) <= max(lacking, 0.02 * resident_bytes(failed))
        if failure.verdict.lacks_device_memory:
            return dominated(candidate, failure)
        if failure.verdict is Verdict.HOST_OOM:
            same = all(
                value_of(candidate, knob) == value_of(failed, knob) for knob in ("engine", "quantization", "optimizer")
            )
            offloads_more = _no_leaner(failed, candidate, ["offload"])
            if failure.phase != "step" or (failed.offload != "none" and failed.checkpointing != "offload"):
                return same and offloads_more
            larger = candidate.micro_batch >= failed.micro_batch and _no_shorter(candidate, failed)
            heavier = candidate.checkpointing == failed.checkpointing or (
                not self._problem.on_cuda and candidate.checkpointing == "off"
            )
            return same and offloads_more and larger and heavier
        # What breaks at the job's own cutoff is not mended by a shorter one.
        cutoff = failed.cutoff if failed.cutoff == given.cutoff and failure.verdict is Verdict.CRASHED else None
        return self.key(failed) == self.key(candidate.replace(cutoff=cutoff or candidate.cutoff))


def _is_shortened(trial: Trial) -> bool:
    return trial.request.window != trial.request.candidates[0].accumulation
