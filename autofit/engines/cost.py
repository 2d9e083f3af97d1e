"""What every engine's memory and time are made from. Each engine's `cost.py` has its own formulas."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from autofit.core.candidate import Candidate
from autofit.core.topology import Topology
from autofit.core.workload import Shape, Workload
from autofit.hardware.catalog import Card
from autofit.knobs.offload_percent import WHOLE

if TYPE_CHECKING:
    from autofit.engines.base import Engine

OFFLOAD_SHARDING = "zero3"  # it has every kind of offload, on any number of GPUs
_QUANTIZED_BYTES = {"4bit": 0.5 + 1 / 64 + 4 / 64 / 256, "8bit": 1.0}  # with scales that are quantized in turn
_EIGHT_BIT_STATE_BYTES = 1.016  # with its scales


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """GPUs of one kind, which fill one node after another."""

    card: Card
    gpus: int
    per_node: int
    host_bytes: int | None = None  # of each node

    @property
    def topology(self) -> Topology:
        return Topology(ranks=self.gpus, nodes=math.ceil(self.gpus / self.per_node))

    @property
    def on_fullest_node(self) -> int:
        return min(self.gpus, self.per_node)


class Extra(NamedTuple):
    """Bytes that an engine holds at one moment, beside the weights and the optimizer's state."""

    gradients: float
    buffers: float  # buckets, gathered weights and temporaries


@dataclass(frozen=True, kw_only=True)
class EngineMemory:
    """One rank's bytes, without activations."""

    weights: float
    optimizer: float  # with master weights, where they are a copy
    at_loss: Extra
    backward_start: Extra  # in the last layer's backward pass
    backward_end: Extra  # in the first layer's
    at_update: Extra
    host: float = 0.0
    host_at_load: float = 0.0  # for the whole node

    @property
    def floor(self) -> float:
        return self.weights + self.optimizer + max(map(sum, (self.at_loss, self.backward_end, self.at_update)))


class Traffic(NamedTuple):
    """Bytes that one rank sends or receives."""

    per_update: float  # among all ranks
    per_micro_batch: float = 0.0  # among the ranks that share one copy of the model
    with_host: float = 0.0  # in each micro-batch


class EngineCost(ABC):
    """One candidate under one engine. A width is the bytes of one number."""

    autocasts = True  # under mixed precision; otherwise it casts the whole model
    layer_seconds = 0.003  # for the host to queue one layer's work
    assumptions: ClassVar[dict[str, str]] = {}  # for the user, by the field of Workload that was left at its default
    holds_layer_inputs = False  # and their gradients, until the backward pass ends

    def __init__(self, engine: Engine, shape: Shape, workload: Workload, hardware: Hardware, c: Candidate) -> None:
        self.shape = shape
        self.workload = workload
        self.hardware = hardware
        self.candidate = c
        self.ranks = hardware.topology.ranks
        self.accumulates = c.accumulation > 1
        self.offloaded_share = 0.0 if c.offload == "none" else c.number("offload_percent", WHOLE) / WHOLE
        self.sequences = c.micro_batch * workload.sequences
        lengths = [length for length in (c.cutoff, workload.longest) if length and shape.has_text]
        self.length = min(lengths, default=1)
        # What one rank's model is given.
        self.is_flattened = c["padding"] == "none"
        self.rows = 1 if self.is_flattened else self.sequences
        self.width = math.ceil(self.length * self.sequences / self.rows / c.sequence_ranks)

        loaded_width = workload.loaded_bits(shape) // 8
        self.compute_width = 2 if workload.is_mixed else max(loaded_width, 2)
        # Of one layer, where several ranks share each sequence.
        key_share = shape.key_heads / shape.heads if shape.heads and shape.key_heads else 1
        keys = 2 * self.sequences * self.length * shape.hidden * key_share
        self.gathered_keys_bytes = keys * self.compute_width if c.sequence_ranks > 1 else 0
        self.master_width = workload.adapter_bits // 8 if shape.frozen else loaded_width
        if engine.widens_weights(workload.is_mixed):
            self.master_width = 4
        state_width: float = 4 if "32bit" in workload.optimizer else self.master_width
        # torch's default updates all tensors at once, through a temporary of their size.
        is_plain = (
            workload.optimizer == "adamw_torch" if c["fused_optimizer"] is None else c["fused_optimizer"] == "off"
        )
        self.temporary_width = self.master_width if is_plain else 0
        if c.optimizer == "8bit" and not (engine.offload_replaces_optimizer and c.offload != "none"):
            state_width = _EIGHT_BIT_STATE_BYTES
            self.temporary_width = 0
        self.state_width = workload.optimizer_states * state_width

        self.quantized = 0
        if c.quantization != "none" and shape.frozen:
            self.quantized = shape.linear + (shape.fused_experts if workload.quantizes_experts else 0)
        frozen_width = loaded_width if self.autocasts else self.compute_width
        if self.quantized and workload.widens_unquantized:
            frozen_width = 4
        self.frozen_bytes: float = (shape.frozen - self.quantized) * frozen_width
        self.frozen_bytes += self.quantized * _QUANTIZED_BYTES.get(c.quantization, 0)
        self.gradient_bytes = shape.trained * self.compute_width
        # The whole model as it is computed with.
        self.gathered_bytes = self.frozen_bytes if self.quantized else shape.frozen * self.compute_width
        self.gathered_bytes += self.gradient_bytes
        has_reference = workload.task == "dpo" and workload.keeps_reference and not shape.frozen
        self.reference_bytes = shape.parameters * self.compute_width if has_reference else 0

    @abstractmethod
    def memory(self) -> EngineMemory: ...

    @abstractmethod
    def traffic(self) -> Traffic: ...

    @property
    def sharded_over(self) -> int:
        """The ranks that share one copy of the optimizer's state."""
        return self.ranks
