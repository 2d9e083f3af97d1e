"""What is said of a job before any trial. Faults stop it, and are all told in one go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autofit.core.errors import UsageError


@dataclass(frozen=True)
class Diagnostic:
    """A fault in a job or a warning about it, and its cure."""

    message: str
    hint: str
    is_fault: bool = True  # False: a warning


def refuse_faults(diagnostics: Sequence[Diagnostic]) -> None:
    faults = [diagnostic for diagnostic in dict.fromkeys(diagnostics) if diagnostic.is_fault]
    if len(faults) == 1:
        raise UsageError(faults[0].message, faults[0].hint)
    if faults:
        listed = "".join(f"\n{fault.message}\n  cure: {fault.hint}" for fault in faults)
        raise UsageError(f"the job has {len(faults)} faults{listed}", "mend them all and run the same command again.")
