"""A known dead end, as data. Each knob and each engine lists its own, and `search.rules` applies them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem


@dataclass(frozen=True)
class Rule:
    """A combination of values that is not worth a trial."""

    knobs: tuple[str, ...]  # a candidate that keeps the job's own values of these is never ruled out
    forbids: Callable[[Candidate, Problem], object]
    reason: str  # for the user, with what would bring it back; it may name fields of {constraints}
    # The combination runs, but is pointless or trains otherwise. Pinning one of its knobs lets a trial have the say.
    advisory: bool = False

    def applies(self, candidate: Candidate, problem: Problem) -> bool:
        changed = [knob for knob in self.knobs if candidate[knob] != problem.given[knob]]
        if not changed or not self.forbids(candidate, problem):
            return False
        is_pinned = any(knob in problem.options.pins for knob in changed)
        return not (self.advisory and is_pinned)
