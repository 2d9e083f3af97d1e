"""A prediction, corrected by the measurements so far, with its uncertainty. It orders and prunes; only a trial vets.

What is learned are factors on the prediction's parts, some shared by all candidates and some by those with the same
value of a knob. So one launch corrects the others as far as they are alike.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Verdict
from autofit.knobs import KNOBS
from autofit.predict.predictor import LEAST_CACHE
from autofit.predict.prior import Prior
from autofit.search.regression import NORMAL, BayesianLinearModel, Features, expected_excess

LIKELY = 0.5  # a chance of fitting
POSSIBLE = 0.03
_LEAST_FLOOR = 0.75  # of the predicted one
_OVERHEAD_DOUBT = 0.25  # of the time that sharding and offload are predicted to add


@dataclass(frozen=True)
class WarmStart:
    """What was measured for the same model on the same hardware, in another job."""

    outcomes: tuple[Outcome, ...]
    length_ratio: float = 1.0  # its longest sample to this job's


def as_run(outcome: Outcome) -> Candidate:
    return outcome.candidate.replace(accumulation=outcome.window)


class Estimator:
    """The prior, with all that these outcomes teach. A feature's value is its standard deviation before any trial."""

    def __init__(
        self, problem: Problem, prior: Prior, outcomes: Sequence[Outcome], warm_starts: Sequence[WarmStart] = ()
    ) -> None:
        self._problem = problem
        self.prior = prior
        self.resident_bytes = prior.resident_bytes
        self._context_bytes = problem.facts.device.context_bytes if problem.facts.device else 0
        # The prediction is taken to be as good at one cutoff as at another, and the allocator makes no tensor.
        searched = (knob for knob in KNOBS.values() if knob.domain.is_searched and knob.cost.acts_on_device)
        knobs = [knob for knob in searched if knob.name not in ("cutoff", "allocator")]
        self._state_knobs = [knob.name for knob in knobs if knob.cost.acts_at_load or knob.changes_training]
        self._kernel_knobs = [knob.name for knob in knobs if knob.name not in self._state_knobs]
        self._memory = BayesianLinearModel()
        self._speed = BayesianLinearModel()
        self._needs = functools.cache(self._estimate_needs)
        self._speed_features = functools.cache(self._make_speed_features)
        self.speed = functools.cache(self._estimate_speed)
        self.chance = functools.cache(self._estimate_chance)
        for job, warm_start in [*enumerate(warm_starts, 1), (0, WarmStart(tuple(outcomes)))]:
            # Large batches first: it is plain which moment their peak belongs to.
            for outcome in sorted(warm_start.outcomes, key=lambda o: (o.memory is None, -o.candidate.micro_batch)):
                self._learn_memory(outcome, job, warm_start.length_ratio)
                self._learn_speed(outcome, job)

    def _moments(self, candidate: Candidate, job: int = 0, length_ratio: float = 1.0) -> list[tuple[float, Features]]:
        doubt = self.prior.doubt
        engine = tuple(candidate[knob] for knob in self._state_knobs)
        kernels = tuple(candidate[knob] for knob in self._kernel_knobs)
        found = []
        for index, (state, activations) in enumerate(self.prior.moments(candidate)):
            activations *= length_ratio
            rough = activations * doubt**2
            features: Features = {
                "state": 0.06 * state * doubt,
                ("state", engine): 0.05 * state * doubt,
                ("state", engine, index, candidate.accumulation > 1): 0.02 * state * doubt,
                ("buffers", engine): 0.02 * (state + activations),
                "activations": 0.10 * rough,
                ("activations", kernels): 0.05 * rough,
                ("activations", kernels, index): 0.03 * rough,
                ("activations of job", job): (0.02 if length_ratio == 1 else 0.2) * activations,
            }
            for knob, choice, shift in self.prior.unmodelled(candidate):
                features["by", knob, choice] = 0.5 * shift * activations / self.prior.unmodelled_scale(candidate)
                if knob in self._state_knobs:
                    features["state by", knob, choice] = 0.5 * shift * state
            found.append((state + activations, features))
        return found

    def _gap_share(self, candidate: Candidate) -> float:
        return LEAST_CACHE[candidate.allocator] if self._problem.on_cuda else 0

    def _learn_memory(self, outcome: Outcome, job: int, length_ratio: float) -> None:
        candidate = as_run(outcome)
        capacity = self._problem.budget_bytes / (1 - self._problem.options.headroom)
        measured = outcome.memory.step_bytes if outcome.memory else 0
        ran_out = outcome.verdict is Verdict.DEVICE_OOM and outcome.phase == "step" and capacity < math.inf
        if not (measured or (ran_out and not job)):
            return
        gap = self._gap_share(candidate)
        peak = measured or (capacity - self._context_bytes + gap * self.resident_bytes(candidate)) / (1 + gap)

        def surprise(moment: tuple[float, Features]) -> float:
            mean, deviation = self._memory.at(moment[1])
            return (peak - moment[0] - mean) / (deviation or 1)

        (predicted, features), *others = sorted(self._moments(candidate, job, length_ratio), key=surprise)
        if not measured:
            self._memory.learn(features, peak - predicted, peak * 0.03, side=1)
            return
        self._memory.learn(features, peak - predicted, peak * 0.01)
        for predicted, features in others:
            self._memory.learn(features, peak - predicted, peak * 0.01, side=-1)

    def _estimate_needs(self, candidate: Candidate) -> list[tuple[float, float]]:
        """At each moment: the smallest card that it runs on, and the standard deviation of that."""
        needs = []
        for predicted, features in self._moments(candidate):
            correction, deviation = self._memory.at(features)
            allocated = max(predicted + correction, predicted / 20)
            gaps = self._gap_share(candidate) * max(allocated - self.resident_bytes(candidate), 0)
            needs.append((self._context_bytes + allocated + gaps, math.hypot(deviation, gaps / 2, allocated * 0.01, 1)))
        return needs

    def device_bytes(self, candidate: Candidate) -> float:
        return max(self._needs(candidate))[0]

    def conceivable(self, candidate: Candidate) -> bool:
        """Its weights, gradients and optimizer state alone would fit, or a knob with no formula may shrink them."""
        for knob, _, _ in self.prior.unmodelled(candidate):
            is_heavier = KNOBS[knob].domain.takes_more_memory(candidate[knob], self._problem.given[knob])
            if knob in self._state_knobs and not is_heavier:
                return True
        on_device = self._context_bytes + _LEAST_FLOOR * self.prior.floor_bytes(candidate) <= self._problem.budget_bytes
        return on_device and self.prior.host_bytes(candidate) <= (self._problem.host_bytes or math.inf)

    def _estimate_chance(self, candidate: Candidate) -> float:
        if not self.conceivable(candidate):
            return 0.0
        return NORMAL.cdf(min((self._problem.budget_bytes - need) / doubt for need, doubt in self._needs(candidate)))

    def likely(self, candidate: Candidate) -> bool:
        return self.chance(candidate) >= LIKELY

    def possible(self, candidate: Candidate) -> bool:
        return self.chance(candidate) >= POSSIBLE

    def _make_speed_features(self, candidate: Candidate, job: int = 0) -> Features:
        doubt = self.prior.doubt
        unsharded = candidate.replace(sharding="none", offload="none", offload_percent=None)
        overhead = abs(math.log(self.prior.speed(unsharded) / self.prior.speed(candidate)))
        doubts = {name: knob.cost.speed_doubt for name, knob in KNOBS.items() if knob.cost.speed_doubt}
        size = candidate.micro_batch / candidate.sequence_ranks  # a GPU's speed follows its own share of the batch
        values = {**candidate, "micro_batch": size}
        features: Features = {(name, values.get(name)): doubts[name] * doubt for name in doubts}
        for knob, choice, shift in self.prior.unmodelled(candidate):
            features["by", knob, choice] = 3 * KNOBS[knob].cost.speed_doubt * shift
        return features | {
            ("engine", self.prior.engine(candidate).name): 0.02 * doubt,
            ("job", job): 10.0,
            "larger batches": 0.02 * doubt**2 * math.log2(size),
            "overhead": _OVERHEAD_DOUBT * overhead,
            ("overhead", candidate.sharding, candidate.offload): _OVERHEAD_DOUBT * overhead,
        }

    def _learn_speed(self, outcome: Outcome, job: int) -> None:
        if outcome.speed and outcome.verdict is Verdict.FITS:
            error = math.log(outcome.speed.samples_per_second / self.prior.speed(outcome.candidate))
            noise = math.hypot(outcome.speed.uncertainty, 0.01)
            self._speed.learn(self._speed_features(outcome.candidate, job), error, noise)

    def _estimate_speed(self, candidate: Candidate) -> float:
        """In samples a second once anything has been timed, and only relative until then."""
        return self.prior.speed(candidate) * math.exp(self._speed.at(self._speed_features(candidate))[0])

    def gain(self, candidate: Candidate, leader: Candidate) -> float:
        """The share of the leader's time that is expected to be saved by measuring this one, should it fit."""
        mine = self._speed_features(candidate)
        theirs = self._speed_features(leader)
        apart = {name: mine.get(name, 0) - theirs.get(name, 0) for name in {**mine, **theirs}}
        excess = expected_excess(math.log(self.speed(candidate) / self.speed(leader)), self._speed.at(apart)[1])
        return 1 - math.exp(-excess)
