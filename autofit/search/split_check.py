"""Whether a confirmed config with another split trains as the job does, and which launch would tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autofit.core.answer import Objection
from autofit.core.candidate import Candidate
from autofit.core.facts import LoopFacts
from autofit.core.problem import Problem
from autofit.core.trial import Purpose, Request, Trial
from autofit.guards.gradients import disagreement, on_uneven_samples, same_start
from autofit.guards.loop import course_differs, uneven_slack
from autofit.knobs import batches_of, numerics_of, training_of
from autofit.report import left_out


@dataclass(frozen=True)
class Finding:
    """What the launches so far say of the winner's split."""

    objection: Objection | None = None
    request: Request | None = None  # the launch that would tell; the objection is then only provisional
    gradients_agree: bool = False
    own_stop: int | None = None  # updates under the job's own split


def applies(winner: Candidate, given: Candidate) -> bool:
    """With --global-batch the user has chosen another update, and there is nothing to hold it against."""
    return winner.micro_batch != given.micro_batch and winner.has_update_of(given)


def check(confirmed: Trial, trials: Sequence[Trial], problem: Problem) -> Finding:
    if not applies(confirmed.request.launched, problem.given):
        return Finding()
    if confirmed.loop is None:
        return Finding(left_out.LOOP_NOT_SEEN)
    comparison = _Comparison(confirmed, confirmed.loop, trials, problem)
    course = comparison.compare_course()
    return course if course.objection else replace(comparison.of_gradient(), own_stop=course.own_stop)


class _Comparison:
    """The winner's loop beside those of the launches that made the same update by another split."""

    def __init__(self, confirmed: Trial, loop: LoopFacts, trials: Sequence[Trial], problem: Problem) -> None:
        self._problem = problem
        self._loop = loop
        self._winner = winner = confirmed.request.launched
        others = [
            trial
            for trial in trials
            if trial.variant == confirmed.variant
            and training_of(trial.request.launched) == training_of(winner)
            and applies(winner, trial.request.launched)
        ]
        # A difference under the winner's own engine and kernels can only be the split's.
        self._decisive = [trial for trial in others if numerics_of(trial.request.launched) == numerics_of(winner)]
        self._others = self._decisive + [trial for trial in others if trial not in self._decisive]

    def compare_course(self) -> Finding:
        """The number of updates, and the learning rate of each."""
        own_size = self._problem.given.micro_batch
        for trial in self._others:
            if trial.request.launched.micro_batch == own_size and trial.loop:
                objection = course_differs(trial.loop, self._loop, left_out.split(self._winner))
                if objection is None or trial in self._decisive:
                    return Finding(objection, own_stop=trial.loop.stop)
        return Finding(left_out.OWN_SPLIT_FAILS, self._request(own_size))

    def of_gradient(self) -> Finding:
        if self._loop.blank or any(trial.loop and trial.loop.blank for trial in self._others):
            return Finding()
        if self._loop.gradient is None:
            return Finding(left_out.NO_FINITE_GRADIENT)
        for trial in self._others:
            if batches_of(trial.request.launched) != batches_of(self._winner):
                if self._agrees_on_uneven_samples(trial):
                    return Finding(gradients_agree=True)
            elif trial.loop and trial.loop.gradient and trial.loop.shortened == self._loop.shortened:
                objection = self._gradient_objection(trial.loop, trial.request.launched)
                if objection is None or trial in self._decisive:
                    return Finding(objection, gradients_agree=objection is None)
        # Try the job's own split, unless it has run out of memory on these samples. Then the smallest other.
        own_size = self._problem.given.micro_batch
        own_failed = any(trial.loop and not trial.loop.gradient for trial in self._decisive_at(own_size))
        update = self._winner.samples_per_rank
        smallest = min(size for size in range(1, update + 1) if update % size == 0 and size != self._winner.micro_batch)
        request = None if own_failed else self._request(own_size)
        return Finding(left_out.NO_OTHER_SPLIT_FITS, request or self._request(smallest))

    def _agrees_on_uneven_samples(self, other: Trial) -> bool:
        gradients = on_uneven_samples(self._loop, other.loop)
        terms = max(self._winner.accumulation, other.request.launched.accumulation)
        return gradients is not None and not disagreement(*gradients, self._problem.facts.compute_bits, terms)

    def _gradient_objection(self, theirs: LoopFacts, other: Candidate) -> Objection | None:
        mine = self._loop
        winner = self._winner
        assert mine.gradient and theirs.gradient
        if mine.samples != theirs.samples:
            return left_out.OTHER_SAMPLES
        if not same_start(mine.gradient, theirs.gradient):
            return left_out.OTHER_WEIGHTS
        slack = uneven_slack(mine, self._problem)
        terms = max(winner.accumulation, other.accumulation)
        if difference := disagreement(mine.gradient, theirs.gradient, self._problem.facts.compute_bits, terms, slack):
            losses = (mine.gradient.loss / winner.accumulation, theirs.gradient.loss / other.accumulation)
            is_summed = math.isclose(*losses, rel_tol=0.02)
            return left_out.gradient_differs(winner, other, difference, is_summed=is_summed, is_random=mine.random)
        return None if mine.gradient.norm else left_out.ZERO_GRADIENT

    def _decisive_at(self, micro_batch: int) -> list[Trial]:
        return [trial for trial in self._decisive if trial.request.launched.micro_batch == micro_batch]

    def _request(self, micro_batch: int) -> Request | None:
        """A launch of the winner under another split, unless it has had one."""
        if any(trial.request.purpose is Purpose.SPLIT_CHECK for trial in self._decisive_at(micro_batch)):
            return None
        accumulation = self._winner.samples_per_rank // micro_batch
        return Request.alone(
            Purpose.SPLIT_CHECK, self._winner.replace(micro_batch=micro_batch, accumulation=accumulation)
        )
