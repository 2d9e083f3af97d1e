"""The predictor for a job that a trial has seen: what the search expects of a candidate before it measures it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from autofit.core.candidate import Candidate, Value
from autofit.core.facts import ModelFacts
from autofit.core.problem import Problem
from autofit.core.workload import Shape, Workload, ZeroBuffers
from autofit.engines import calls_deepspeed, engine_running
from autofit.engines.base import Engine
from autofit.engines.cost import OFFLOAD_SHARDING, EngineCost, Hardware
from autofit.engines.fsdp.settings import version_for
from autofit.hardware import catalog
from autofit.knobs import KNOBS, SPLIT
from autofit.predict import speed
from autofit.predict.activations import Activations
from autofit.predict.lengths import Lengths
from autofit.predict.model import Model
from autofit.predict.predictor import WORKSPACE_BYTES, Predictor, moments

_MODELLED = {*SPLIT, "checkpointing", "sharding", "offload", "attention", "fused_loss", "allocator", "eval_batch"}
_MODELLED |= {"quantization", "cutoff", "optimizer", "offload_percent", "sequence_split", "ulysses_split", "padding"}
_MODELLED |= {"fused_optimizer", "workers"}
_UNMODELLED_EFFECT = 0.25  # of the activations: what any other knob is expected to add or save at the end of its range
_EXPANDABLE_SPEED = 0.995  # so that it loses a tie
_UNREAD = Workload(keeps_reference=False)  # not every trainer of pairs has a reference model


def _shape_of(model: ModelFacts) -> Shape:
    """Where the facts leave it open, the guess is the hopeful one, so that nothing that fits is ruled out."""
    return Shape(
        parameters=max(model.parameters, 1),
        # Before a model is loaded, nothing tells whether the script will freeze it.
        frozen=model.parameters - (0 if model.provisional else model.trainable),
        linear=int(0.9 * model.parameters) if model.provisional else model.quantizable,
        active=max(model.parameters, 1),
        outside_layers=model.largest_tensor,
        head=min(model.hidden * model.logits, model.largest_tensor),
        largest_layer=model.largest_layer,
        largest_tensor=model.largest_tensor,
        layers=model.layers,
        hidden=model.hidden,
        intermediate=model.intermediate,
        heads=model.heads,
        key_heads=model.key_heads,
        vocabulary=model.logits,
    )


def _as_seen(read: Workload, problem: Problem) -> Workload:
    """What the live objects show beats what the files say."""
    facts = problem.facts
    model = problem.model
    optimizer = facts.trainer.optim if facts.trainer else read.optimizer
    if own := facts.own_optimizer:
        optimizer = "adamw_torch" if problem.uses_adam and own.foreach else own.rule
    if facts.data:
        task = "dpo" if facts.data.sequences > 1 else "sft"
        read = dataclasses.replace(read, task=task, padded=len(facts.data.lengths) > 1)
    if (bucket := problem.constraints.bucket_elements) and not read.zero:
        read = dataclasses.replace(read, zero=ZeroBuffers(reduce_bucket=bucket, overlaps=False))  # all as one
    is_mixed = facts.mixed_precision not in (None, "no") or problem.trainer.bf16 or problem.trainer.fp16
    return dataclasses.replace(
        read,
        weight_bits=min(model.frozen_bits, facts.compute_bits) if model.provisional else model.frozen_bits,
        adapter_bits=max(model.trainable_bits, 16),
        mixed_precision="bf16" if is_mixed else "no",  # fp16 costs the same
        optimizer=optimizer,
        has_tf32=bool(facts.training and facts.training.has_tf32),
        has_momentum=bool(own and own.momentum),
        longest=None,
        calls_deepspeed=calls_deepspeed(facts),
    )


class Prior:
    """Memory and speed before any correction. Without a traced `model` it works from the trial's facts alone."""

    def __init__(
        self,
        problem: Problem,
        model: Model | None = None,
        workload: Workload = _UNREAD,
        card: catalog.Card = catalog.USUAL,
    ) -> None:
        self._problem = problem
        self._model = model
        self._shape = model.shape if model else _shape_of(problem.model)
        self._workload = _as_seen(workload, problem)
        self._hardware = Hardware(
            card=card if problem.on_cuda else speed.CPU,
            gpus=problem.topology.ranks,
            per_node=problem.topology.ranks_per_node,
        )
        self.doubt = 1.0  # a factor on the estimator's standard deviations
        if model is None:
            self.doubt = 2.0 if self._shape.hidden and self._shape.layers else 3.0
        self._memory = functools.cache(lambda candidate: self._cost(candidate).memory())
        self.lengths = Lengths(problem)
        self.moments = functools.cache(self._predict_moments)
        self.speed = functools.cache(self._predict_speed)

    def _cost(self, candidate: Candidate, tokens: int | None = None, **changes: Any) -> EngineCost:
        """With samples of so many tokens, or else those of the worst batch."""
        workload = dataclasses.replace(self._workload, fsdp_version=version_for(candidate, self._problem), **changes)
        predictor = Predictor(self._shape, workload, self._problem.given)
        return predictor.cost(candidate.replace(cutoff=tokens or self.lengths.worst(candidate)), self._hardware)

    def _activations(self, cost: EngineCost) -> Activations:
        return Activations(cost, self._model, self._problem.given)

    def engine(self, candidate: Candidate) -> Engine:
        return engine_running(candidate, self._workload)

    def unmodelled(self, candidate: Candidate) -> Iterator[tuple[str, Value, float]]:
        """Each changed knob that has no formula: a choice with 1, or None with a signed share of a number's range."""
        for name in sorted(KNOBS.keys() - _MODELLED):
            own = self._problem.given[name]
            value = candidate[name]
            if isinstance(value, int) and isinstance(own, int) and value != own:
                numbers = [value, *KNOBS[name].values_to_search(self._problem)]
                yield name, None, (value - own) / max(abs(int(number or 0) - own) for number in numbers)
            elif value != own:
                yield name, value, 1.0

    def unmodelled_scale(self, candidate: Candidate) -> float:
        """What those knobs are expected to do to the activations."""
        scale = 1.0
        for name, _, shift in self.unmodelled(candidate):
            takes_more = KNOBS[name].domain.takes_more_memory
            own = self._problem.given[name]
            direction = takes_more(candidate[name], own) - takes_more(own, candidate[name])
            scale *= 1 + _UNMODELLED_EFFECT * direction * abs(shift)
        return scale

    def _predict_moments(self, candidate: Candidate) -> list[tuple[float, float]]:
        """At each possible peak, always in the same order: what the engine holds, and what grows with the batch."""
        scale = self.unmodelled_scale(candidate)
        cost = self._cost(candidate)
        state = self._memory(candidate).weights + self._memory(candidate).optimizer
        if self._problem.on_cuda:
            state += WORKSPACE_BYTES
        peaks = moments(cost, self._activations(cost))
        return [(state + sum(peak.engine), max(peak.batch_bytes, 0) * scale) for peak in peaks]

    def resident_bytes(self, candidate: Candidate) -> float:
        """What is on the device without a backward pass, when the job evaluates and saves."""
        memory = self._memory(candidate)
        return memory.weights + memory.optimizer + memory.at_loss.buffers

    def gradient_bytes(self, candidate: Candidate) -> float:
        return self._memory(candidate).backward_end.gradients

    def floor_bytes(self, candidate: Candidate) -> float:
        """The peak without any activations."""
        return self._memory(candidate).floor

    def host_bytes(self, candidate: Candidate) -> float:
        """What offload and further workers add, for all ranks of a node."""
        kept = self._activations(self._cost(candidate)).offloaded if candidate.checkpointing == "offload" else 0
        wait = self._problem.facts.data_wait
        of_workers = max(candidate.number("workers", 0) - wait.workers, 0) * wait.rank_bytes if wait else 0
        return self._hardware.on_fullest_node * (self._memory(candidate).host + kept + of_workers)

    def unsharded_bytes(self) -> float:
        whole = self._problem.given.replace(sharding="none", offload="none", offload_percent=None)
        return self.resident_bytes(whole) + self.gradient_bytes(whole)

    def offloaded_bytes(self) -> float:
        return self.host_bytes(
            self._problem.given.replace(sharding=OFFLOAD_SHARDING, offload="full", offload_percent=None, micro_batch=1)
        )

    def _predict_speed(self, candidate: Candidate) -> float:
        """Only its ratios matter."""
        rate = self.speed_at(candidate, self.lengths.typical(candidate))
        wait = self._problem.facts.data_wait
        if wait and candidate.number("workers", 0) > wait.workers:
            rate /= max(1 - wait.share, 1 / (1 + candidate.number("workers", 0)))
        return rate * _EXPANDABLE_SPEED if candidate.allocator == "expandable" else rate

    def speed_at(self, candidate: Candidate, tokens: int, **workload: Any) -> float:
        """With samples of so many tokens, and with these fields of the job's `Workload` changed."""
        cost = self._cost(candidate, tokens, **workload)
        return speed.samples_per_second(cost, self._activations(cost))
