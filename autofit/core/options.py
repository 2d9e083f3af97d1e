"""What the user asks of autofit, whether on the command line or in autofit.yaml."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path | None = None
    pins: dict[str, tuple[int | str, ...]] = field(default_factory=dict)
    allowed: tuple[str, ...] = ()
    places: dict[str, str] = field(default_factory=dict)  # --map
    global_batch: int | None = None
    memory_limit_bytes: int | None = None
    headroom: float = 0.05
    time_budget_seconds: float | None = None
    scratch: Path | None = None
    retune: bool = False
    no_tune: bool = False
    recover: int | None = None  # restarts; None hands over without a supervisor
    resume_place: str | None = None  # --map resume
    allows_data_order: bool = False  # a training may resume at another place in its data

    def permits(self, knob: str) -> bool:
        """Whether a knob that changes the training may be changed. Naming a value allows it."""
        return knob in self.allowed or knob in self.pins

    def steering(self) -> dict[str, Any]:
        """The options that change the answer but no measurement, in the form in which they are stored."""
        return {
            "pins": {knob: list(values) for knob, values in sorted(self.pins.items())},
            "allowed": sorted(self.allowed),
            "global_batch": self.global_batch,
            "headroom": self.headroom,
        }
