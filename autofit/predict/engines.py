"""What each engine keeps on a rank's device and on the host, at the moments of a step at which memory can peak."""

from __future__ import annotations

from dataclasses import dataclass

from autofit.core.workload import ZeroBuffers
from autofit.predict.sizes import Sizes


@dataclass(frozen=True)
class Extra:
    gradients: float
    buffers: float  # buckets, gathered weights and temporaries


@dataclass(frozen=True, kw_only=True)
class State:
    weights: float
    optimizer: float  # with master weights, where they are a copy
    loss: Extra
    top: Extra  # in the last layer's backward pass
    bottom: Extra  # in the first layer's
    update: Extra
    host: float = 0.0  # of this rank


def state_of(sizes: Sizes) -> State:
    return {"ddp": _replicated, "fsdp": _fsdp, "deepspeed": _zero}[sizes.candidate.engine](sizes)


def _replicated(s: Sizes) -> State:
    whole = s.trained * s.master
    buckets = whole * (s.hardware.gpus > 1)
    earlier = whole * (s.candidate.accumulation > 1)
    head = s.shape.head * s.master * (not s.shape.adapters)
    return State(
        weights=s.frozen_bytes + whole + s.reference_bytes,
        optimizer=s.trained * s.state,
        loss=Extra(earlier, buckets),
        top=Extra(earlier or head, buckets),
        bottom=Extra(whole, buckets),
        update=Extra(whole, buckets + s.trained * s.temporary),
    )


def _fsdp(s: Sizes) -> State:
    c, shape, share = s.candidate, s.shape, 1 / s.sharded_over
    here = share * (c.offload == "none")
    root = shape.outside_layers * s.width  # the embeddings and the head stay gathered throughout
    layer = (s.gathered_bytes - root) * s.layer_share
    layer_gradients = (s.trained if shape.adapters else s.trained - shape.outside_layers) * s.layer_share * s.width
    head = shape.head * s.width * (not shape.adapters)
    shards = s.trained * s.master * here
    # Until the last micro-batch of an update, every rank keeps whole gradients.
    earlier = s.trained * s.width * (c.accumulation > 1)
    # The layer at work and the next, which a reentrant checkpoint hides from FSDP1.
    prefetches = s.workload.fsdp_version == 2 or not s.workload.reentrant or c.checkpointing == "off"
    in_flight = (1 + prefetches) * layer + 2 * layer_gradients
    # Under FSDP2, accelerate makes units of their own of the embeddings and the head, unless they are tied.
    apart = s.workload.fsdp_version == 2 and c.sharding != "fsdp_grad" and shape.outside_layers > 1.5 * shape.head
    at_loss, root, head = (shape.head * s.width, 0, 0) if apart else (root, root, head)
    all_layers = (s.gathered_bytes - root) * (c.sharding == "fsdp_grad")
    weights = s.frozen_bytes + s.trained * s.master + s.reference_bytes
    return State(
        weights=weights * here,
        optimizer=s.trained * s.state * here,
        loss=Extra(earlier, at_loss + all_layers),
        top=Extra(earlier or head, root + max(in_flight, all_layers + 2 * layer_gradients)),
        bottom=Extra(max(earlier, shards + head), root + max(in_flight, all_layers * (c.accumulation > 1))),
        update=Extra(shards, s.trained * s.temporary * here),
        host=(weights + s.trained * (s.master + s.state)) * (share - here),
    )


def _zero(s: Sizes) -> State:
    c, shape, own = s.candidate, s.shape, s.workload.zero or ZeroBuffers()
    # Without a config of the job's own, autofit's is predicted, which sizes all buffers by the hidden size.
    usual = min(shape.hidden**2 or shape.parameters // 100, 500_000_000)
    bucket = (own.reduce_bucket or usual) * s.width
    part = s.trained / s.hardware.gpus
    here = part * (c.offload == "none")
    master = 4 * (s.width < 4 or c.sharding == "zero3")  # in 32 bits, stages 1 and 2 update the weights themselves
    largest = shape.largest_tensor * s.width * (not shape.adapters)
    whole = s.frozen_bytes + s.trained * s.width + s.reference_bytes
    host = (part - here) * (4 + 4 + s.state)  # master weights, gradients and state
    if c.sharding != "zero3":
        buckets = bucket * (1 + own.overlaps)
        accumulated = here * s.width * (c.accumulation > 1)
        first_stage = s.trained * s.width * (c.sharding == "zero1")
        return State(
            weights=whole,
            optimizer=here * (master + s.state),
            loss=Extra(first_stage * (c.accumulation > 1) or accumulated, 0),
            top=Extra(first_stage * (c.accumulation > 1) or accumulated + largest, buckets),
            bottom=Extra(first_stage or accumulated + here * s.width + largest, buckets),
            # The partition's gradients are joined, and then widened.
            update=Extra(here * master, here * max(2 * s.width, s.temporary)),
            host=host + (part - here) * s.width * (c.accumulation > 1),
        )
    # At the turn of the passes, the weights within the reuse distance stay gathered.
    near = max(own.reuse_distance or 16 * usual, shape.largest_tensor)
    gathered = min(near + (own.prefetch or 0.9 * usual), shape.parameters) * s.width
    layer = min(s.shape.largest_layer + (own.prefetch or 0.9 * usual), shape.parameters) * s.width
    on_device = c.offload != "full"
    return State(
        weights=whole / s.hardware.gpus * on_device,
        optimizer=here * (master + s.state),
        loss=Extra(here * s.width, bucket + gathered),
        top=Extra(here * s.width, bucket + max(gathered, layer) + largest),
        bottom=Extra(here * s.width, bucket + layer + 2 * largest),
        update=Extra(here * s.width, bucket + min(own.sub_group or 16 * usual, here) * (4 + s.temporary)),
        host=host + (part - here) * s.width + whole / s.hardware.gpus * (not on_device),
    )
