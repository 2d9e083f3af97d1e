"""What it keeps on a rank's device and on the host."""

from __future__ import annotations

from autofit.core.workload import ZeroBuffers
from autofit.engines.cost import EngineCost, Extra, State


class DeepSpeedCost(EngineCost):
    def memory(self) -> State:
        c, shape, own = self.candidate, self.shape, self.workload.zero or ZeroBuffers()
        # Without a config of the job's own, autofit's is predicted, which sizes all buffers by the hidden size.
        usual = min(shape.hidden**2 or shape.parameters // 100, 500_000_000)
        bucket = (own.reduce_bucket or usual) * self.width
        part = self.trained / self.hardware.gpus
        here = part * (c.offload == "none")
        master = 4 * (
            self.width < 4 or c.sharding == "zero3"
        )  # in 32 bits, stages 1 and 2 update the weights themselves
        largest = shape.largest_tensor * self.width * (not shape.adapters)
        whole = self.frozen_bytes + self.trained * self.width + self.reference_bytes
        host = (part - here) * (4 + 4 + self.state)  # master weights, gradients and state
        if c.sharding != "zero3":
            buckets = bucket * (1 + own.overlaps)
            accumulated = here * self.width * (c.accumulation > 1)
            first_stage = self.trained * self.width * (c.sharding == "zero1")
            return State(
                weights=whole,
                optimizer=here * (master + self.state),
                loss=Extra(first_stage * (c.accumulation > 1) or accumulated, 0),
                top=Extra(first_stage * (c.accumulation > 1) or accumulated + largest, buckets),
                bottom=Extra(first_stage or accumulated + here * self.width + largest, buckets),
                # The partition's gradients are joined, and then widened.
                update=Extra(here * master, here * max(2 * self.width, self.temporary)),
                host=host + (part - here) * self.width * (c.accumulation > 1),
            )
        # At the turn of the passes, the weights within the reuse distance stay gathered.
        near = max(own.reuse_distance or 16 * usual, shape.largest_tensor)
        gathered = min(near + (own.prefetch or 0.9 * usual), shape.parameters) * self.width
        layer = min(self.shape.largest_layer + (own.prefetch or 0.9 * usual), shape.parameters) * self.width
        on_device = c.offload != "full"
        return State(
            weights=whole / self.hardware.gpus * on_device,
            optimizer=here * (master + self.state),
            loss=Extra(here * self.width, bucket + gathered),
            top=Extra(here * self.width, bucket + max(gathered, layer) + largest),
            bottom=Extra(here * self.width, bucket + layer + 2 * largest),
            update=Extra(here * self.width, bucket + min(own.sub_group or 16 * usual, here) * (4 + self.temporary)),
            host=host + (part - here) * self.width + whole / self.hardware.gpus * (not on_device),
        )
