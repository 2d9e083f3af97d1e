"""No sharding: one process, or torch's DistributedDataParallel with a whole copy on each rank."""

from __future__ import annotations

from pathlib import Path

from autofit.engines.base import Engine
from autofit.engines.ddp.cost import DdpCost


class Ddp(Engine):
    name = "ddp"
    title = "DDP"
    shardings = ("none",)
    cost = DdpCost

    def widens_weights(self, is_mixed_precision: bool) -> bool:
        return False

    def sharding_in(self, checkpoint: Path) -> str | None:
        return "none" if (checkpoint / "optimizer.pt").exists() else None
