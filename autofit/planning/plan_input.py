"""What is to be planned: a job, its hardware, and all that had to be assumed about either."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autofit.config.installed import WATCHED
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import DataFacts, DeviceFacts, Facts, ModelFacts, TrainerFacts
from autofit.core.options import Options
from autofit.core.problem import JobConstraints, Problem
from autofit.core.workload import Workload
from autofit.engines import engine_of, shards_weights
from autofit.engines.cost import STATES, Hardware, weight_bits
from autofit.hardware import catalog, gpus
from autofit.hardware.catalog import Card
from autofit.job import unlaunched
from autofit.job.job import Job
from autofit.knobs import OPTIONAL_PACKAGES
from autofit.predict import model
from autofit.predict.predictor import Predictor

USUAL_CUTOFF = 2048
_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What the command line says beyond the job's own command."""

    workload: dict[str, Any] = field(default_factory=dict)
    knobs: dict[str, Any] = field(default_factory=dict)
    gpus: int | None = None
    card: Card | None = None
    per_node: int | None = None
    host_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class PlanInput:
    job: Job | None
    given: Candidate
    facts: Facts
    options: Options
    hardware: Hardware
    predictor: Predictor
    assumptions: list[str]

    def problem(self, hardware: Hardware | None = None, constraints: JobConstraints | None = None) -> Problem:
        hardware = hardware or self.hardware
        device = DeviceFacts(
            device="cuda",
            world_size=hardware.gpus,
            nodes=hardware.nodes,
            capacity_bytes=hardware.card.capacity_bytes,
            capability=hardware.card.capability,
        )
        facts = dataclasses.replace(self.facts, device=device)
        own = self.job.constraints(facts, self.given) if self.job and not constraints else None
        return Problem(
            given=self.given,
            facts=facts,
            options=self.options,
            constraints=constraints or own or JobConstraints(sets_quantized_storage=True, places_by_engine=True),
            # A login node's environment may lack what the job's has, and what is missing can be installed.
            packages=dict.fromkeys(OPTIONAL_PACKAGES if self.job else WATCHED, "")
            | (self.job.packages if self.job else {}),
            host_bytes=hardware.host_bytes,
        )


