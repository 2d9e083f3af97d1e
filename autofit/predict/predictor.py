"""A candidate's memory and speed."""

from __future__ import annotations

from dataclasses import dataclass

from autofit.core.candidate import Candidate
from autofit.core.units import GiB, MiB
from autofit.core.workload import Workload
from autofit.engines import engine_of
from autofit.engines.cost import EngineCost, Extra, Hardware, State, weight_bits
from autofit.predict import activations, speed
from autofit.predict.model import Model, Way

CONTEXT_BYTES = 512 * MiB
NCCL_BYTES = 512 * MiB
WORKSPACE_BYTES = 17 * MiB  # cuBLAS's, which torch allocates
PROCESS_BYTES = 3 * GiB  # on the host, for a rank's libraries and data
# As shares of what is allocated and freed in each step. Set from measured Mistral-7B runs on A100s.
USUAL_CACHE = {"default": 0.30, "expandable": 0.08}  # what the allocator keeps while there is room
LEAST_CACHE = {"default": 0.12, "expandable": 0.03}  # what is lost between its blocks when there is none


@dataclass(frozen=True, kw_only=True)
class Prediction:
    allocated_bytes: int
    needed_bytes: int  # the smallest card that it runs on
    device_bytes: int  # what this card will show
    host_bytes: int  # for a node
    moment: str  # of the peak
    breakdown: dict[str, int]  # of the allocated bytes
    samples_per_second: float


class Predictor:
    def __init__(self, model: Model, workload: Workload, given: Candidate) -> None:
        self.model, self.workload, self._given = model, workload, given

    def sizes(self, candidate: Candidate, hardware: Hardware) -> EngineCost:
        return engine_of(candidate).cost(self.model.shape, self.workload, hardware, candidate)

    def _way(self, sizes: EngineCost) -> Way:
        workload, c, shape = self.workload, sizes.candidate, self.model.shape
        loaded, mixed = weight_bits(workload, shape), workload.mixed_precision != "no"
        # With 16-bit weights the engines differ little in what they cast, and each further trace takes time.
        engine = engine_of(c).name if loaded == 32 else engine_of(self._given).name
        narrowed = engine == "deepspeed" or (engine == "fsdp" and mixed)
        fused = c.fused_loss == "on" and workload.task == "sft"
        return Way(
            attention=activations.attention_kind(sizes),
            checkpointing=c.checkpointing != "off",
            reentrant=workload.reentrant,
            chunked_loss=fused or workload.chunks_loss,
            fused_norms=fused and workload.fuses_norms,
            autocast=mixed and engine != "deepspeed",
            quantized=bool(sizes.quantized and mixed and engine != "deepspeed"),
            widened=bool(sizes.quantized and workload.widens_unquantized and mixed and not narrowed),
            weight_bits=sizes.width * 8 if narrowed or sizes.quantized else loaded,
            adapter_bits=sizes.width * 8 if narrowed else workload.adapter_bits,
        )

    def least_bytes(self, candidate: Candidate, hardware: Hardware) -> float:
        """Before any activation, and so without a trace."""
        state = self.sizes(candidate, hardware).memory()
        extras = (state.loss, state.bottom, state.update)
        return state.weights + state.optimizer + max(extra.gradients + extra.buffers for extra in extras)

    def _held(self, sizes: EngineCost) -> activations.Activations:
        return activations.activations(self.model, self._way(sizes), sizes)

    def moments(self, candidate: Candidate, hardware: Hardware) -> list[tuple[float, float]]:
        """At each possible peak: what the engine holds, and what grows with the batch."""
        sizes = self.sizes(candidate, hardware)
        state, found = sizes.memory(), []
        for parts in _moments(sizes, state, self._held(sizes)).values():
            own = parts["gradients"] + parts["buffers"]
            found.append((state.weights + state.optimizer + own + WORKSPACE_BYTES, max(sum(parts.values()) - own, 0)))
        return found

    def samples_per_second(self, candidate: Candidate, hardware: Hardware) -> float:
        sizes, samples = self.sizes(candidate, hardware), candidate.micro_batch * candidate.accumulation * hardware.gpus
        return samples / speed.update_seconds(sizes, self._held(sizes))

    def predict(self, candidate: Candidate, hardware: Hardware) -> Prediction:
        sizes = self.sizes(candidate, hardware)
        state, held = sizes.memory(), self._held(sizes)
        moments = _moments(sizes, state, held)
        moment = max(moments, key=lambda name: sum(moments[name].values()))
        parts = {"weights": state.weights, "optimizer": state.optimizer, **moments[moment]}
        parts["buffers"] += WORKSPACE_BYTES
        breakdown = {part: round(size) for part, size in parts.items()}
        allocated, changing = sum(breakdown.values()), sum(moments[moment].values())
        floor = allocated + CONTEXT_BYTES + NCCL_BYTES * (hardware.gpus > 1)
        needed, usual = (floor + changing * shares[candidate.allocator] for shares in (LEAST_CACHE, USUAL_CACHE))
        offloaded = held.kept * (candidate.checkpointing == "offload")
        # FSDP loads the model on the host, on one rank of a node at least.
        loading = (sizes.frozen_bytes + sizes.trained * sizes.master) * (engine_of(candidate).name == "fsdp")
        return Prediction(
            allocated_bytes=allocated,
            needed_bytes=int(needed),
            device_bytes=int(max(needed, min(usual, hardware.card.capacity_bytes))),
            host_bytes=int(
                hardware.on_node * PROCESS_BYTES + max(hardware.on_node * (state.host + offloaded), loading)
            ),
            moment=moment,
            breakdown=breakdown,
            samples_per_second=self.samples_per_second(candidate, hardware),
        )


def _moments(sizes: EngineCost, state: State, held: activations.Activations) -> dict[str, dict[str, float]]:
    c, workload = sizes.candidate, sizes.workload
    kept = 2 * held.kept_by_one if c.checkpointing == "offload" else held.kept
    # To know when to free frozen weights, FSDP1 holds on to each layer's input, and with it to that input's gradient.
    hooked = engine_of(c).name == "fsdp" and workload.fsdp_version == 1 and sizes.shape.adapters and workload.reentrant
    lingering = (
        2 * held.inputs * (1 - 1 / sizes.shape.layers) if hooked and c.checkpointing == "on" else held.kept_by_one
    )

    def parts(extra: Extra, kept: float = 0.0, logits: float = 0.0, layer: bool = False) -> dict[str, float]:
        squares = min(held.squares, max(held.in_layer, 0)) * layer
        own = {"activations": kept + held.in_layer * layer - squares, "attention": squares, "logits": logits}
        return {"gradients": extra.gradients, "buffers": extra.buffers, **own}

    return {
        "the loss": parts(state.loss, kept, held.at_head),
        "the start of the backward pass": parts(state.top, kept, layer=True),
        "the end of the backward pass": parts(state.bottom, lingering, layer=True),
        "the optimizer step": parts(state.update),
    }
