"""One candidate's weights, in the numbers that the memory and the speed are both made from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.workload import Shape, Workload
from autofit.hardware.catalog import Card

_QUANTIZED_BYTES = {"4bit": 0.5 + 1 / 64 + 4 / 64 / 256, "8bit": 1.0}  # with scales that are quantized in turn
# Tensors of state for each weight. Any other optimizer has Adam's two.
STATES = {"sgd": 0, "adafactor": 0, "lomo": 0, "adagrad": 1, "lion": 1, "rmsprop": 1, "muon": 1}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    card: Card
    gpus: int
    per_node: int
    host_bytes: int | None = None  # of each node

    @property
    def nodes(self) -> int:
        return math.ceil(self.gpus / self.per_node)

    @property
    def on_node(self) -> int:
        return min(self.gpus, self.per_node)


def weight_bits(workload: Workload, shape: Shape) -> int:
    return workload.weight_bits or (16 if "16" in shape.dtype else 32)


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


class EngineCost(ABC):
    def __init__(self, shape: Shape, workload: Workload, hardware: Hardware, c: Candidate) -> None:
        self.shape, self.workload, self.hardware, self.candidate = shape, workload, hardware, c
        loaded, mixed = weight_bits(workload, shape) // 8, workload.mixed_precision != "no"
        self.width = 2 if mixed else loaded  # of what is computed
        self.trained = shape.adapters or shape.parameters
        own = workload.adapter_bits // 8 if shape.adapters else loaded
        self.master = 4 if c.sharding.startswith("zero") or (c.sharding != "none" and mixed) else own
        states = next((count for name, count in STATES.items() if name in workload.optimizer), 2)
        is_8bit = c.optimizer == "8bit" and (not c.sharding.startswith("zero") or c.offload == "none")
        self.state = states * (1.016 if is_8bit else 4 if "32bit" in workload.optimizer else self.master)
        # torch's default updates all tensors at once, through a temporary of their size.
        self.temporary = self.master if workload.optimizer == "adamw_torch" and not is_8bit else 0
        self.quantized = 0
        if c.quantization != "none" and shape.adapters:
            self.quantized = shape.linear + shape.fused_experts * workload.quantizes_experts
        plain = self.width if c.sharding.startswith("zero") else loaded
        plain = 4 if self.quantized and workload.widens_unquantized else plain
        frozen = shape.parameters if shape.adapters else 0
        self.frozen_bytes = (frozen - self.quantized) * plain + self.quantized * _QUANTIZED_BYTES.get(c.quantization, 0)
        self.reference_bytes = shape.parameters * self.width * (workload.task == "dpo" and not shape.adapters)
        self.sequences = c.micro_batch * workload.sequences
        self.length = min(filter(None, [c.cutoff, workload.longest]), default=1) if shape.has_text else 1

    @abstractmethod
    def memory(self) -> State: ...

    @property
    def sharded_over(self) -> int:
        return self.hardware.on_node if self.candidate.sharding == "fsdp_hybrid" else self.hardware.gpus

    @property
    def gathered_bytes(self) -> float:
        """The whole model as it is computed with."""
        frozen = self.frozen_bytes if self.quantized else self.shape.parameters * self.width * bool(self.shape.adapters)
        return frozen + self.trained * self.width

    @property
    def layer_share(self) -> float:
        """The largest layer's part of all layers."""
        return self.shape.largest_layer / max(
            self.shape.parameters - self.shape.outside_layers, self.shape.largest_layer
        )
