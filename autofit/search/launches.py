"""What one launch can measure together, and what that is worth."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Purpose, Request
from autofit.engines import engine_of
from autofit.knobs import layout_of
from autofit.search.estimator import Estimator
from autofit.search.evidence import Evidence

SWEEP_WINDOW = 3  # a first, a middle and a last micro-batch
_ALSO_SWEPT = 0.002  # a chance of fitting: one more setting costs little, and the probe stops at the edge
_HOPELESS = 0.7  # of a sure setting's speed


class Launches:
    def __init__(self, problem: Problem, evidence: Evidence, estimator: Estimator) -> None:
        self._problem, self._evidence, self._estimator = problem, evidence, estimator

    def _runs_alone(self, c: Candidate) -> bool:
        """FSDP needs far more memory with accumulation, which a sweep has."""
        return c.accumulation == 1 and (
            engine_of(c).accumulation_takes_memory or self._evidence.failed_only_accumulating(c)
        )

    def promises(self, candidates: Iterable[Candidate], gain: Callable[[Candidate], float]) -> dict[Candidate, float]:
        """The expected gain of each launch that could measure some of these, by the one that promises most."""
        groups, estimator = collections.defaultdict(list), self._estimator
        for candidate in candidates:
            groups[layout_of(candidate), self._runs_alone(candidate)].append(candidate)
        found = {}
        for group in groups.values():
            # They share one error of prediction, so a slower one counts only for the cases in which no faster fits.
            gains, covered, total = {candidate: gain(candidate) for candidate in group}, 0.0, 0.0
            for candidate in sorted(group, key=lambda candidate: -gains[candidate]):
                total += max(estimator.chance(candidate) - covered, 0) * gains[candidate]
                covered = max(covered, estimator.chance(candidate))
            found[max(group, key=lambda candidate: estimator.chance(candidate) * gains[candidate])] = total
        return found

    def around(self, first: Candidate, candidates: list[Candidate]) -> Request:
        """All that is worth measuring in the launch that measures `first`. For that alone, a confirmation."""
        evidence, estimator = self._evidence, self._estimator
        same = [
            c
            for c in candidates
            if layout_of(c) == layout_of(first) and evidence.suspicion(c) <= evidence.suspicion(first)
        ]
        group = [c for c in same if self._runs_alone(c) == self._runs_alone(first)]
        group = [c for c in group if c == first or not self._is_overtaken(c, first, same)]
        splits_fixed = {c.accumulation for c in same} == {self._problem.given.accumulation}
        if not evidence.shortens or splits_fixed:
            group = [c for c in group if c.accumulation == first.accumulation]
        if len(group) == 1:
            return Request(purpose=Purpose.CONFIRM, candidates=(first,), window=first.accumulation)
        group.sort(
            key=lambda c: (estimator.device_bytes(c.replace(accumulation=2)), c.micro_batch, c.checkpointing == "off")
        )
        # The probe can switch checkpointing off and on again only if the job has set it up.
        group.insert(0, group.pop(next((at for at, c in enumerate(group) if c.checkpointing != "off"), 0)))
        longest = max(c.accumulation for c in group)
        window = min(longest, SWEEP_WINDOW) if evidence.shortens and not splits_fixed else longest
        return Request(purpose=Purpose.SWEEP, candidates=tuple(group), window=window)

    def _is_overtaken(self, candidate: Candidate, first: Candidate, same: list[Candidate]) -> bool:
        evidence, estimator = self._evidence, self._estimator
        if layout_of(candidate) in evidence.swept and candidate in evidence.fits:
            leader = max((c for c in same if c in evidence.fits), key=evidence.rate)
            return candidate != leader  # it is timed again only to compare with

        def is_sure(other: Candidate) -> bool:
            return other in evidence.fits or estimator.chance(other) > 1 - _ALSO_SWEPT

        twin = candidate.replace(checkpointing="off")
        recomputes_in_vain = candidate.checkpointing == "on" and twin in same and is_sure(twin)
        hopeless = is_sure(first) and estimator.speed(candidate) < _HOPELESS * estimator.speed(first)
        out_of_reach = candidate not in evidence.fits and estimator.chance(candidate) < _ALSO_SWEPT
        return recomputes_in_vain or out_of_reach or (hopeless and estimator.prior.doubt == 1)
