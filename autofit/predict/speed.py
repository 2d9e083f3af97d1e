"""How long an update takes: arithmetic, traffic to memory, collectives, and what offload moves and leaves to the CPU.

It is for ranking. The two efficiencies are set from measured Mistral-7B runs on A100s; the rest are round assumptions.
"""

from autofit.engines.cost import EngineCost
from autofit.hardware.catalog import Card
from autofit.predict.activations import Activations, attention_kind, recomputed_share

CPU = Card("CPU", gib=0, teraflops=0.1, memory_gb_per_second=20, link_gb_per_second=10)
MATMUL_EFFICIENCY = 0.76  # of the data sheet's rate
TOUCHES = 2.8  # how often each tensor that is made goes to or from memory
_HALF_SPEED_TOKENS = 300  # a micro-batch of this many runs at half that efficiency
_LINK_EFFICIENCY = 0.6
BYTES_PER_GIGABIT = 1e9 / 8
USUAL_NETWORK = 400 * BYTES_PER_GIGABIT  # in a second, for a node
_PCIE_BYTES_PER_SECOND = 16e9
_CPU_UPDATED_WEIGHTS_PER_SECOND = 4e8  # for a rank
_EXPOSED_SHARE = 0.3  # of a transfer that runs beside the arithmetic
_MASKED_SLOWDOWN = 3.5  # of attention: that kernel is half as efficient, and does not skip what a causal mask hides
_UNFUSED_SLOWDOWN = 20 / 7  # of AdamW's update: the tensors that its kernels read and write, against the fused one's
_8BIT_SLOWDOWN = 1.8  # by bitsandbytes' outlier decomposition


def _compute_seconds(cost: EngineCost, activations: Activations) -> float:
    shape = cost.shape
    card = cost.hardware.card
    tokens = cost.rows * cost.width
    recomputed = recomputed_share(cost)
    forwards = 1 + recomputed + (cost.workload.task == "dpo")
    passes = forwards + (1 if shape.frozen else 2)
    flops = 2.0 * tokens * (shape.active * passes + shape.adapters * (forwards + 2))
    attended = cost.length * (_MASKED_SLOWDOWN if attention_kind(cost) == "masked" else 1)
    if cost.is_flattened and cost.candidate.attention != "flash":  # a mask over the whole row keeps the samples apart
        attended *= cost.sequences
    attention_forwards = forwards - recomputed if cost.candidate.checkpointing == "selective" else forwards
    flops += 2 * tokens * attended * shape.hidden * shape.layers * (attention_forwards + 2.5)
    flops += 2 * cost.sequences * shape.tower_tokens * shape.tower * passes
    flops_per_second = card.teraflops * 1e12 * MATMUL_EFFICIENCY * tokens / (tokens + _HALF_SPEED_TOKENS)
    if cost.compute_width > 2:  # tf32 has half the rate of 16 bits, and plain 32 bits have no tensor cores
        flops_per_second /= 2 if cost.workload.has_tf32 else 8
    if cost.candidate.quantization == "8bit":
        flops_per_second /= _8BIT_SLOWDOWN
    moved_bytes = activations.written * TOUCHES + cost.quantized * (forwards + 1) * 2.5
    seconds = flops / flops_per_second + moved_bytes / (card.memory_gb_per_second * 1e9)
    queueing = 0 if card is CPU else shape.layers * cost.layer_seconds
    return max(seconds, queueing) + 0.2 * queueing


def _collective_seconds(cost: EngineCost, size_bytes: float, ranks: int, network: float) -> float:
    bytes_per_second = cost.hardware.card.link_gb_per_second * 1e9 * _LINK_EFFICIENCY
    if ranks > cost.hardware.per_node:
        bytes_per_second = min(bytes_per_second, network)
    return size_bytes * (ranks - 1) / ranks / bytes_per_second


def _overlapped(compute: float, transfer: float) -> float:
    return max(compute, transfer) + _EXPOSED_SHARE * min(compute, transfer)


def samples_per_second(cost: EngineCost, activations: Activations, network: float = USUAL_NETWORK) -> float:
    """`network` is the bytes that a node can send in a second."""
    candidate = cost.candidate
    traffic = cost.traffic()
    transfer = _collective_seconds(cost, traffic.per_micro_batch, cost.sharded_over, network)
    transfer += (traffic.with_host + 2 * activations.offloaded) / _PCIE_BYTES_PER_SECOND
    compute = _compute_seconds(cost, activations)
    # Keys and values go round in each pass, and their gradients in 32 bits.
    shared_bytes = cost.gathered_keys_bytes * cost.shape.layers * (4 + recomputed_share(cost))
    compute += _collective_seconds(cost, shared_bytes, candidate.sequence_ranks, network)
    seconds = (candidate.accumulation - 1) * _overlapped(compute, transfer)
    seconds += _overlapped(compute, transfer + _collective_seconds(cost, traffic.per_update, cost.ranks, network))
    updated = cost.shape.trained / cost.sharded_over
    moved_bytes = updated * (1 - cost.offloaded_share) * (3 * cost.master_width + 2 * cost.state_width) * 2
    if cost.temporary_width:
        moved_bytes *= _UNFUSED_SLOWDOWN
    seconds += moved_bytes / (cost.hardware.card.memory_gb_per_second * 1e9)
    on_host = 1 / _CPU_UPDATED_WEIGHTS_PER_SECOND + cost.compute_width / _PCIE_BYTES_PER_SECOND
    seconds += updated * cost.offloaded_share * on_host
    return cost.hardware.topology.batch_of(candidate) / seconds
