"""The predictor as the search's prior, for the model that a trial has seen."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.problem import Problem
from autofit.core.workload import Workload
from autofit.engines import engine_of
from autofit.engines.cost import Hardware
from autofit.engines.fsdp.settings import version_for
from autofit.hardware import catalog
from autofit.job import unlaunched
from autofit.predict import model
from autofit.predict.predictor import Predictor
from autofit.search.arithmetic import Arithmetic
from autofit.search.estimator import Moment, Prior
from autofit.tuning.context import Context

_SAME_COUNT = 0.05  # within this share, the traced model is the job's


class Traced:
    doubt = 1.0

    def __init__(self, traced: model.Model, workload: Workload, hardware: Hardware, problem: Problem) -> None:
        self._hardware, self._problem, self._rough = hardware, problem, Arithmetic(problem)
        self._by_version = {
            version: Predictor(traced, dataclasses.replace(workload, fsdp_version=version), problem.given)
            for version in (1, 2)
        }
        self._moments, self._speed = functools.cache(self._predict_moments), functools.cache(self._predict_speed)

    def _predictor(self, candidate: Candidate) -> Predictor:
        return self._by_version[version_for(candidate, self._problem) if engine_of(candidate).name == "fsdp" else 1]

    def _predict_moments(self, candidate: Candidate) -> list[Moment]:
        at_worst = candidate.replace(cutoff=int(self._rough.tokens(candidate)))
        return self._predictor(candidate).moments(at_worst, self._hardware)

    def _predict_speed(self, candidate: Candidate) -> float:
        typical = candidate.replace(cutoff=max(int(self._rough.typical_tokens(candidate)), 1))
        return self._predictor(candidate).samples_per_second(typical, self._hardware)

    def moments(self, candidate: Candidate) -> Sequence[Moment]:
        return self._moments(candidate.replace(allocator="default"))

    def resident_bytes(self, candidate: Candidate) -> float:
        return self._rough.resident_bytes(candidate)

    def floor_bytes(self, candidate: Candidate) -> float:
        return self._predictor(candidate).least_bytes(candidate, self._hardware)

    def host_bytes(self, candidate: Candidate) -> float:
        return self._rough.host_bytes(candidate)

    def speed(self, candidate: Candidate) -> float:
        return self._speed(candidate.replace(allocator="default")) * (
            0.995 if candidate.allocator == "expandable" else 1
        )


def _workload(context: Context, problem: Problem, config: Path) -> Workload:
    """What the live objects show beats what the files say."""
    facts, said = problem.facts, Workload()
    assert facts.model
    with contextlib.suppress(Exception):  # it reads the user's code, and only refines a guess
        said = unlaunched.read(context.job).workload
    own, data = facts.own_optimizer, facts.data
    optimizer = facts.trainer.optim if facts.trainer else said.optimizer
    return dataclasses.replace(
        said,
        model=str(config),
        task=("dpo" if data.sequences > 1 else "sft") if data else said.task,
        lora_rank=facts.model.lora_rank,
        lora_targets=facts.model.lora_targets,
        weight_bits=max(facts.model.frozen_bits, 16),
        adapter_bits=max(facts.model.trainable_bits, 16),
        mixed_precision=facts.mixed_precision or "no",
        optimizer=f"{own.rule.replace('adamw', 'adam').replace('adam', 'adamw')}_torch" + "_fused" * (not own.foreach)
        if own
        else optimizer,
        longest=None,
        padded=data is not None and len(data.lengths) > 1,
    )


class Priors:
    """Tracing takes seconds, so it is done once, and only where there are layouts to choose from."""

    def __init__(self, context: Context, exits: contextlib.ExitStack) -> None:
        self._context, self._exits = context, exits
        self._opened: dict[tuple[int, tuple[str, ...]], model.Model | None] = {}

    def _model(self, workload: Workload) -> model.Model | None:
        key, job = (workload.lora_rank, workload.lora_targets), self._context.job
        if key not in self._opened:
            self._opened[key] = None
            with contextlib.suppress(UsageError, OSError):  # its own code, or not a model of transformers
                self._opened[key] = self._exits.enter_context(model.opened(workload, job.python, job.environment))
        return self._opened[key]

    def prior(self, problem: Problem, config: Path | None, layouts: int) -> Prior:
        seen = problem.facts.model
        if not (config and seen and not seen.provisional and problem.on_cuda and layouts > 1):
            return Arithmetic(problem)
        workload = _workload(self._context, problem, config)
        if (traced := self._model(workload)) is None:
            return Arithmetic(problem)
        shape = traced.shape
        counts = (
            (shape.parameters + shape.adapters, seen.parameters),
            (shape.adapters or shape.parameters, seen.trainable),
        )
        if not all(math.isclose(*pair, rel_tol=_SAME_COUNT) for pair in counts):
            return Arithmetic(problem)
        named = (catalog.named(gpu.name) for node in self._context.nodes for gpu in node.gpus or ())
        card = next(filter(None, named), catalog.USUAL)
        made = Traced(
            traced,
            workload,
            Hardware(card=card, gpus=problem.topology.ranks, per_node=problem.topology.ranks_per_node),
            problem,
        )
        made.moments(problem.given)
        return Arithmetic(problem) if traced.failure else made
