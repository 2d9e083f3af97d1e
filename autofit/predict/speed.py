"""How long an update takes: arithmetic, traffic to memory, collectives, and what offload moves and leaves to the CPU.

It is for ranking. The two efficiencies are set from measured Mistral-7B runs on A100s; the rest are round assumptions.
"""

from __future__ import annotations

from autofit.engines import engine_of
from autofit.engines.cost import EngineCost
from autofit.predict.activations import Activations

MATMUL_EFFICIENCY = 0.76  # of the data sheet's rate
TOUCHES = 2.8  # how often each tensor that is made goes to or from memory
_FULL_SPEED_TOKENS = 300  # a micro-batch of this many runs at half that efficiency
_LINK_EFFICIENCY = 0.6
_NETWORK = 50e9  # bytes a second, for a node
_PCIE = 16e9
_CPU_UPDATES = 4e8  # weights a second, for a rank
_HIDDEN = 0.7  # of a transfer that runs beside the arithmetic
_LAYER_SECONDS = {"ddp": 0.002, "fsdp": 0.003, "deepspeed": 0.003}  # for the host to queue one layer's work
_ZERO3_LAYER_SECONDS = 0.012  # it hooks every module
_SLOWER = {"8bit": 1.8}  # bitsandbytes' outlier decomposition


def _compute(s: EngineCost, held: Activations) -> float:
    shape, c, card = s.shape, s.candidate, s.hardware.card
    tokens, recomputes = s.sequences * s.length, c.checkpointing != "off"
    forwards = 1 + recomputes + (s.workload.task == "dpo")
    passes = forwards + 1 + (not shape.adapters)
    flops = 2.0 * tokens * (shape.active * passes + shape.adapters * (forwards + 2))
    flops += 2 * tokens * s.length * shape.hidden * shape.layers * (forwards + 2.5)
    flops += 2 * s.sequences * shape.tower_tokens * shape.tower * passes
    rate = (
        card.teraflops * 1e12 * MATMUL_EFFICIENCY * tokens / (tokens + _FULL_SPEED_TOKENS) / (1 if s.width == 2 else 8)
    )
    moved = held.written * TOUCHES + s.quantized * (forwards + 1) * 2.5
    seconds = flops / rate * _SLOWER.get(c.quantization, 1) + moved / (card.memory_gb_per_second * 1e9)
    queueing = _ZERO3_LAYER_SECONDS if c.sharding == "zero3" else _LAYER_SECONDS[engine_of(c).name]
    return max(seconds, shape.layers * queueing) + 0.2 * shape.layers * queueing


def _collective(s: EngineCost, size: float, ranks: int) -> float:
    link = s.hardware.card.link_gb_per_second * 1e9 * _LINK_EFFICIENCY
    return size * (ranks - 1) / ranks / (min(link, _NETWORK) if ranks > s.hardware.per_node else link)


def _beside(compute: float, transfer: float) -> float:
    return max(compute, transfer) + (1 - _HIDDEN) * min(compute, transfer)


def update_seconds(s: EngineCost, held: Activations) -> float:
    c, gpus, gradients = s.candidate, s.hardware.gpus, s.trained * s.width
    gathers = {"fsdp_full": 2, "fsdp_hybrid": 2, "zero3": 2}.get(c.sharding, 0)
    each = _collective(s, gathers * s.gathered_bytes + gradients * (c.sharding in ("zero2", "zero3")), s.sharded_over)
    each += 2 * held.kept / _PCIE * (c.checkpointing == "offload")
    each += 2 * s.gathered_bytes / s.sharded_over / _PCIE * (c.offload == "full")
    each += gradients / gpus / _PCIE * (c.offload != "none" and engine_of(c).name == "deepspeed")
    per_update = {
        "none": 2 * s.trained * s.master,
        "zero1": 2 * gradients,
        "zero2": gradients,
        "zero3": 0,
        "fsdp_grad": s.gathered_bytes + gradients,
        "fsdp_full": gradients,
        "fsdp_hybrid": gradients * (1 + 1 / s.sharded_over),
    }
    compute, part = _compute(s, held), s.trained / (s.sharded_over if c.sharding != "none" else 1)
    if c.offload == "none":
        update = part * (3 * s.master + 2 * s.state) * 2 / (s.hardware.card.memory_gb_per_second * 1e9)
    else:
        update = part * (1 / _CPU_UPDATES + s.width / _PCIE)
    last = _beside(compute, each + _collective(s, per_update[c.sharding], gpus))
    return (c.accumulation - 1) * _beside(compute, each) + last + update
