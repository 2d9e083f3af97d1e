"""A candidate's memory and speed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from autofit.core.candidate import Candidate
from autofit.core.plan import Forecast
from autofit.core.units import GiB, MiB
from autofit.core.workload import Shape, Workload
from autofit.engines import engine_running
from autofit.engines.cost import EngineCost, Extra, Hardware
from autofit.knobs import KNOBS
from autofit.predict import speed
from autofit.predict.activations import Activations
from autofit.predict.model import Model

ERROR = 0.10  # most predictions for real GPUs are within it: docs/benchmarks.md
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


def moments(cost: EngineCost, held: Activations) -> list[Moment]:
    memory = cost.memory()
    kept = 2 * held.kept_by_one_layer if held.offloaded else held.kept
    lingering = held.kept_by_one_layer
    if cost.holds_layer_inputs:
        lingering = 2 * held.layer_inputs * (1 - 1 / max(cost.shape.layers, 1))
    scores = held.attention_scores
    in_layer = held.in_layer - scores
    return [
        Moment("the loss", memory.at_loss, kept, logits=held.at_loss),
        Moment("the start of the backward pass", memory.backward_start, kept + in_layer, scores),
        Moment("the end of the backward pass", memory.backward_end, lingering + in_layer, scores),
        Moment("the optimizer step", memory.at_update),
    ]


@dataclass(frozen=True)
class Predictor:
    """One job, for which any candidate can be predicted."""

    shape: Shape
    workload: Workload
    given: Candidate
    model: Model | None = None

    def cost(self, candidate: Candidate, hardware: Hardware) -> EngineCost:
        """All but the activations, and so without the seconds that a trace takes."""
        engine = engine_running(candidate, self.workload)
        return engine.cost(engine, self.shape, self.workload, hardware, candidate)

    def predict(self, candidate: Candidate, hardware: Hardware) -> Forecast:
        cost = self.cost(candidate, hardware)
        memory = cost.memory()
        held = Activations(cost, self.model, self.given)
        peak = max(moments(cost, held), key=lambda moment: sum(moment.engine) + moment.batch_bytes)
        breakdown = {
            "weights": round(memory.weights),
            "optimizer": round(memory.optimizer),
            "gradients": round(peak.engine.gradients),
            "buffers": round(peak.engine.buffers + WORKSPACE_BYTES),
            "activations": round(peak.activations),
            "attention": round(peak.attention),
            "logits": round(peak.logits),
        }
        without_cache = sum(breakdown.values()) + CONTEXT_BYTES + (NCCL_BYTES if cost.ranks > 1 else 0)
        changing = sum(peak.engine) + peak.batch_bytes
        needed = int(without_cache + changing * LEAST_CACHE[candidate.allocator])
        usual = int(without_cache + changing * USUAL_CACHE[candidate.allocator])
        offloaded = hardware.on_fullest_node * (memory.host + held.offloaded)
        on_host = int(hardware.on_fullest_node * PROCESS_BYTES + max(offloaded, memory.host_at_load))
        fullness = max(needed / hardware.card.capacity_bytes, on_host / (hardware.host_bytes or math.inf))
        rate = speed.samples_per_second(cost, held)
        return Forecast(
            knobs=dict(candidate),
            fits=fullness <= 1,
            near_limit=abs(fullness - 1) <= ERROR,
            peak_allocated_bytes=sum(breakdown.values()),
            peak_device_bytes=max(needed, min(usual, hardware.card.capacity_bytes)),
            needed_device_bytes=needed,
            peak_host_bytes=on_host,
            peak_at=peak.name,
            breakdown=breakdown,
            samples_per_second=rate,
            tokens_per_second=rate * cost.length * self.workload.sequences if self.shape.has_text else None,
            changes_training=[knob for knob in candidate.changes_from(self.given) if KNOBS[knob].changes_training],
        )
