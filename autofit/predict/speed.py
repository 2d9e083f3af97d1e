"""How long an update takes: arithmetic, traffic to memory, collectives, and what offload moves and leaves to the CPU.

It is for ranking. The two efficiencies are set from measured Mistral-7B runs on A100s; the rest are round assumptions.
"""

from autofit.engines.cost import EngineCost
from autofit.hardware.catalog import Card
from autofit.predict.activations import Activations

CPU = Card("CPU", gib=0, teraflops=0.1, memory_gb_per_second=20, link_gb_per_second=10)
MATMUL_EFFICIENCY = 0.76  # of the data sheet's rate
TOUCHES = 2.8  # how often each tensor that is made goes to or from memory
_HALF_SPEED_TOKENS = 300  # a micro-batch of this many runs at half that efficiency
_LINK_EFFICIENCY = 0.6
_NETWORK_BYTES_PER_SECOND = 50e9  # for a node
_PCIE_BYTES_PER_SECOND = 16e9
_CPU_UPDATED_WEIGHTS_PER_SECOND = 4e8  # for a rank
_EXPOSED_SHARE = 0.3  # of a transfer that runs beside the arithmetic
_8BIT_SLOWDOWN = 1.8  # by bitsandbytes' outlier decomposition


def _compute_seconds(cost: EngineCost, activations: Activations) -> float:
    shape = cost.shape
    card = cost.hardware.card
    tokens = cost.sequences * cost.length
    forwards = 1 + (cost.candidate.checkpointing != "off") + (cost.workload.task == "dpo")
    passes = forwards + (1 if shape.frozen else 2)
    flops = 2.0 * tokens * (shape.active * passes + shape.adapters * (forwards + 2))
    flops += 2 * tokens * cost.length * shape.hidden * shape.layers * (forwards + 2.5)
    flops += 2 * cost.sequences * shape.tower_tokens * shape.tower * passes
    flops_per_second = card.teraflops * 1e12 * MATMUL_EFFICIENCY * tokens / (tokens + _HALF_SPEED_TOKENS)
    if cost.compute_width > 2:  # without tensor cores
        flops_per_second /= 8
    if cost.candidate.quantization == "8bit":
        flops_per_second /= _8BIT_SLOWDOWN
    moved_bytes = activations.written * TOUCHES + cost.quantized * (forwards + 1) * 2.5
    seconds = flops / flops_per_second + moved_bytes / (card.memory_gb_per_second * 1e9)
    queueing = 0 if card is CPU else shape.layers * cost.layer_seconds
    return max(seconds, queueing) + 0.2 * queueing


def _collective_seconds(cost: EngineCost, size_bytes: float, ranks: int) -> float:
    bytes_per_second = cost.hardware.card.link_gb_per_second * 1e9 * _LINK_EFFICIENCY
    if ranks > cost.hardware.per_node:
        bytes_per_second = min(bytes_per_second, _NETWORK_BYTES_PER_SECOND)
    return size_bytes * (ranks - 1) / ranks / bytes_per_second


def _overlapped(compute: float, transfer: float) -> float:
    return max(compute, transfer) + _EXPOSED_SHARE * min(compute, transfer)


def samples_per_second(cost: EngineCost, activations: Activations) -> float:
    candidate = cost.candidate
    traffic = cost.traffic()
    transfer = _collective_seconds(cost, traffic.per_micro_batch, cost.sharded_over)
    transfer += (traffic.with_host + 2 * activations.offloaded) / _PCIE_BYTES_PER_SECOND
    compute = _compute_seconds(cost, activations)
    seconds = (candidate.accumulation - 1) * _overlapped(compute, transfer)
    seconds += _overlapped(compute, transfer + _collective_seconds(cost, traffic.per_update, cost.ranks))
    updated = cost.shape.trained / cost.sharded_over
    if candidate.offload == "none":
        moved_bytes = updated * (3 * cost.master_width + 2 * cost.state_width) * 2
        seconds += moved_bytes / (cost.hardware.card.memory_gb_per_second * 1e9)
    else:
        seconds += updated * (1 / _CPU_UPDATED_WEIGHTS_PER_SECOND + cost.compute_width / _PCIE_BYTES_PER_SECOND)
    return cost.hardware.topology.global_batch(candidate.samples_per_rank) / seconds
