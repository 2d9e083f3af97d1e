"""Which combinations are known dead ends, why, and what would bring them back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from autofit.core.facts import ModelFacts, TrainerFacts
from autofit.core.knobs import KNOBS, Candidate, Knob
from autofit.core.problem import Problem

_UNKNOWN_MODEL = ModelFacts(parameters=0, trainable=0)
_NO_TRAINER = TrainerFacts()


@dataclass(frozen=True)
class Rule:
    knobs: tuple[str, ...]  # it never bars the job's own values of these
    bars: Callable[[Candidate, Problem], object]
    reason: str
    # The combination runs, but is pointless or trains otherwise. Pinning one of its knobs lets a trial have the say.
    advisory: bool = False

    def applies(self, candidate: Candidate, problem: Problem) -> bool:
        changed = [knob for knob in self.knobs if candidate[knob] != problem.given[knob]]
        if not changed or not self.bars(candidate, problem):
            return False
        return not (self.advisory and any(knob in problem.options.pins for knob in changed))


def _hybrid(candidate: Candidate) -> bool:
    return candidate.sharding == "fsdp_hybrid"


def _model(problem: Problem) -> ModelFacts:
    return problem.facts.model or _UNKNOWN_MODEL


def _trainer(problem: Problem) -> TrainerFacts:
    return problem.facts.trainer or _NO_TRAINER


def _is_adam(problem: Problem) -> bool:
    own = problem.facts.own_optimizer
    return own.rule in ("adam", "adamw") if own else "adam" in _trainer(problem).optim


def _zero_lacks_precision(c: Candidate, p: Problem) -> bool:
    if c.engine != "deepspeed" or p.given.engine == "deepspeed" or p.facts.compute_bits == 32:
        return False
    return not (p.facts.trainer.bf16 or p.facts.trainer.fp16) if p.facts.trainer else p.facts.mixed_precision == "no"


def _installed(knob: Knob, package: str) -> Rule:
    def is_missing(candidate: Candidate, problem: Problem) -> bool:
        return package not in problem.packages and knob.packages.get(str(candidate[knob.name])) == package

    return Rule((knob.name,), is_missing, f"install {package} to bring it in")


_SHARDING, _BOTH = ("sharding",), ("sharding", "offload")

RULES = (
    # What the machine and the environment offer.
    Rule(_BOTH, lambda c, p: not p.on_cuda, "it needs a GPU"),
    Rule(("allocator",), lambda c, p: not p.on_cuda, "it needs a GPU"),
    Rule(
        ("allocator",),
        lambda c, p: p.facts.device and not p.facts.device.native_allocator,
        "the job's backend:cudaMallocAsync has no segments to expand",
    ),
    Rule(("fused_loss",), lambda c, p: not p.on_cuda, "it needs a GPU"),
    Rule(("checkpointing",), lambda c, p: c.checkpointing == "offload" and not p.on_cuda, "it needs a GPU"),
    Rule(("attention",), lambda c, p: c.attention == "flash" and not p.on_cuda, "it needs a GPU"),
    *(_installed(knob, package) for knob in KNOBS.values() for package in dict.fromkeys(knob.packages.values())),
    Rule(
        ("attention",),
        lambda c, p: (
            c.attention == "flash" and (p.facts.compute_bits > 16 or (p.facts.device and p.facts.device.capability < 8))
        ),
        "flash attention needs 16-bit compute and an Ampere or later GPU",
    ),
    Rule(_SHARDING, lambda c, p: c.engine == "fsdp" and p.world_size == 1, "FSDP needs several GPUs"),
    Rule(
        _BOTH,
        lambda c, p: c.engine == "deepspeed" and c.offload == "none" and p.world_size == 1,
        "on one GPU there is nothing to shard across",
        advisory=True,
    ),
    Rule(_SHARDING, lambda c, p: _hybrid(c) and p.nodes == 1, "on one node it is fsdp_full", advisory=True),
    Rule(
        _SHARDING,
        lambda c, p: (
            _hybrid(c) and p.nodes > 1 and (p.ranks_on_node == 1 or bool(p.facts.device and p.facts.device.uneven))
        ),
        "it needs the same number of GPUs on each node, and more than one",
    ),
    # What the model offers.
    Rule(
        ("checkpointing",),
        lambda c, p: c.checkpointing != "off" and not _model(p).can_checkpoint,
        "the model does not support checkpointing",
    ),
    Rule(
        ("attention",),
        lambda c, p: c.attention != "eager" and c.attention not in _model(p).attentions,
        "the model does not support it",
    ),
    Rule(
        ("attention",),
        lambda c, p: c.attention == "eager" or (c.attention == "sdpa" and p.given.attention == "flash"),
        "it is neither faster nor leaner than the job's own",
        advisory=True,
    ),
    Rule(("fused_loss",), lambda c, p: c.fused_loss == "on" and not _model(p).logits, "the model has no token logits"),
    Rule(
        ("fused_loss",),
        lambda c, p: c.fused_loss == "off",
        "it is neither faster nor leaner than the job's own",
        advisory=True,
    ),
    Rule(
        _SHARDING,
        lambda c, p: (
            c.shards_weights
            and _model(p).placed_by_map
            and p.given.quantization == "none"
            and not p.constraints.places_by_engine
        ),
        "the script loads its model with a device_map, which sharding the weights refuses",
    ),
    Rule(
        ("allocator",),
        lambda c, p: c.allocator == "default",
        "it is no faster than the job's own expandable segments, and fragments more",
        advisory=True,
    ),
    # Offload.
    Rule(
        _BOTH,
        lambda c, p: c.offload == "optimizer" and c.engine != "deepspeed",
        "only ZeRO offloads the optimizer alone",
    ),
    Rule(_BOTH, lambda c, p: c.offload == "full" and not c.shards_weights, "only ZeRO-3 and FSDP offload weights"),
    Rule(
        _BOTH,
        lambda c, p: c.sharding == "zero1" and c.offload != "none",
        "ZeRO-2 offloads the same in less memory",
        advisory=True,
    ),
    Rule(
        (*_BOTH, "optimizer"),
        lambda c, p: c.engine == "deepspeed" and c.offload != "none" and (c.optimizer == "8bit" or not _is_adam(p)),
        "under ZeRO offload accelerate would replace the optimizer with plain Adam",
        advisory=True,
    ),
    # Quantization and the 8-bit optimizer.
    Rule(
        ("quantization",),
        lambda c, p: c.quantization != "none" and not _model(p).provisional and not _model(p).quantizable,
        "quantized weights cannot be trained, so it needs frozen ones with adapters such as LoRA",
    ),
    Rule(
        ("quantization", "sharding"),
        lambda c, p: c.quantization == "8bit" and c.shards_weights,
        "8-bit weights cannot be sharded",
    ),
    Rule(
        ("quantization", "sharding"),
        lambda c, p: c.quantization == "4bit" and c.sharding == "zero3",
        "under ZeRO-3 a quantized model is loaded whole first",
        advisory=True,
    ),
    Rule(
        ("quantization", "sharding"),
        lambda c, p: c.quantization == "4bit" and c.engine == "fsdp" and not p.constraints.sets_quantized_storage,
        "FSDP shards 4-bit weights only if the script takes bnb_4bit_quant_storage",
    ),
    Rule(
        ("quantization", "sharding"),
        lambda c, p: c.quantization == "4bit" and c.sharding == "fsdp_grad",
        "FSDP takes the 4-bit weights for changed between the passes, and fails",
        advisory=True,
    ),
    Rule(("optimizer",), lambda c, p: c.optimizer == "8bit" and not _is_adam(p), "the job's optimizer is not Adam"),
    Rule(
        ("optimizer",),
        # Adam's two moments shrink by three bytes each at most.
        lambda c, p: c.optimizer == "8bit" and 0 < 6 * _model(p).trainable < 0.01 * p.budget_bytes < math.inf,
        "it would free under 1% of the memory",
        advisory=True,
    ),
    Rule(("optimizer",), lambda c, p: c.optimizer == "own", "the job's own optimizer is 8-bit"),
    Rule(
        ("optimizer",),
        lambda c, p: p.constraints.engine_owns_optimizer,
        "the optimizer comes from the DeepSpeed config",
    ),
    Rule(
        (*_BOTH, "optimizer"),
        lambda c, p: (
            c.optimizer == "8bit" and c.engine == "fsdp" and (c.offload != "none" or p.facts.fsdp_version == 2)
        ),
        "8-bit Adam works neither on FSDP2's tensors nor on offloaded ones",
    ),
    Rule(
        (*_BOTH, "optimizer"),
        lambda c, p: c.optimizer == "8bit" and c.engine == "fsdp" and _trainer(p).saves_optimizer,
        "FSDP cannot gather 8-bit Adam's state for a checkpoint; save_only_model brings it in",
        advisory=True,
    ),
    # The same training.
    Rule(
        _SHARDING,
        lambda c, p: p.master_bits(c) < p.master_bits(p.given),
        "the job's engine keeps 32-bit master weights, and this one would train in 16 bits",
        advisory=True,
    ),
    Rule(
        _SHARDING,
        _zero_lacks_precision,
        "ZeRO computes in 16 bits only with mixed precision on; set bf16 or fp16 in the job to bring it in",
    ),
    Rule(
        _SHARDING,
        lambda c, p: c.engine != "deepspeed" and p.constraints.engine_owns_optimizer,
        "the optimizer or schedule comes from the DeepSpeed config",
    ),
    Rule(
        _SHARDING,
        lambda c, p: c.shards_weights and not p.given.shards_weights and p.constraints.saves_whole_weights_at,
        "{constraints.saves_whole_weights_at} would save shards or hang; call trainer.save_model or "
        "accelerator.get_state_dict there, on every rank, to bring it in",
        advisory=True,
    ),
    # Refused by Trainer.
    Rule(
        _SHARDING,
        lambda c, p: c.sharding == "zero3" and _trainer(p).auto_find_batch_size,
        "Trainer refuses it with auto_find_batch_size",
    ),
    Rule(
        _SHARDING,
        lambda c, p: c.engine != "ddp" and _trainer(p).save_only_model and _trainer(p).load_best_model_at_end,
        "Trainer refuses it with both save_only_model and load_best_model_at_end",
    ),
    Rule(
        _SHARDING,
        lambda c, p: c.engine != "ddp" and any(name in _trainer(p).optim for name in ("galore", "apollo", "lomo")),
        "the job's optimizer needs whole weights",
    ),
)

KEPT_ON_RESUME = ("micro_batch", "accumulation", "sharding", "offload", "quantization", "cutoff", "optimizer")


def objection(candidate: Candidate, problem: Problem) -> str | None:
    """Why this candidate is not worth a trial, if it is not."""
    return barred_by_job(candidate, problem) or dead_end(candidate, problem)


def dead_end(candidate: Candidate, problem: Problem) -> str | None:
    """It holds for every split of the batch."""
    return next(
        (rule.reason.format(constraints=problem.constraints) for rule in RULES if rule.applies(candidate, problem)),
        None,
    )


def barred_by_job(candidate: Candidate, problem: Problem) -> str | None:
    for knob, value in candidate.changes_from(problem.given).items():
        if reason := problem.constraints.fixed.get(knob) or problem.constraints.fixed.get(f"{knob}={value}"):
            return reason
    for bar in problem.constraints.forbidden:
        is_own = all(candidate[knob] == problem.given[knob] for knob in bar.values)
        if not is_own and all(candidate[knob] in values for knob, values in bar.values.items()):
            return bar.reason
    if problem.resumed and any(
        candidate[knob] != problem.resumed[knob] and not _pinned(knob, problem) for knob in KEPT_ON_RESUME
    ):
        return "the output folder holds checkpoints, which must still load; move them away to tune this"
    return None


def _pinned(knob: str, problem: Problem) -> bool:
    pins = problem.options.pins
    if knob in ("micro_batch", "accumulation"):
        return "micro_batch" in pins or "accumulation" in pins or problem.options.global_batch is not None
    return knob in pins
