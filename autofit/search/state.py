"""The state of a search after some trials: what fits, and what is still open."""

import functools
from collections.abc import Callable, Sequence

from autofit.core.answer import Objection
from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Purpose, Request, Trial, Verdict
from autofit.knobs import SPLIT, numerics_of
from autofit.search import late, split_check
from autofit.search.estimator import Estimator
from autofit.search.evidence import Evidence, outside_fault
from autofit.search.space import Space, Tier

FRAGMENT_SHARE = 0.5  # of the activations: what batches of changing size may strand in the default allocator's blocks

Estimate = Callable[[Sequence[Outcome]], Estimator]


class SearchState:
    """The space, the evidence and the estimator together. A candidate is open until something rules it out."""

    def __init__(self, space: Space, trials: Sequence[Trial], estimate: Estimate) -> None:
        self.space = space
        self.problem = space.problem
        self.trials = [trial for count, trial in enumerate(trials, 1) if not outside_fault(trials[:count])]
        self.keeps_own_numerics = False  # another engine or kernel was faster, but its gradients could not be compared
        self.split_objection = self._earlier_split_objection()
        self.lean_first: dict[Tier, list[Candidate]] = {}  # each tier's order, once `escalation` has sorted it
        self._estimate = estimate
        self._rejected: list[Outcome] = late.outcomes(self.problem)
        self._learn()

    def _learn(self) -> None:
        self.evidence = Evidence(self.problem, self.trials, self._rejected)
        self.estimator = self._estimate(self.evidence.outcomes)
        self.ruled_out = functools.cache(lambda c: self.evidence.ruled_out(c, self.estimator.resident_bytes))

    def _earlier_split_objection(self) -> Objection | None:
        """What one split has shown holds for the others, also when that config no longer leads."""
        if known_cause := self.problem.split_matters():
            return Objection(known_cause, "")
        for trial in self.trials:
            has_fitted = any(outcome.verdict is Verdict.FITS for outcome in trial.outcomes)
            if trial.request.purpose is Purpose.CONFIRM and trial.loop and has_fitted:
                finding = split_check.check(trial, self.trials, self.problem)
                if finding.objection and not finding.request:
                    return finding.objection
        return None

    def reject(self, objection: Outcome | None) -> bool:
        """Adds a failed check to the evidence, and says whether it is news."""
        if objection is None or objection in self._rejected:
            return False
        self._rejected.append(objection)
        self._learn()
        return True

    def object_to_split(self, objection: Objection | None) -> bool:
        """Records it, and says whether the split must stay for it."""
        self.split_objection = self.split_objection or objection
        return objection is not None and self.holds_split()

    def holds_split(self) -> bool:
        """An objection holds it, unless the user has freed it or the job resumes from another split already."""
        problem = self.problem
        if self.split_objection is None or any(map(problem.options.permits, SPLIT)):
            return False
        has_changed = problem.resumed is not None and problem.resumed.micro_batch != problem.given.micro_batch
        return not has_changed and problem.global_batch == problem.topology.batch_of(problem.given)

    def is_permitted(self, candidate: Candidate) -> bool:
        if candidate.micro_batch != self.problem.given.micro_batch and self.holds_split():
            return False
        prior = self.estimator.prior
        if not all(late.is_clearly_leaner(candidate, one, self.problem, prior) for one in self.problem.late_failures):
            return False
        return not (self.keeps_own_numerics and numerics_of(candidate) != numerics_of(self.problem.given))

    def is_open(self, candidate: Candidate) -> bool:
        return self.is_permitted(candidate) and not self.ruled_out(candidate)

    def open(self, tier: Tier) -> list[Candidate]:
        return list(filter(self.is_open, self.space.candidates(tier)))

    def fits_in(self, tier: Tier) -> dict[Candidate, Outcome]:
        held = [candidate for candidate in self.evidence.fits if tier.holds(candidate) and self.is_open(candidate)]
        offered = set(self.space.candidates(tier)) if held else set()
        return {candidate: self.evidence.fits[candidate] for candidate in held if candidate in offered}

    def may_fragment(self, candidate: Candidate) -> bool:
        """A trial's worst batch meets an empty cache. In an epoch it meets blocks that smaller ones have split."""
        device = self.problem.facts.device
        has_failed = late.has_failed_in_steps(self.problem)
        if not (
            (self.problem.lengths_differ or has_failed) and self.problem.on_cuda and device and device.capacity_bytes
        ):
            return False
        if candidate.allocator != "default" or not device.native_allocator:
            return False
        if has_failed:
            return True
        measured = self.evidence.fits.get(candidate)
        if measured and measured.memory:
            allocated_bytes: float = measured.memory.allocated_bytes
        else:
            allocated_bytes = self.estimator.device_bytes(candidate) - device.context_bytes
        stranded_bytes = FRAGMENT_SHARE * max(allocated_bytes - self.estimator.resident_bytes(candidate), 0)
        return device.context_bytes + allocated_bytes + stranded_bytes > self.problem.budget_bytes  # run.sh's cap

    def confirmation_request(self, candidate: Candidate, tier: Tier) -> Request:
        """A launch of the candidate as it would be written, with an allocator and an evaluation batch that suit it."""
        expandable = candidate.replace(allocator="expandable")
        if self.may_fragment(candidate) and expandable in self.open(tier):
            candidate = expandable
        return Request.alone(Purpose.CONFIRM, self.evidence.with_eval_batch(candidate))
