"""Counts the updates of a plain loop, and undoes GradScaler's scale in those that are watched."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ..session import Session

if TYPE_CHECKING:
    import torch


class StepCounter:
    def __init__(self, session: Session) -> None:
        self.updates = 0
        self.has_overflowed = False  # in the last update that was watched
        self.scaler: torch.amp.GradScaler | None = None  # once it has scaled a loss
        self._session = session
        self._backward_passes = 0  # as of the last update

    def unscaled(self, tensors: Any) -> torch.Tensor:
        """The loss, from what `backward` was given. Reading the scale waits for the GPU."""
        loss = tensors if hasattr(tensors, "detach") else tensors[0]
        return loss / self.scaler.get_scale() if self.scaler and self._session.watch else loss

    def before_scaler_step(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        """It is an update even if overflow makes the scaler skip the optimizer's step."""
        if self._session.watch:
            with contextlib.suppress(RuntimeError):  # the script has done so, to clip
                scaler.unscale_(optimizer)
            self.has_overflowed = any(map(bool, scaler._found_inf_per_device(optimizer).values()))
        self.before_step()

    def before_step(self) -> None:
        """Several optimizers may step for one update, and one may wrap another."""
        if self._session.backward_passes != self._backward_passes:
            self._backward_passes = self._session.backward_passes
            self.updates += 1
            self._session.update_begins()
