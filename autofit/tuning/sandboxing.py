"""The sandbox of one tuning: which tier its trials get, and which of their failures are the sandbox's."""

from __future__ import annotations

from dataclasses import dataclass

from autofit.core.sandbox import SandboxFacts
from autofit.probe.records import Plan
from autofit.trial.runner import Observation
from autofit.tuning.context import Context


@dataclass(frozen=True)
class Interference:
    """A trial's failure that the sandbox may have caused."""

    reason: str
    retry: bool  # the sandbox has changed, so the same launch may pass now


class Sandboxing:
    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def facts(self) -> SandboxFacts:
        return SandboxFacts(tier="python", cannot_stop="writes by compiled code and by other programs")

    def enclose(self, plan: Plan) -> Plan:
        """Before each launch."""
        return plan

    def review(self, plan: Plan, observation: Observation) -> Interference | None:
        """After each launch."""
        return None

    def close(self) -> None:
        """After the last launch."""
