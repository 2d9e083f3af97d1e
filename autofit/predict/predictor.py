"""A candidate's memory and speed."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from autofit.core.candidate import Candidate
from autofit.core.units import GiB, MiB
from autofit.core.workload import Shape, Workload
from autofit.engines import engine_of
from autofit.engines.cost import Extra, Hardware
from autofit.predict import speed
from autofit.predict.activations import Activations
from autofit.predict.model import Model

CONTEXT_BYTES = 512 * MiB
NCCL_BYTES = 512 * MiB
WORKSPACE_BYTES = 17 * MiB  # cuBLAS's, which torch allocates
PROCESS_BYTES = 3 * GiB  # on the host, for a rank's libraries and data
# As shares of what is allocated and freed in each step. Set from measured Mistral-7B runs on A100s.
USUAL_CACHE = {"default": 0.30, "expandable": 0.08}  # what the allocator keeps while there is room
LEAST_CACHE = {"default": 0.12, "expandable": 0.03}  # what is lost between its blocks when there is none


class Moment(NamedTuple):
    """A point of the step at which memory can peak, and the bytes that it adds to weights and optimizer state."""

    name: str
    engine: Extra
    activations: float = 0.0
    attention: float = 0.0
    logits: float = 0.0

    @property
    def batch_bytes(self) -> float:
        return self.activations + self.attention + self.logits

    @property
    def added_bytes(self) -> float:
        return sum(self.engine) + self.batch_bytes


@dataclass(frozen=True)
class Predictor:
    """One job, for which any candidate can be predicted."""

    shape: Shape
    workload: Workload
    given: Candidate
    model: Model | None = None

    def predict(self, candidate: Candidate, hardware: Hardware) -> Prediction:
        return Prediction(self, candidate, hardware)


class Prediction:
    """One candidate on one rank. The model is traced only once a figure is read that needs its activations."""

    def __init__(self, job: Predictor, candidate: Candidate, hardware: Hardware) -> None:
        self._job = job
        self.candidate = candidate
        self.hardware = hardware
        engine = engine_of(candidate)
        self.cost = engine.cost(engine, job.shape, job.workload, hardware, candidate)
        self.memory = self.cost.memory()

    @functools.cached_property
    def activations(self) -> Activations:
        return Activations(self.cost, self._job.model, self._job.given)

    @functools.cached_property
    def moments(self) -> list[Moment]:
        held = self.activations
        kept = 2 * held.kept_by_one_layer if self.candidate.checkpointing == "offload" else held.kept
        lingering = held.kept_by_one_layer
        if self.cost.holds_layer_inputs:
            lingering = 2 * held.layer_inputs * (1 - 1 / max(self.cost.shape.layers, 1))
        scores = held.attention_scores
        in_layer = held.in_layer - scores
        return [
            Moment("the loss", self.memory.at_loss, kept, logits=held.at_loss),
            Moment("the start of the backward pass", self.memory.backward_start, kept + in_layer, scores),
            Moment("the end of the backward pass", self.memory.backward_end, lingering + in_layer, scores),
            Moment("the optimizer step", self.memory.at_update),
        ]

    @functools.cached_property
    def peak(self) -> Moment:
        return max(self.moments, key=lambda moment: moment.added_bytes)

    @property
    def breakdown(self) -> dict[str, int]:
        return {
            "weights": round(self.memory.weights),
            "optimizer": round(self.memory.optimizer),
            "gradients": round(self.peak.engine.gradients),
            "buffers": round(self.peak.engine.buffers + WORKSPACE_BYTES),
            "activations": round(self.peak.activations),
            "attention": round(self.peak.attention),
            "logits": round(self.peak.logits),
        }

    @property
    def allocated_bytes(self) -> int:
        return sum(self.breakdown.values())

    def _with_cache(self, shares: dict[str, float]) -> int:
        outside_torch = CONTEXT_BYTES + (NCCL_BYTES if self.cost.ranks > 1 else 0)
        return int(self.allocated_bytes + outside_torch + self.peak.added_bytes * shares[self.candidate.allocator])

    @property
    def needed_bytes(self) -> int:
        """The smallest card that it runs on."""
        return self._with_cache(LEAST_CACHE)

    @property
    def device_bytes(self) -> int:
        """What this card will show."""
        return max(self.needed_bytes, min(self._with_cache(USUAL_CACHE), self.hardware.card.capacity_bytes))

    @property
    def offloaded_bytes(self) -> float:
        """For all ranks of a node."""
        kept = self.activations.kept if self.candidate.checkpointing == "offload" else 0
        return self.hardware.on_fullest_node * (self.memory.host + kept)

    @property
    def host_bytes(self) -> int:
        return int(self.hardware.on_fullest_node * PROCESS_BYTES + max(self.offloaded_bytes, self.memory.host_at_load))

    @functools.cached_property
    def samples_per_second(self) -> float:
        return speed.samples_per_second(self.cost, self.activations)
