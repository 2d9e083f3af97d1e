"""A candidate's memory and relative speed from the model's size alone: the prior where it cannot be traced."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.facts import ModelFacts
from autofit.core.problem import Problem
from autofit.engines import engine_of, master_bits

_STATES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "lion": 1}  # for each weight; any other has Adam's two
_QUANTIZED_BYTES = {"4bit": 0.53, "8bit": 1.02}  # with their scales

# Speed relative to DDP. Assumptions that only order the launches; measurements decide.
_FACTORS: dict[tuple[str, object], float] = {
    ("checkpointing", "on"): 0.76,
    ("checkpointing", "offload"): 0.68,
    ("sharding", "zero1"): 0.96,
    ("sharding", "zero2"): 0.95,
    ("sharding", "fsdp_grad"): 0.96,
    ("sharding", "fsdp_hybrid"): 0.94,
    ("sharding", "fsdp_full"): 0.94,
    ("sharding", "zero3"): 0.88,
    ("offload", "optimizer"): 0.55,
    ("offload", "full"): 0.42,
    ("attention", "eager"): 0.85,
    ("attention", "flash"): 1.04,
    ("fused_loss", "on"): 1.05,
    ("allocator", "expandable"): 0.995,
    ("quantization", "8bit"): 0.55,
    ("quantization", "4bit"): 0.8,
}
# A micro-batch's fixed cost, as the number of tokens that take as long. Gathering weights adds to it.
_OVERHEAD_TOKENS = {"zero2": 400, "zero3": 1000, "fsdp_full": 600, "fsdp_hybrid": 600}
_BETWEEN_NODES = 3  # what that grows by when each micro-batch's gathers cross the network


@dataclass(frozen=True)
class Parts:
    """Bytes on one rank's device."""

    resident: float  # weights and optimizer state: there between steps
    gradients: float
    update: float  # temporaries of the optimizer step
    activations: float

    @property
    def floor(self) -> float:
        return self.resident + self.gradients


