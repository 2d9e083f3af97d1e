"""ZeRO's memory and time. Stage 1 partitions the optimizer's state, stage 2 the gradients too, stage 3 the weights."""

from autofit.core.workload import ZeroBuffers
from autofit.engines.cost import EngineCost, EngineMemory, Extra, Traffic


class DeepSpeedCost(EngineCost):
    autocasts = False

    @property
    def layer_seconds(self) -> float:  # type: ignore[override]
        return 0.012 if self.candidate.sharding == "zero3" else 0.003  # stage 3 hooks every module

    @property
    def sharded_over(self) -> int:
        return 1 if self.candidate.sharding == "none" else self.ranks  # stage 0

    def memory(self) -> EngineMemory:
        shape = self.shape
        width = self.compute_width
        zero = self.workload.zero or ZeroBuffers()
        # Without a config of the job's own, autofit's is predicted, which sizes all buffers by the hidden size.
        usual = min(shape.hidden**2 or shape.parameters // 100, 500_000_000)
        bucket = (zero.reduce_bucket or usual) * width
        # This rank's partition of the trained weights is updated either on its device or on the host.
        on_device = shape.trained / self.sharded_over * (1 - self.offloaded_share)
        on_host = shape.trained / self.sharded_over - on_device
        host = on_host * (4 + 4 + self.state_width)  # master weights, gradients and state
        largest_gradient = 0 if shape.frozen else shape.largest_tensor * width
        weights = self.frozen_bytes + self.gradient_bytes + self.reference_bytes
        partition = on_device * width  # of the gradients
        if self.candidate.sharding == "zero3":
            prefetch = zero.prefetch or 0.9 * usual
            # At the turn of the passes, the weights within the reuse distance stay gathered.
            near = max(zero.reuse_distance or 16 * usual, shape.largest_tensor)
            gathered = min(near + prefetch, shape.parameters) * width
            layer = min(shape.largest_layer + prefetch, shape.parameters) * width
            sub_group = min(zero.sub_group or 16 * usual, on_device)
            in_update = sub_group * (4 + self.temporary_width)
            optimizer = on_device * (4 + self.state_width)
            if 0 < self.offloaded_share < 1:
                # All gradients go through the host, and those of the part on the GPU come back in 32 bits to stay.
                partition = on_device * 4
                in_update = min(sub_group, max(shape.trained / 32, shape.largest_tensor) / self.ranks) * 4
                host += on_device * width
            offloaded = weights / self.ranks if self.candidate.offload == "full" else 0
            return EngineMemory(
                weights=weights / self.ranks - offloaded,
                optimizer=optimizer,
                at_loss=Extra(partition, bucket + gathered),
                backward_start=Extra(partition, bucket + max(gathered, layer) + largest_gradient),
                backward_end=Extra(partition, bucket + layer + 2 * largest_gradient),
                at_update=Extra(partition, bucket + in_update),
                host=host + on_host * width + offloaded,
            )
        master_copy = 4 if width < 4 else 0  # in 32 bits, these stages update the weights themselves
        buckets = 2 * bucket if zero.overlaps else bucket
        accumulated = partition if self.accumulates else 0
        first = accumulated + largest_gradient
        last = first + partition
        if self.candidate.sharding in ("none", "zero1"):
            last = self.gradient_bytes
            if self.accumulates:
                accumulated = first = last
        return EngineMemory(
            weights=weights,
            optimizer=on_device * (master_copy + self.state_width),
            at_loss=Extra(accumulated, 0),
            backward_start=Extra(first, buckets),
            backward_end=Extra(last, buckets),
            # The partition's gradients are joined, and then widened.
            at_update=Extra(on_device * master_copy, on_device * max(2 * width, self.temporary_width)),
            host=host + on_host * width if self.accumulates else host,
        )

    def traffic(self) -> Traffic:
        gradients = self.gradient_bytes
        with_host = 0 if self.candidate.offload == "none" else gradients / self.ranks
        if self.candidate.offload == "full":
            with_host += 2 * self.gathered_bytes / self.ranks
        if self.candidate.sharding in ("none", "zero1"):
            return Traffic(per_update=2 * gradients, with_host=with_host)
        if self.candidate.sharding == "zero2":
            return Traffic(per_update=gradients, per_micro_batch=gradients, with_host=with_host)
        return Traffic(per_update=0, per_micro_batch=2 * self.gathered_bytes + gradients, with_host=with_host)
