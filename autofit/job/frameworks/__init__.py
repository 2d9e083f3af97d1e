"""How a kind of training program spells its knobs."""

from __future__ import annotations

from typing import Protocol

from autofit.core.knobs import Candidate, Values
from autofit.core.problem import Problem, Traits


class Framework(Protocol):
    def stated(self) -> Values:
        """The knobs that the job's flags and files state."""

    def traits(self, given: Candidate) -> Traits:
        """Which values cannot be written, and why."""

    def write(self, changes: Values, candidate: Candidate, problem: Problem) -> None: ...
