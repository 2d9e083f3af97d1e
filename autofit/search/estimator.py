"""The arithmetic, corrected by the measurements so far. It orders and prunes; only a trial vets."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from autofit.core.knobs import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome
from autofit.search.arithmetic import Arithmetic

_CACHE_SHARE = {"default": 1.10, "expandable": 1.02}  # held over allocated


class Estimator(Protocol):
    def device_bytes(self, candidate: Candidate) -> float: ...

    def resident_bytes(self, candidate: Candidate) -> float:
        """What is on the device between steps, when the job evaluates and saves."""

    def likely(self, candidate: Candidate) -> bool:
        """Expected to fit."""

    def possible(self, candidate: Candidate) -> bool:
        """Fits if the estimate errs as far as it may."""

    def conceivable(self, candidate: Candidate) -> bool:
        """Its weights, gradients and optimizer state alone would fit."""

    def speed(self, candidate: Candidate, hopeful: bool = False) -> float:
        """In samples a second once anything has been timed, and only relative until then."""


def _distance(one: Candidate, other: Candidate) -> tuple[int, float]:
    differing = sum(a != b for a, b in zip(one.layout, other.layout, strict=True))
    differing += 2 * (one.engine != other.engine) + (one.checkpointing != other.checkpointing)
    return differing, max(one.micro_batch / other.micro_batch, other.micro_batch / one.micro_batch)


def as_run(outcome: Outcome) -> Candidate:
    return outcome.candidate.but(accumulation=outcome.window)


class SimpleEstimator:
    def __init__(self, problem: Problem, outcomes: Sequence[Outcome], speeds: dict[Candidate, float]) -> None:
        self._problem, self._speeds = problem, speeds
        self._arithmetic = Arithmetic(problem)
        self._parts = functools.cache(self._arithmetic.parts)
        self._measured = {as_run(o): o.memory for o in outcomes if o.memory and o.memory.step_bytes}
        device = problem.facts.device
        self._context = device.context_bytes if device else 0
        self._scales: dict[tuple[object, ...], float | None] = {}
        self.device_bytes = functools.cache(self._device_bytes)
        self._timed_values = frozenset(pair for candidate in speeds for pair in vars(candidate).items())
        self._failed = [as_run(o) for o in outcomes if o.verdict.lacks_device_memory and o.phase == "step"]

    def _scale(self, candidate: Candidate) -> float | None:
        key = candidate.checkpointing, candidate.fused_loss, candidate.attention
        if key not in self._scales:
            self._scales[key] = self._measured_scale(candidate)
        return self._scales[key]

    def _measured_scale(self, candidate: Candidate) -> float | None:
        """Measured over estimated activations, from the most alike measurement in which they made the peak."""
        usable = []
        for other, memory in self._measured.items():
            parts = self._parts(other)
            rest = parts.resident + (parts.gradients if other.accumulation > 1 else 0)
            if memory.step_bytes > 1.15 * (parts.floor + parts.update) and parts.activations:
                unlike = [candidate[knob] != other[knob] for knob in ("checkpointing", "fused_loss", "attention")]
                share = (memory.step_bytes - rest) / memory.step_bytes
                usable.append((unlike, -share, (memory.step_bytes - rest) / parts.activations))
        return min(usable)[2] if usable else None

    def _allocated(self, candidate: Candidate) -> float:
        return self._parts(candidate).peak(candidate.accumulation > 1, self._scale(candidate) or 1.0)

    def _relatives(self, candidate: Candidate) -> list[Candidate]:
        key = candidate.sharding, candidate.offload, candidate.quantization, candidate.optimizer
        return [c for c in self._measured if (c.sharding, c.offload, c.quantization, c.optimizer) == key]

    def _device_bytes(self, candidate: Candidate) -> float:
        allocated = self._allocated(candidate)
        if relatives := self._relatives(candidate):
            nearest = min(relatives, key=lambda other: _distance(candidate, other))
            allocated = max(allocated + self._measured[nearest].step_bytes - self._allocated(nearest), allocated / 2)
        return self._context + allocated * (_CACHE_SHARE[candidate.allocator] if self._problem.on_cuda else 1.0)

    def resident_bytes(self, candidate: Candidate) -> float:
        return self._parts(candidate).resident

    def _fits_host(self, candidate: Candidate) -> bool:
        return self._arithmetic.host_bytes(candidate) <= (self._problem.host_bytes or float("inf"))

    @functools.cached_property
    def _surprise(self) -> float:
        """How far the estimate has fallen short, while nothing measured can correct it."""
        if self._measured:
            return 1.0
        budget = self._problem.budget_bytes
        return max(
            (1.3 * budget / max(self.device_bytes(c), 1) for c in self._failed if self.device_bytes(c) < budget),
            default=1.0,
        )

    def likely(self, candidate: Candidate) -> bool:
        return self.device_bytes(candidate) * self._surprise <= self._problem.budget_bytes and self.possible(candidate)

    def possible(self, candidate: Candidate) -> bool:
        if not self.conceivable(candidate) or any(self._no_leaner(candidate, failed) for failed in self._failed):
            return False
        if self._scale(candidate) is None:
            least = self._context + 0.9 * self._parts(candidate).peak(candidate.accumulation > 1, scale=0.5)
        else:
            doubt = 0.88 if self._relatives(candidate) else 0.82
            least = self._context + doubt * (self.device_bytes(candidate) - self._context)
        return least <= self._problem.budget_bytes

    def _no_leaner(self, candidate: Candidate, failed: Candidate) -> bool:
        """Across layouts, where the order of the knobs' values alone proves nothing."""
        mine, theirs = self._parts(candidate), self._parts(failed)
        if candidate.allocator != failed.allocator == "default" or candidate.accumulation == 1 < failed.accumulation:
            return False
        margin = 1.0 if candidate.engine == failed.engine else 1.1
        heavier = mine.floor >= margin * theirs.floor and mine.floor + mine.update >= theirs.floor + theirs.update
        return heavier and mine.activations >= theirs.activations

    def conceivable(self, candidate: Candidate) -> bool:
        fits_device = self._context + 0.85 * self._parts(candidate).floor <= self._problem.budget_bytes
        return fits_device and self._fits_host(candidate)

    def speed(self, candidate: Candidate, hopeful: bool = False) -> float:
        untimed = frozenset(vars(candidate).items()) - self._timed_values if hopeful else frozenset()
        prior = self._arithmetic.speed(candidate, untimed)
        same_work = [other for other in self._speeds if other.cutoff == candidate.cutoff]
        if not same_work:
            return prior
        nearest = min(same_work, key=lambda other: _distance(candidate, other))
        return self._speeds[nearest] * prior / self._arithmetic.speed(nearest)
