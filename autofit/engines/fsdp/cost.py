"""What it keeps on a rank's device and on the host."""

from __future__ import annotations

from autofit.engines.cost import EngineCost, Extra, State


class FsdpCost(EngineCost):
    def memory(self) -> State:
        c, shape, share = self.candidate, self.shape, 1 / self.sharded_over
        here = share * (c.offload == "none")
        root = shape.outside_layers * self.width  # the embeddings and the head stay gathered throughout
        layer = (self.gathered_bytes - root) * self.layer_share
        layer_gradients = (
            (self.trained if shape.adapters else self.trained - shape.outside_layers) * self.layer_share * self.width
        )
        head = shape.head * self.width * (not shape.adapters)
        shards = self.trained * self.master * here
        # Until the last micro-batch of an update, every rank keeps whole gradients.
        earlier = self.trained * self.width * (c.accumulation > 1)
        # The layer at work and the next, which a reentrant checkpoint hides from FSDP1.
        prefetches = self.workload.fsdp_version == 2 or not self.workload.reentrant or c.checkpointing == "off"
        in_flight = (1 + prefetches) * layer + 2 * layer_gradients
        # Under FSDP2, accelerate makes units of their own of the embeddings and the head, unless they are tied.
        apart = (
            self.workload.fsdp_version == 2 and c.sharding != "fsdp_grad" and shape.outside_layers > 1.5 * shape.head
        )
        at_loss, root, head = (shape.head * self.width, 0, 0) if apart else (root, root, head)
        all_layers = (self.gathered_bytes - root) * (c.sharding == "fsdp_grad")
        weights = self.frozen_bytes + self.trained * self.master + self.reference_bytes
        return State(
            weights=weights * here,
            optimizer=self.trained * self.state * here,
            loss=Extra(earlier, at_loss + all_layers),
            top=Extra(earlier or head, root + max(in_flight, all_layers + 2 * layer_gradients)),
            bottom=Extra(max(earlier, shards + head), root + max(in_flight, all_layers * (c.accumulation > 1))),
            update=Extra(shards, self.trained * self.temporary * here),
            host=(weights + self.trained * (self.master + self.state)) * (share - here),
        )
