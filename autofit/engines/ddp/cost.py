"""DDP's memory and time: a whole copy on each rank, and one all-reduce in each update."""

from autofit.engines.cost import EngineCost, EngineMemory, Extra, Traffic


class DdpCost(EngineCost):
    layer_seconds = 0.002
    sharded_over = 1

    def memory(self) -> EngineMemory:
        trained = self.shape.trained
        whole = trained * self.master_width
        buckets = whole if self.ranks > 1 else 0
        accumulated = whole if self.accumulates else 0
        return EngineMemory(
            weights=self.frozen_bytes + whole + self.reference_bytes,
            optimizer=trained * self.state_width,
            at_loss=Extra(accumulated, buckets),
            backward_start=Extra(accumulated or self.shape.trained_head * self.master_width, buckets),
            backward_end=Extra(whole, buckets),
            at_update=Extra(whole, buckets + trained * self.temporary_width),
        )

    def traffic(self) -> Traffic:
        return Traffic(per_update=2 * self.shape.trained * self.master_width)
