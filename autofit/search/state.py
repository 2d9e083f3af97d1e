"""The state of a search after some trials: what fits, and what is still open."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Trial
from autofit.guards.loop import Objection
from autofit.knobs import SPLIT, numerics_of
from autofit.search.estimator import Estimator
from autofit.search.evidence import Evidence
from autofit.search.faults import without_outside_faults
from autofit.search.space import Space, Tier

FRAGMENT_SHARE = 0.5  # of the activations: what batches of changing size may strand in the default allocator's blocks

Estimate = Callable[[Sequence[Outcome]], Estimator]


class SearchState:
    def __init__(self, space: Space, trials: Sequence[Trial], estimate: Estimate) -> None:
        self.space, self.problem, self._estimate = space, space.problem, estimate
        self.trials = without_outside_faults(trials)
        known_cause = self.problem.split_matters()
        self.split_objection = Objection(known_cause, "") if known_cause else None
        self.holds_numerics = False  # another engine or kernel was faster, but its gradients could not be compared
        self._rejected: list[Outcome] = []
        self._learn()

    def _learn(self) -> None:
        self.evidence = Evidence(self.problem, self.trials, self._rejected)
        self.estimator = self._estimate(self.evidence.outcomes)

    def reject(self, objection: Outcome | None) -> bool:
        """Whether it changes anything."""
        if objection is None or objection in self._rejected:
            return False
        self._rejected.append(objection)
        self._learn()
        return True

    def object_to_split(self, objection: Objection) -> bool:
        """Whether the split must now stay."""
        self.split_objection = self.split_objection or objection
        return self.holds_split()

    def may_change_split(self) -> bool:
        """The user has said so, or checkpoints that the job will resume from have another split already."""
        options, resumed, given = self.problem.options, self.problem.resumed, self.problem.given
        has_changed = resumed is not None and resumed.micro_batch != given.micro_batch
        other_update = self.problem.global_batch != self.problem.topology.global_batch(given.samples_per_rank)
        return any(map(options.permits, SPLIT)) or other_update or has_changed

    def holds_split(self) -> bool:
        return self.split_objection is not None and not self.may_change_split()

    def is_permitted(self, candidate: Candidate) -> bool:
        given = self.problem.given
        if candidate.micro_batch != given.micro_batch and self.holds_split():
            return False
        return not (self.holds_numerics and numerics_of(candidate) != numerics_of(given))

    def is_open(self, candidate: Candidate) -> bool:
        if not self.is_permitted(candidate):
            return False
        return self.evidence.ruled_out(candidate, self.estimator.resident_bytes) is None

    def open(self, tier: Tier) -> list[Candidate]:
        return list(filter(self.is_open, self.space.candidates(tier)))

    def fits_in(self, tier: Tier) -> dict[Candidate, Outcome]:
        held = [candidate for candidate in self.evidence.fits if tier.holds(candidate) and self.is_open(candidate)]
        offered = set(self.space.candidates(tier)) if held else set()
        return {candidate: self.evidence.fits[candidate] for candidate in held if candidate in offered}

    def best_tier(self) -> tuple[Tier | None, dict[Candidate, Outcome]]:
        return next(((tier, fits) for tier in self.space.tiers if (fits := self.fits_in(tier))), (None, {}))

    def may_fragment(self, candidate: Candidate) -> bool:
        """A trial's worst batch meets an empty cache. In an epoch it meets blocks that smaller ones have split."""
        problem, device = self.problem, self.problem.facts.device
        if not (problem.lengths_differ and problem.on_cuda and device and device.capacity_bytes):
            return False
        if candidate.allocator != "default" or not device.native_allocator:
            return False
        memory = getattr(self.evidence.fits.get(self.evidence.key(candidate)), "memory", None)
        allocated = memory.allocated_bytes if memory else self.estimator.device_bytes(candidate) - device.context_bytes
        stranded = FRAGMENT_SHARE * max(allocated - self.estimator.resident_bytes(candidate), 0)
        return device.context_bytes + allocated + stranded > problem.budget_bytes  # run.sh may cap it there

    def safe_from_fragments(self, candidate: Candidate, candidates: list[Candidate]) -> Candidate:
        twin = candidate.replace(allocator="expandable")
        return twin if self.may_fragment(candidate) and twin in candidates else candidate