def _hardware(job: Job | None, asked: Asked, options: Options, assumed: list[str]) -> Hardware:
    card, here = asked.card, [] if asked.card else [gpu for gpu in gpus.visible(os.environ) or [] if gpu.total_bytes]
    if here:
        smallest = min(here, key=lambda gpu: gpu.total_bytes)
        known = catalog.named(smallest.name) or catalog.USUAL
        card = dataclasses.replace(known, name=smallest.name, gib=catalog.of_size(smallest.total_bytes).gib)
    if options.memory_limit_bytes:
        limit = catalog.limited_to(options.memory_limit_bytes)
        card = dataclasses.replace(card or catalog.USUAL, name=limit.name, gib=limit.gib)
    if card is None:
        assumed.append(f"the cards are {catalog.USUAL.name}, since this machine has none (--gpus)")
    launchers = job.rendezvous.launchers if job else 1
    own = job.world_size((asked.gpus and asked.gpus // launchers) or len(here) or None) if job else len(here)
    count = asked.gpus or own or 1
    if not (asked.gpus or own):
        assumed.append("it runs on one GPU (--gpus)")
    if asked.gpus and own and job and own != asked.gpus:
        assumed.append(f"it runs on the {count} GPUs of --gpus, although its command starts {own}")
    per_node = asked.per_node or (count // launchers if launchers > 1 and own == count > launchers else _PER_NODE)
    if asked.host_bytes is None:
        assumed.append("there is enough host memory (--host-memory)")
    return Hardware(card=card or catalog.USUAL, gpus=count, per_node=per_node, host_bytes=asked.host_bytes)


def _described(asked: Asked, options: Options, ranks: int, assumed: list[str]) -> unlaunched.Reading:
    """Without a command, a knob that is pinned to one value is the job's own."""
    knobs = {**asked.knobs, **{knob: values[0] for knob, values in options.pins.items() if len(values) == 1}}
    knobs |= {"cutoff": max(options.pins["cutoff"])} if "cutoff" in options.pins else {}
    usual = {"micro_batch": 1, "checkpointing": "off", "sharding": "none", "attention": "sdpa"}
    if options.global_batch and not {"micro_batch", "accumulation"} <= set(knobs):
        open_one, other = (
            ("micro_batch", "accumulation") if "accumulation" in knobs else ("accumulation", "micro_batch")
        )
        knobs[open_one] = max(options.global_batch // ranks // knobs.get(other, 1), 1)
    if knobs.get("offload", "none") != "none":
        usual["sharding"] = "zero3"
    if missing := [f"{knob}={value}" for knob, value in usual.items() if knob not in knobs]:
        assumed.append(f"the job has {', '.join(missing)} (--pin)")
    given, workload = Candidate(**{"accumulation": 1, **usual, **knobs}), Workload(**asked.workload)
    if given.offload != "none" and (
        given.sharding == "none" or (given.offload == "full" and not shards_weights(given))
    ):
        raise UsageError(f"sharding={given.sharding} has no offload={given.offload}", "pin sharding=zero3 with it.")
    if given.quantization != "none" and not workload.lora_rank:
        raise UsageError("quantized weights cannot be trained", "add --method lora.")
    if "optimizer" not in asked.workload and given.optimizer == "own":
        assumed.append("torch's default AdamW, which makes a temporary that the fused one does not (--optimizer)")
    if workload.lora_rank and not {"lora_targets", "lora_dropout"} <= set(asked.workload):
        layers = ", ".join(workload.lora_targets) or "all linear layers"
        assumed.append(
            f"LoRA of rank {workload.lora_rank} on {layers}, with dropout {workload.lora_dropout} (--lora-*)"
        )
    if engine_of(given).name == "fsdp" and "fsdp_version" not in asked.workload:
        assumed.append("FSDP1 with reentrant checkpointing (--fsdp-version)")
    trainer = TrainerFacts(optim=workload.optimizer, bf16=True)
    facts = Facts(trainer=trainer, mixed_precision=workload.mixed_precision)
    return unlaunched.Reading(workload=workload, given=given, facts=facts, unread=())


def _read(job: Job, asked: Asked, options: Options, assumed: list[str]) -> unlaunched.Reading:
    reading = unlaunched.read(job)
    workload, given = dataclasses.replace(reading.workload, **asked.workload), reading.given.replace(**asked.knobs)
    if "micro_batch" in reading.unread:
        assumed.append(f"the micro-batch is {given.micro_batch}, since no setting for it was found (--map)")
    if "cutoff" in reading.unread and not workload.longest:
        if pinned := options.pins.get("cutoff"):
            given = given.replace(cutoff=max(pinned))
        assumed.append(
            f"no setting for the cutoff was found, so {given.cutoff or USUAL_CUTOFF:,} is a guess (--longest, --map)"
        )
    if job.script:
        assumed.append(f"{job.script} does as its settings and the literals in its code say; it was read, and not run")
    return dataclasses.replace(reading, workload=workload, given=given)


def _model_facts(predictor: Predictor) -> ModelFacts:
    shape, workload = predictor.model.shape, predictor.workload
    bits = weight_bits(workload, shape)
    return ModelFacts(
        parameters=shape.parameters + shape.adapters,
        trainable=shape.adapters or shape.parameters,
        quantizable=shape.linear * bool(shape.adapters),
        trainable_bits=workload.adapter_bits if shape.adapters else bits,
        frozen_bits=bits,
        layer_classes=shape.layer_classes,
        hidden=shape.hidden,
        logits=shape.vocabulary * (workload.task == "sft" and not workload.chunks_loss),
        adapters=bool(shape.adapters),
        attentions=("sdpa", "flash") * shape.has_sdpa,
    )


def _about_model(predictor: Predictor, given: Candidate) -> Iterator[str]:
    shape, workload = predictor.model.shape, predictor.workload
    if workload.weight_bits is None:
        yield f"the weights are loaded in {shape.dtype or 'float32'}, as the model's config says (--dtype)"
    if shape.has_text and not workload.longest:
        yield f"some sample reaches the cutoff of {given.cutoff:,} tokens (--longest)"
    if 0 < shape.positions < (given.cutoff or 0) and not workload.longest:
        yield f"the model is extended beyond the {shape.positions:,} positions in its config"
    if not any(name in workload.optimizer for name in ("adam", *STATES)):
        yield f"{workload.optimizer} keeps two tensors for each weight, as Adam does"
    if shape.unmatched:
        yield f"{', '.join(shape.unmatched)} gets no adapter: the model has no linear layer of that name"
    if shape.tower:
        yield "each sample has one picture; the vision tower's activations are estimated, and not traced"
    if shape.fused_experts and given.quantization != "none":
        yield (
            "the experts are quantized too, as under transformers 4; transformers 5 leaves them in 16 bits"
            if workload.quantizes_experts
            else "the experts stay in 16 bits: transformers 5 keeps them in tensors that bitsandbytes does not quantize"
        )
    if shape.is_quantized:
        yield "the checkpoint's own quantization takes as much memory as bitsandbytes' 4 bits"


@contextlib.contextmanager
def gathered(job: Job | None, asked: Asked, options: Options, environment: Mapping[str, str]) -> Iterator[PlanInput]:
    assumed: list[str] = []
    hardware = _hardware(job, asked, options, assumed)
    reading = _read(job, asked, options, assumed) if job else _described(asked, options, hardware.gpus, assumed)
    workload, given = reading.workload, reading.given
    if not workload.model:
        raise UsageError("the job's settings name no model", "give it with --model, before the command.")
    workload = dataclasses.replace(workload, model=os.path.expanduser(workload.model))
    with model.opened(workload, job.python if job else sys.executable, environment) as traced:
        shape = traced.shape
        if shape.has_text and given.cutoff is None:
            given = given.replace(cutoff=workload.longest or min(USUAL_CUTOFF, shape.positions or USUAL_CUTOFF))
        if shape.is_quantized and given.quantization == "none":
            given = given.replace(quantization="4bit")
        predictor = Predictor(traced, workload, given)
        predictor.predict(given, hardware)
        if traced.failure and not shape.has_text:  # there is no rule of thumb without tokens
            raise UsageError(f"{workload.model} cannot be traced: {traced.failure}", "measure it with autofit tune.")
        if hardware.card.capability < 8 and (given.attention == "flash" or workload.mixed_precision == "bf16"):
            assumed.append(f"it runs at all: the {hardware.card.name} has neither bf16 nor flash attention")
        data = DataFacts(rows=None, scanned=0, whole=False, longest=(given.cutoff or 0) * shape.has_text)
        yield PlanInput(
            job=job,
            given=given,
            facts=dataclasses.replace(reading.facts, model=_model_facts(predictor), data=data),
            options=options,
            hardware=hardware,
            predictor=predictor,
            assumptions=[*_about_model(predictor, given), *assumed],
        )
