"""A prediction, corrected by the measurements so far, with its uncertainty. It orders and prunes; only a trial vets.

What is learned are factors on the prediction's parts, some shared by all candidates and some by those with the same
value of a knob. So one launch corrects the others as far as they are alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Verdict
from autofit.engines import value_of
from autofit.knobs import FREE, KNOBS
from autofit.search.regression import NORMAL, BayesianLinearModel, Features, expected_excess

LIKELY, POSSIBLE = 0.5, 0.03  # chances of fitting
_GAPS = {"default": 0.12, "expandable": 0.03}  # between the allocator's blocks, as a share of what a step allocates
_LEAST_FLOOR = 0.75  # of the predicted one
_SPEED_DOUBTS = {
    "engine": 0.02,
    **{knob.name: knob.cost.speed_doubt for knob in KNOBS.values() if knob.cost.speed_doubt},
}
_ON_STATE = [knob.name for knob in KNOBS.values() if knob.choices and (knob.cost.acts_at_load or knob.changes_training)]
_ON_STATE.remove("allocator")
_ON_ACTIVATIONS = [name for name in FREE if not KNOBS[name].cost.acts_at_load]
_OVERHEAD_DOUBT = 0.25  # of the time that sharding and offload are predicted to add

Moment = tuple[float, float]  # bytes of weights, gradients, state and buffers; and of activations


class Prior(Protocol):
    doubt: float  # 1 for a traced model, and more for a rougher guess

    def moments(self, candidate: Candidate) -> Sequence[Moment]:
        """At which memory can peak, always in the same order."""

    def resident_bytes(self, candidate: Candidate) -> float:
        """What is on the device between steps, when the job evaluates and saves."""

    def floor_bytes(self, candidate: Candidate) -> float:
        """Without any activations."""

    def host_bytes(self, candidate: Candidate) -> float: ...

    def speed(self, candidate: Candidate) -> float:
        """Only its ratios matter."""


@dataclass(frozen=True)
class WarmStart:
    """What was measured for the same model on the same hardware, in another job."""

    outcomes: tuple[Outcome, ...]
    length_ratio: float = 1.0  # its longest sample to this job's


def as_run(outcome: Outcome) -> Candidate:
    return outcome.candidate.replace(accumulation=outcome.window)


class Estimator:
    def __init__(
        self, problem: Problem, prior: Prior, outcomes: Sequence[Outcome], precedents: Sequence[WarmStart] = ()
    ) -> None:
        self._problem, self.prior, device = problem, prior, problem.facts.device
        self._context = device.context_bytes if device else 0
        self._capacity = problem.budget_bytes / (1 - problem.options.headroom)
        self._memory, self._speed = BayesianLinearModel(), BayesianLinearModel()
        self.resident_bytes = prior.resident_bytes
        self._needs = functools.cache(self._estimate_needs)
        self._speed_features = functools.cache(self._make_speed_features)
        self.speed, self.chance = functools.cache(self._estimate_speed), functools.cache(self._estimate_chance)
        for job, precedent in [*enumerate(precedents, 1), (0, WarmStart(tuple(outcomes)))]:
            # Large batches first: it is plain which moment their peak belongs to.
            for outcome in sorted(precedent.outcomes, key=lambda o: (o.memory is None, -o.candidate.micro_batch)):
                self._learn_memory(outcome, job, precedent.length_ratio)
                self._learn_speed(outcome, job)

    # Memory.

    def _moments(self, c: Candidate, job: int = 0, ratio: float = 1.0) -> list[tuple[float, Features]]:
        doubt = self.prior.doubt
        found: list[tuple[float, Features]] = []
        engine, kernels = (tuple(c[knob] for knob in knobs) for knobs in (_ON_STATE, _ON_ACTIVATIONS))
        for index, (state, held) in enumerate(self.prior.moments(c)):
            rough, held = held * doubt**2, held * ratio
            features: dict[Hashable, float] = {
                "state": 0.06 * state * doubt,
                ("state", engine): 0.05 * state * doubt,
                ("state", engine, index, c.accumulation > 1): 0.02 * state * doubt,
                ("buffers", engine): 0.02 * (state + held),
                "activations": 0.10 * rough * ratio,
                ("activations", kernels): 0.05 * rough * ratio,
                ("activations", kernels, index): 0.03 * rough * ratio,
                ("activations of job", job): (0.02 if ratio == 1 else 0.2) * held,
            }
            found.append((state + held, features))
        return found

    def _gap_share(self, candidate: Candidate) -> float:
        return _GAPS[candidate.allocator] * self._problem.on_cuda

    def _learn_memory(self, outcome: Outcome, job: int, ratio: float) -> None:
        candidate, measured = as_run(outcome), outcome.memory.step_bytes if outcome.memory else 0
        ran_out = outcome.verdict is Verdict.DEVICE_OOM and outcome.phase == "step" and self._capacity < math.inf
        if not (measured or (ran_out and not job)):
            return
        gap = self._gap_share(candidate)
        peak = measured or (self._capacity - self._context + gap * self.resident_bytes(candidate)) / (1 + gap)

        def surprise(moment: tuple[float, Features]) -> float:
            mean, deviation = self._memory.at(moment[1])
            return (peak - moment[0] - mean) / (deviation or 1)

        highest, *others = sorted(self._moments(candidate, job, ratio), key=surprise)
        self._memory.learn(highest[1], peak - highest[0], peak * (0.01 if measured else 0.03), side=not measured)
        for predicted, features in others if measured else ():
            self._memory.learn(features, peak - predicted, peak * 0.01, side=-1)

    def _estimate_needs(self, candidate: Candidate) -> list[tuple[float, float]]:
        """At each moment: the smallest card that it runs on, and the standard deviation of that."""
        needs, resident = [], self.resident_bytes(candidate)
        for predicted, features in self._moments(candidate):
            correction, deviation = self._memory.at(features)
            allocated = max(predicted + correction, predicted / 20)
            gaps = self._gap_share(candidate) * max(allocated - resident, 0)
            needs.append((self._context + allocated + gaps, math.hypot(deviation, gaps / 2, allocated * 0.01, 1)))
        return needs

    def device_bytes(self, candidate: Candidate) -> float:
        return max(self._needs(candidate))[0]

    def conceivable(self, candidate: Candidate) -> bool:
        """Its weights, gradients and optimizer state alone would fit."""
        on_device = self._context + _LEAST_FLOOR * self.prior.floor_bytes(candidate) <= self._problem.budget_bytes
        return on_device and self.prior.host_bytes(candidate) <= (self._problem.host_bytes or math.inf)

    def _estimate_chance(self, candidate: Candidate) -> float:
        if not self.conceivable(candidate):
            return 0.0
        return NORMAL.cdf(min((self._problem.budget_bytes - need) / doubt for need, doubt in self._needs(candidate)))

    def likely(self, candidate: Candidate) -> bool:
        return self.chance(candidate) >= LIKELY

    def possible(self, candidate: Candidate) -> bool:
        return self.chance(candidate) >= POSSIBLE

    # Speed.

    def _make_speed_features(self, c: Candidate, job: int = 0) -> Features:
        doubt = self.prior.doubt
        overhead = abs(math.log(self.prior.speed(c.replace(sharding="none", offload="none")) / self.prior.speed(c)))
        features: dict[Hashable, float] = {(knob, value_of(c, knob)): sd * doubt for knob, sd in _SPEED_DOUBTS.items()}
        features |= {("job", job): 10.0, "larger batches": 0.02 * doubt**2 * math.log2(c.micro_batch)}
        features |= {
            "overhead": _OVERHEAD_DOUBT * overhead,
            ("overhead", c.sharding, c.offload): _OVERHEAD_DOUBT * overhead,
        }
        return features

    def _learn_speed(self, outcome: Outcome, job: int) -> None:
        if outcome.speed and outcome.verdict is Verdict.FITS:
            error = math.log(outcome.speed.samples_per_second / self.prior.speed(outcome.candidate))
            self._speed.learn(
                self._speed_features(outcome.candidate, job), error, math.hypot(outcome.speed.uncertainty, 0.01)
            )

    def _estimate_speed(self, candidate: Candidate) -> float:
        """In samples a second once anything has been timed, and only relative until then."""
        return self.prior.speed(candidate) * math.exp(self._speed.at(self._speed_features(candidate))[0])

    def gain(self, candidate: Candidate, leader: Candidate) -> float:
        """The share of the leader's time that is expected to be saved by measuring this one, should it fit."""
        mine, theirs = self._speed_features(candidate), self._speed_features(leader)
        apart = {name: mine.get(name, 0) - theirs.get(name, 0) for name in {**mine, **theirs}}
        excess = expected_excess(math.log(self.speed(candidate) / self.speed(leader)), self._speed.at(apart)[1])
        return 1 - math.exp(-excess)