class Arithmetic:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._model = problem.facts.model or ModelFacts(parameters=0, trainable=0)
        self._width = problem.facts.compute_bits / 8
        optimizer = problem.facts.own_optimizer
        name = optimizer.rule if optimizer else problem.facts.trainer.optim if problem.facts.trainer else ""
        self._states = max(_STATES.get(name, 2), bool(optimizer and optimizer.momentum))
        self._foreach = optimizer.foreach if optimizer else name == "adamw_torch"
        self.doubt = 2.0 if self._model.hidden and self._model.layers else 3.0
        self.parts, self._padded = functools.cache(self._parts), functools.cache(self._expected_longest)

    def tokens(self, c: Candidate) -> float:
        """In the worst sequence."""
        data, own = self._problem.facts.data, self._problem.given.cutoff
        longest = data.longest if data and data.whole else own or (data and data.longest) or 0
        return min(longest, c.cutoff or longest) or 256

    def _expected_longest(self, count: int, most: float) -> float:
        lengths = self._problem.facts.data.lengths if self._problem.facts.data else ()
        total = sum(rows for _, rows in lengths)
        shares = (
            [(rows / total) ** count for rows in itertools.accumulate((rows for _, rows in lengths), initial=0)]
            if total
            else []
        )
        steps = zip(lengths, itertools.pairwise(shares), strict=False)
        return sum(min(tokens, most) * (upto - below) for (tokens, _), (below, upto) in steps) or most

    def typical_tokens(self, c: Candidate) -> float:
        """What a sample is padded to, if a batch is drawn at random."""
        return self._padded(c.micro_batch, self.tokens(c))

    def moments(self, c: Candidate) -> list[tuple[float, float]]:
        parts = self.parts(c)
        in_backward = parts.resident + parts.gradients * (c.accumulation > 1)
        return [(in_backward, parts.activations), (parts.floor + parts.update, 0.0)]

    def resident_bytes(self, c: Candidate) -> float:
        return self.parts(c).resident

    def floor_bytes(self, c: Candidate) -> float:
        return self.parts(c).floor

    def _frozen_bytes(self, c: Candidate) -> float:
        model = self._model
        # Before a model is loaded, nothing tells whether the script will freeze it. The hopeful guess is that it will.
        frozen = model.parameters if model.provisional else model.parameters - model.trainable
        quantizable = 0.9 * frozen if model.provisional else model.quantizable
        width = min(model.frozen_bits / 8, self._width if engine_of(c).name == "deepspeed" or model.provisional else 4)
        return (frozen - quantizable) * width + quantizable * _QUANTIZED_BYTES.get(c.quantization, width)

    def _trained(self, c: Candidate) -> tuple[float, float, float]:
        """Trainable weights, and the bytes of each one's master copy and of its optimizer state."""
        master = master_bits(c, self._problem) / 8
        state = self._states * (1 if c.optimizer == "8bit" else master)
        return (0 if self._model.provisional else self._model.trainable), master, state

    def _sharded_over(self, c: Candidate) -> int:
        return self._problem.topology.ranks_per_node if c.sharding == "fsdp_hybrid" else self._problem.topology.ranks

    def _parts(self, c: Candidate) -> Parts:
        model, ranks, width = self._model, self._problem.topology.ranks, self._width
        (count, master, state), frozen = self._trained(c), self._frozen_bytes(c)
        temporary = count * master if self._foreach and c.optimizer != "8bit" else 0.0
        gathered = (2 * model.largest_layer + model.largest_tensor) * width
        if engine_of(c).name == "ddp":
            buckets = count * master if ranks > 1 else 0.0
            return Parts(frozen + count * (master + state) + buckets, count * master, temporary, self._activations(c))
        if engine_of(c).name == "fsdp":
            shards = 0.0 if c.offload == "full" else 1 / self._sharded_over(c)
            whole = frozen + count * width if c.sharding == "fsdp_grad" else gathered
            # Until the last micro-batch of an update, every rank keeps whole gradients.
            gradients = count * master * shards + (count * width if c.accumulation > 1 else 0.0)
            resident = (frozen + count * (master + state)) * shards + whole
            return Parts(resident, gradients, temporary * shards, self._activations(c))
        weights, shards = frozen + count * width, 0.0 if c.offload != "none" else 1 / ranks
        if c.sharding == "zero3":
            weights = (0.0 if c.offload == "full" else weights / ranks) + gathered
        gradients = count * width * (1 if c.sharding == "zero1" else shards) + model.largest_tensor * width
        # In fp32 the master weights are the weights themselves.
        resident = weights + count * ((master if width < 4 else 0) + state) * shards
        resident += self._problem.constraints.bucket_elements * width
        update = 0.0 if c.sharding == "zero3" else (count * 4 + temporary) * shards
        return Parts(resident, gradients, update, self._activations(c))

    def _activations(self, c: Candidate) -> float:
        model, width, data = self._model, self._width, self._problem.facts.data
        length, sequences = self.tokens(c), c.micro_batch * max(1, data.sequences if data else 1)
        if not (model.hidden and model.layers):  # a guess, for the first measurement to scale
            return sequences * length * max(model.parameters, 1) * (2e-4 if c.checkpointing == "off" else 1e-4)
        layer = width * (10 * model.hidden + 4 * model.intermediate)
        if c.attention == "eager":
            layer += model.heads * length * (4 + width)
        kept = {"off": model.layers * layer, "on": model.layers * model.hidden * width, "offload": 0.0}[c.checkpointing]
        logits = 0.0 if c.fused_loss == "on" else model.logits * 12
        recomputed = 0.0 if c.checkpointing == "off" else 1.5 * layer
        return sequences * length * (kept + max(logits, recomputed))

    def host_bytes(self, c: Candidate) -> float:
        """What offload adds, for all ranks of the node."""
        model, (count, master, state) = self._model, self._trained(c)
        optimizer = count * (2 * master + state) if c.offload != "none" else 0.0
        weights = self._frozen_bytes(c) + (count * self._width if engine_of(c).name == "deepspeed" else 0)
        ranks = self._problem.topology.ranks_per_node
        per_token = model.layers * model.hidden * self._width if c.checkpointing == "offload" else 0
        activations = ranks * c.micro_batch * self.tokens(c) * per_token
        return (optimizer + (weights if c.offload == "full" else 0.0)) * ranks / self._sharded_over(c) + activations

    def speed(self, c: Candidate) -> float:
        tokens = self.typical_tokens(c)
        overhead = _OVERHEAD_TOKENS.get(c.sharding, 200) * (4 if c.offload == "full" else 1)
        if self._problem.topology.nodes > 1 and c.sharding in ("zero2", "zero3", "fsdp_full"):
            overhead *= _BETWEEN_NODES
        factors = math.prod(_FACTORS.get(pair, 1.0) for pair in c.items())
        return 1000 * factors * c.micro_batch / (c.micro_batch * tokens + overhead)
