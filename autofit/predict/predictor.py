"""A candidate's memory and speed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from autofit.core.candidate import Candidate
from autofit.core.plan import Fit, Forecast
from autofit.core.units import GiB, MiB
from autofit.core.workload import Shape, Workload
from autofit.engines import engine_running
from autofit.engines.cost import EngineCost, EngineMemory, Extra, Hardware, LoadAndSave
from autofit.knobs import KNOBS
from autofit.predict import speed
from autofit.predict.activations import Activations
from autofit.predict.evaluation import as_evaluated, evaluation
from autofit.predict.model import Model

ERROR = 0.10  # nine in ten predictions for real GPUs are within it: docs/benchmarks.md
TOWER_ERROR = 0.15  # a tower is not traced, and has been 11% off on the emulator
UNTRACED_ERROR = 0.25  # the rule of thumb is up to a fifth off in the activations of the models that it was made for
CONTEXT_BYTES = 512 * MiB
NCCL_BYTES = 512 * MiB
WORKSPACE_BYTES = 17 * MiB  # cuBLAS's, which torch allocates
PROCESS_BYTES = 3 * GiB  # on the host, for a rank's libraries and data
# As shares of what is allocated and freed in each step. Set from measured Mistral-7B runs on A100s.
USUAL_CACHE = {"default": 0.30, "expandable": 0.08}  # what the allocator keeps while there is room
LEAST_CACHE = {"default": 0.12, "expandable": 0.03}  # what is lost between its blocks when there is none
EVALUATION = "evaluation"


class Moment(NamedTuple):
    """A point of the job at which memory can peak, and the bytes that it adds to weights and optimizer state."""

    name: str
    engine: Extra
    activations: float = 0.0
    attention: float = 0.0
    logits: float = 0.0
    phase: str = "step"

    @property
    def batch_bytes(self) -> float:
        return self.activations + self.attention + self.logits


class Correction(NamedTuple):
    """What a real failure showed beyond the prediction, mostly as factors on one phase."""

    phase: str = "step"
    state: float = 1.0  # on weights, optimizer, gradients and buffers
    batch: float = 1.0
    host: float = 1.0
    is_eager: bool = False  # attention makes its scores, whatever the job asks for


def moments(cost: EngineCost, held: Activations) -> list[Moment]:
    """Those of a training step."""
    memory = cost.memory()
    kept = 2 * held.kept_by_one_layer if held.offloaded else held.kept
    kept_scores = held.tower.kept_scores
    lingering = held.kept_by_one_layer
    if cost.holds_layer_inputs:
        lingering = 2 * held.layer_inputs * (1 - 1 / max(cost.shape.layers, 1))
    scores = held.attention_scores
    in_layer = held.in_layer - scores
    return [
        Moment("the loss", memory.at_loss, kept, kept_scores, held.at_loss),
        Moment("the start of the backward pass", memory.backward_start, kept + in_layer, kept_scores + scores),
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
    correction: Correction = Correction()  # noqa: RUF009 (it is a tuple)
    network_bytes_per_second: float = speed.USUAL_NETWORK  # of each node

    @property
    def error(self) -> float:
        if self.model is None or self.model.failure:
            return UNTRACED_ERROR
        return TOWER_ERROR if self.shape.tower else ERROR

    def cost(self, candidate: Candidate, hardware: Hardware) -> EngineCost:
        """All but the activations, and so without the seconds that a trace takes."""
        engine = engine_running(candidate, self.workload)
        if self.correction.is_eager and candidate.attention == self.given.attention:
            candidate = candidate.replace(attention="eager")
        return engine.cost(engine, self.shape, self.workload, hardware, candidate)

    def _other_moments(self, cost: EngineCost, held: Activations, ends: LoadAndSave) -> Iterator[Moment]:
        yield Moment("loading", Extra(0, ends.load_buffers), phase="load")
        if self.shape.tower:
            tower = held.tower
            engine = cost.memory().backward_end if tower.kept else cost.memory().at_loss
            yield Moment(
                "the vision tower", engine, tower.kept + tower.in_layer, tower.kept_scores + tower.scores_in_layer
            )
        if self.workload.evaluates:
            evaluating = self.cost(as_evaluated(cost.candidate), cost.hardware)
            batch = evaluation(evaluating, self.model, self.given)
            yield Moment(EVALUATION, evaluating.memory().at_loss, *batch, phase="eval")
        yield Moment("saving", Extra(0, ends.save_buffers), phase="save")

    def _parts(self, moment: Moment, memory: EngineMemory, ends: LoadAndSave) -> dict[str, int]:
        correction = self.correction if self.correction.phase == moment.phase else Correction()
        is_loading = moment.phase == "load"
        state = {
            "weights": ends.load_weights if is_loading else memory.weights,
            "optimizer": 0 if is_loading else memory.optimizer,
            "gradients": moment.engine.gradients,
            "buffers": moment.engine.buffers + WORKSPACE_BYTES,
        }
        batch = {"activations": moment.activations, "attention": moment.attention, "logits": moment.logits}
        parts = {name: round(amount * correction.state) for name, amount in state.items()}
        return parts | {name: round(amount * correction.batch) for name, amount in batch.items()}

    def breakdowns(self, candidate: Candidate, hardware: Hardware) -> list[tuple[Moment, dict[str, int]]]:
        """Each moment of the whole job, with the bytes of each part."""
        cost = self.cost(candidate, hardware)
        return self._breakdowns(cost, Activations(cost, self.model, self.given))

    def _breakdowns(self, cost: EngineCost, held: Activations) -> list[tuple[Moment, dict[str, int]]]:
        memory = cost.memory()
        ends = cost.load_and_save()
        every = [*moments(cost, held), *self._other_moments(cost, held, ends)]
        return [(moment, self._parts(moment, memory, ends)) for moment in every]

    def _on_host(self, cost: EngineCost, held: Activations) -> tuple[int, str]:
        """The peak of the fullest node, and its phase."""
        ranks = cost.hardware.on_fullest_node
        memory = cost.memory()
        ends = cost.load_and_save()
        resident = ranks * (memory.host + ends.pinned_waste + held.offloaded)
        peaks = {"step": resident, "load": ends.load_on_host, "save": resident + ends.save_on_host}
        phase = max(peaks, key=peaks.__getitem__)
        return int((ranks * PROCESS_BYTES + peaks[phase]) * self.correction.host), phase

    def predict(self, candidate: Candidate, hardware: Hardware) -> Forecast:
        """Its range is that of the measured error alone. `planning.doubts` adds what was assumed."""
        cost = self.cost(candidate, hardware)
        held = Activations(cost, self.model, self.given)
        every = self._breakdowns(cost, held)
        outside = CONTEXT_BYTES + (NCCL_BYTES if cost.ranks > 1 else 0)

        def on_device(parts: dict[str, int], cache: dict[str, float]) -> int:
            changing = sum(parts.values()) - parts["weights"] - parts["optimizer"] - WORKSPACE_BYTES
            return int(sum(parts.values()) + outside + changing * cache[candidate.allocator])

        peak, breakdown = max(every, key=lambda each: sum(each[1].values()))
        needed = max(on_device(parts, LEAST_CACHE) for _, parts in every)
        usual = max(on_device(parts, USUAL_CACHE) for _, parts in every)
        usual = max(usual, int(cost.load_and_save().cached_after_load + outside))
        by_phase: dict[str, int] = {}
        for moment, parts in every:
            by_phase[moment.phase] = max(by_phase.get(moment.phase, 0), sum(parts.values()))
        on_host, host_phase = self._on_host(cost, held)
        fullness = max(needed / hardware.card.capacity_bytes, on_host / (hardware.host_bytes or math.inf))
        verdict = Fit.FITS if fullness <= 1 else Fit.DOES_NOT_FIT
        if abs(fullness - 1) <= self.error:
            verdict = Fit.NEAR_LIMIT
        rate = speed.samples_per_second(cost, held, self.network_bytes_per_second)
        return Forecast(
            knobs=dict(candidate),
            verdict=verdict,
            fits=fullness <= 1,
            near_limit=verdict is Fit.NEAR_LIMIT,
            peak_allocated_bytes=sum(breakdown.values()),
            peak_device_bytes=max(needed, min(usual, hardware.card.capacity_bytes)),
            needed_device_bytes=needed,
            needed_range_bytes=[int(needed / (1 + self.error)), int(needed / (1 - self.error))],
            peak_host_bytes=on_host,
            host_peak_in=host_phase,
            peak_at=peak.name,
            breakdown=breakdown,
            allocated_by_phase=by_phase,
            samples_per_second=rate,
            tokens_per_second=rate * cost.length * self.workload.sequences if self.shape.has_text else None,
            changes_training=[knob for knob in candidate.changes_from(self.given) if KNOBS[knob].changes_training],
        )
