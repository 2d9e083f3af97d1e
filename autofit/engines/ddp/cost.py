"""What it keeps on a rank's device and on the host."""

from __future__ import annotations

from autofit.engines.cost import EngineCost, Extra, State


class DdpCost(EngineCost):
    def memory(self) -> State:
        whole = self.trained * self.master
        buckets = whole * (self.hardware.gpus > 1)
        earlier = whole * (self.candidate.accumulation > 1)
        head = self.shape.head * self.master * (not self.shape.adapters)
        return State(
            weights=self.frozen_bytes + whole + self.reference_bytes,
            optimizer=self.trained * self.state,
            loss=Extra(earlier, buckets),
            top=Extra(earlier or head, buckets),
            bottom=Extra(whole, buckets),
            update=Extra(whole, buckets + self.trained * self.temporary),
        )
