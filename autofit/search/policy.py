"""autofit's own sampler: of all launches, the one with the greatest expected gain, if that is worth its time."""

import functools
import statistics
from collections.abc import Collection

import optuna

from autofit.core.candidate import Candidate, Value
from autofit.core.trial import Verdict
from autofit.knobs import KNOBS, layout_of, numerics_of
from autofit.search import escalation, numerics_check, sweeps
from autofit.search.space import Tier
from autofit.search.state import SearchState

WORTH_A_LAUNCH = 0.015  # the share of the time that it must be expected to save
PER_LAUNCH = 0.01  # what each further launch for speed adds to that
NEARLY_FREE = 0.005  # the same for one that stands in for a reference launch, or keeps the job's sharding
SAME_GAIN = 0.01  # within which the launch that changes less goes first
RETRY_COST = 0.10  # what a launch that finds nothing is held to cost, as a share of the speed
LAST_FOR_SPEED = 6  # which leaves room for a confirmation and a reference within eight launches


class PolicySampler(optuna.samplers.BaseSampler):  # type: ignore[misc]
    """Chooses within one tier. It reads the search's state, since a study holds no memory or cause of failure."""

    def __init__(self, state: SearchState, tier: Tier) -> None:
        self._state = state
        self._tier = tier
        self._evidence = state.evidence
        self._estimator = state.estimator
        self.not_worth_more = False  # the job is too short for a launch that it would otherwise have got

    # As GridSampler does, it chooses all knobs at once and hands them out one by one.
    def infer_relative_search_space(self, study: object, trial: object) -> dict[str, object]:
        return {}

    def sample_relative(self, study: object, trial: object, search_space: object) -> dict[str, Value]:
        return {}

    def sample_independent(self, study: object, trial: object, param_name: str, param_distribution: object) -> Value:
        if self._choice is None:
            raise optuna.TrialPruned
        return self._choice[param_name]

    @functools.cached_property
    def _choice(self) -> Candidate | None:
        fits = self._state.fits_in(self._tier)
        return self._faster_than(fits) if fits else self._first_fit()

    def _first_fit(self) -> Candidate | None:
        """A faster layout that may not fit goes first, if it would get a launch in any case."""
        estimator = self._estimator
        leanest = escalation.leanest(self._state, self._tier)
        has_missed_enough = len(escalation.misses(self._state)) >= escalation.MOST_MISSES
        if has_missed_enough and leanest and not self._evidence.count_suspects(leanest):
            return leanest  # that settles the tier either way
        possible = self._least_suspect(list(filter(estimator.possible, self._state.open(self._tier))))
        likely = list(filter(estimator.likely, possible))
        if not likely:
            return max(possible, key=estimator.chance, default=leanest)
        # What a ring costs depends on the links between the GPUs, so it must beat a measured config that has none.
        if any(candidate.sequence_ranks == 1 and candidate.offload == "none" for candidate in likely):
            possible = [candidate for candidate in possible if candidate.sequence_ranks == 1]
            likely = list(filter(estimator.likely, possible))
        safe = max(likely, key=lambda candidate: estimator.speed(candidate) * estimator.chance(candidate))
        fallback_speed = estimator.speed(safe) * (1 - RETRY_COST)
        gains = {candidate: max(estimator.speed(candidate) / fallback_speed - 1, 0) for candidate in possible}
        return self._pick(sweeps.expected_gains(gains, self._state))

    def _faster_than(self, fits: Collection[Candidate]) -> Candidate | None:
        state = self._state
        best = max(fits, key=self._evidence.rate)
        untried = (c for c in state.open(self._tier) if self._estimator.possible(c) and not _is_pointless(c, fits))
        gains = sweeps.expected_gains({c: self._estimator.gain(c, best) for c in untried}, state)
        most_gain = max(gains.values(), default=0)
        explored = self._launches_since_first_fit()
        needs_reference = numerics_check.needs_reference(best, state)

        def is_worth_it(candidate: Candidate) -> bool:
            if needs_reference and self._estimator.likely(candidate) and numerics_of(candidate) != numerics_of(best):
                return gains[candidate] >= NEARLY_FREE
            if self._spares_another_sharding(candidate, best):
                return gains[candidate] >= NEARLY_FREE
            return gains[candidate] >= WORTH_A_LAUNCH + PER_LAUNCH * max(explored - 1, 0)

        worthy = self._least_suspect(list(filter(is_worth_it, gains)))
        # If all launches went on finding a fit, a large gain still gets one more.
        if len(state.trials) >= LAST_FOR_SPEED and (explored > 1 or most_gain < RETRY_COST):
            worthy = []
        if explored and not self._pays(most_gain, self._evidence.rate(best)):
            worthy = []
            self.not_worth_more = most_gain >= WORTH_A_LAUNCH
        # The largest batch is not always the fastest, so a layout that leads by default is swept whatever the estimate.
        leads_by_default = not explored or self._estimator.prior.doubt > 1
        can_be_swept = layout_of(best) not in self._evidence.swept and not state.problem.facts.feeds_itself
        if not worthy and leads_by_default and can_be_swept:
            worthy = [candidate for candidate in gains if layout_of(candidate) == layout_of(best)]
        return self._pick({candidate: gains[candidate] for candidate in worthy}) if worthy else None

    def _spares_another_sharding(self, candidate: Candidate, leader: Candidate) -> bool:
        """A job keeps its own sharding, and so its kind of checkpoint, if that is likely to fit and to be faster."""
        estimator = self._estimator
        is_own = candidate.sharding == self._state.problem.given.sharding != leader.sharding
        return is_own and estimator.likely(candidate) and estimator.speed(candidate) > estimator.speed(leader)

    def _launches_since_first_fit(self) -> int:
        """It counts the launch that found the fit. The job as given does not count."""
        for index, trial in enumerate(self._state.trials):
            if index and any(o.verdict is Verdict.FITS and self._tier.holds(o.candidate) for o in trial.outcomes):
                return len(self._state.trials) - index
        return 0

    def _pays(self, gain: float, samples_per_second: float) -> bool:
        """Whether that gain saves more over the job's length than a launch takes."""
        problem = self._state.problem
        steps = problem.total_steps
        if problem.options.time_budget_seconds or problem.facts.length_is_stale or not (steps and samples_per_second):
            return True
        saved_seconds = gain * steps * problem.global_batch / samples_per_second
        return saved_seconds > statistics.fmean(trial.seconds for trial in self._state.trials)

    def _least_suspect(self, candidates: list[Candidate]) -> list[Candidate]:
        least = min(map(self._evidence.count_suspects, candidates), default=0)
        return [candidate for candidate in candidates if self._evidence.count_suspects(candidate) == least]

    def _pick(self, gains: dict[Candidate, float]) -> Candidate:
        """Of launches with about the same gain, the one that changes the least."""

        def count_changes(candidate: Candidate) -> int:
            own = self._state.problem.given.replace(allocator=candidate.allocator)  # the gain has its cost in it
            return sum(new != old for new, old in zip(layout_of(candidate), layout_of(own), strict=True))

        most_gain = max(gains.values())
        tied = [candidate for candidate in gains if gains[candidate] >= most_gain - min(SAME_GAIN, most_gain / 4)]
        best = min(tied, key=lambda candidate: (count_changes(candidate), -gains[candidate]))
        least_gain = gains[best] - NEARLY_FREE / 2
        alike = [c for c in tied if count_changes(c) == count_changes(best) and gains[c] >= least_gain]
        # Had a leaner one gone first and lacked memory, the others would be ruled out unmeasured.
        return min(alike, key=lambda candidate: (self._state.space.savings(candidate), -gains[candidate]))


def _is_pointless(candidate: Candidate, fits: Collection[Candidate]) -> bool:
    """It splits or recomputes more than it has to, or it has been timed already, with either allocator."""
    # Whole sequences in a smaller batch give each GPU as many tokens, and need no ring.
    if 1 < candidate.sequence_ranks <= candidate.micro_batch and any(fit.sequence_ranks == 1 for fit in fits):
        return True
    is_timed = any(candidate.replace(allocator=allocator) in fits for allocator in KNOBS["allocator"].choices)
    return is_timed or any(other in fits for other in sweeps.recomputing_less(candidate))
