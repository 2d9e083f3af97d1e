"""Whether a confirmed config with another split trains as the job does, and which launch would tell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.facts import LoopFacts
from autofit.core.problem import Problem
from autofit.core.trial import Purpose, Request, Trial
from autofit.guards import loop
from autofit.guards.gradients import disagreement, same_start
from autofit.guards.loop import Objection
from autofit.knobs import numerics_of, training_of
from autofit.search.gradients import uneven_slack


@dataclass(frozen=True)
class Finding:
    objection: Objection | None = None
    request: Request | None = None  # the launch that would tell; the objection is then only provisional
    gradients_agree: bool = False
    own_stop: int | None = None


def applies(winner: Candidate, given: Candidate) -> bool:
    """With --global-batch the user has chosen another update, and there is nothing to hold it against."""
    return winner.micro_batch != given.micro_batch and winner.samples_per_rank == given.samples_per_rank


def _name(candidate: Candidate) -> str:
    return f"{candidate.micro_batch} × {candidate.accumulation}"


def _unshown(cause: str, cure: str) -> Objection:
    return Objection(f"the gradient could not be compared between splits, since {cause}", cure, is_shown=False)


def _gradient_objection(mine: LoopFacts, theirs: LoopFacts, problem: Problem, *pair: Candidate) -> Objection | None:
    winner, other = pair
    assert mine.gradient and theirs.gradient
    if mine.samples != theirs.samples:
        return _unshown("each launch got other samples", "seed the data's order")
    if not same_start(mine.gradient, theirs.gradient):
        return _unshown("each launch began from other weights", "seed the model")
    slack = uneven_slack(mine, problem)
    terms = max(winner.accumulation, other.accumulation)
    difference = disagreement(mine.gradient, theirs.gradient, problem.facts.compute_bits, terms, slack)
    if difference:
        cause = f"the gradient depends on the split ({_name(winner)} against {_name(other)}): {difference}"
        if math.isclose(
            mine.gradient.loss * other.accumulation, theirs.gradient.loss * winner.accumulation, rel_tol=0.02
        ):
            return Objection(f"{cause}, as it adds up over the micro-batches", "divide the loss by the accumulation")
        if mine.random:
            cause += ", though random draws may be why"
        return Objection(cause, "use a loss that is a mean over samples which do not see each other")
    if not mine.gradient.norm:
        return _unshown("it was zero on the samples that were tried", "start from weights that still have a loss")
    return None


class SplitCheck:
    def __init__(self, confirmed: Trial, trials: Sequence[Trial], problem: Problem) -> None:
        self._problem, self._winner, self._mine = problem, confirmed.request.launched, confirmed.loop
        winner = self._winner
        others = [
            trial
            for trial in trials
            if trial.variant == confirmed.variant
            and training_of(trial.request.launched) == training_of(winner)
            and trial.request.launched.samples_per_rank == winner.samples_per_rank
            and trial.request.launched.micro_batch != winner.micro_batch
        ]
        # A difference under the winner's own engine and kernels can only be the split's.
        self._others = sorted(others, key=lambda trial: not self._is_twin(trial))

    def _is_twin(self, trial: Trial) -> bool:
        return numerics_of(trial.request.launched) == numerics_of(self._winner)

    def _ask(self, micro_batch: int) -> Request | None:
        """The winner under another split, unless that has been tried."""
        if any(self._is_twin(trial) and trial.request.launched.micro_batch == micro_batch for trial in self._asked):
            return None
        twin = self._winner.replace(micro_batch=micro_batch, accumulation=self._winner.samples_per_rank // micro_batch)
        return Request(purpose=Purpose.SPLIT_CHECK, candidates=(twin,), window=twin.accumulation)

    @property
    def _asked(self) -> list[Trial]:
        return [trial for trial in self._others if trial.request.purpose is Purpose.SPLIT_CHECK]

    def run(self) -> Finding:
        if self._mine is None:
            return Finding(_unshown("the loop's first updates were not seen", "see the trial's log"))
        course = self._course(self._mine)
        if course.objection:
            return course
        gradient = self._gradient(self._mine)
        return Finding(gradient.objection, gradient.request, gradient.gradients_agree, course.own_stop)

    def _course(self, mine: LoopFacts) -> Finding:
        own = self._problem.given.micro_batch
        for trial in self._others:
            if trial.request.launched.micro_batch == own and trial.loop:
                objection = loop.course_differs(trial.loop, mine, _name(self._winner))
                if objection is None or self._is_twin(trial):
                    return Finding(objection, own_stop=trial.loop.stop)
        cause = "the loop could not be watched under the job's own split, which fails even on short samples"
        return Finding(Objection(cause, "give the job more memory for one tuning", is_shown=False), self._ask(own))

    def _gradient(self, mine: LoopFacts) -> Finding:
        if mine.blank or any(trial.loop and trial.loop.blank for trial in self._others):
            return Finding()
        if mine.gradient is None:
            return Finding(_unshown("it was not finite", "see whether the job diverges"))
        for trial in self._others:
            if trial.loop and trial.loop.gradient and trial.loop.shortened == mine.shortened:
                objection = _gradient_objection(mine, trial.loop, self._problem, self._winner, trial.request.launched)
                if objection is None or self._is_twin(trial):
                    return Finding(objection, gradients_agree=objection is None)
        objection = _unshown("no other micro-batch fits", "give the job more memory for one tuning")
        return Finding(objection, self._next_witness())

    def _next_witness(self) -> Request | None:
        """The job's own split, unless it has run out of memory on these samples. Then the smallest other."""
        own, update = self._problem.given.micro_batch, self._winner.samples_per_rank
        smallest = next(
            size for size in range(1, update + 1) if update % size == 0 and size != self._winner.micro_batch
        )
        twins = (t.loop for t in self._others if t.request.launched.micro_batch == own and self._is_twin(t))
        own_failed = any(seen and not seen.gradient for seen in twins)
        if not own_failed and (request := self._ask(own)):
            return request
        return self._ask(smallest)
