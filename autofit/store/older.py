"""Reads results and trials that may lack newer fields. For those alone, the fields come from the stored sentences."""

from __future__ import annotations

from typing import Any

from autofit.core.result import Result
from autofit.core.serial import build
from autofit.core.trial import Trial


def result_from(stored: dict[str, Any]) -> Result:
    for fixed in stored.get("fixed_in_code", ()):
        fixed.setdefault("has_gain", fixed["gain"] != "no gain")
        fixed.setdefault("left_out", [key for key, reason in stored["left_out"].items() if fixed["change"] in reason])
    return build(Result, stored)


def trial_from(stored: dict[str, Any]) -> Trial:
    from autofit.diagnose.failures import may_lack_memory  # slow to import, and a reuse reads no trial

    for outcome in stored["outcomes"]:
        outcome.setdefault("is_projected", "(projected)" in outcome["reason"])
        outcome.setdefault("may_lack_memory", may_lack_memory(outcome["reason"]))
    return build(Trial, stored)
