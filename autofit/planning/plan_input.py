"""What is to be planned: a job, its hardware, and all that had to be assumed about either."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autofit.config.installed import Installed
from autofit.core.candidate import Candidate, Values
from autofit.core.errors import UsageError
from autofit.core.facts import DataFacts, DeviceFacts, Facts, ModelFacts, TrainerFacts
from autofit.core.options import Options
from autofit.core.plan import Forecast
from autofit.core.problem import JobConstraints, Obstacle, Problem
from autofit.core.topology import Topology
from autofit.core.versions import Versions
from autofit.core.workload import Shape, Workload
from autofit.engines import engine_of, shards_weights
from autofit.engines.cost import OFFLOAD_SHARDING, Hardware
from autofit.frameworks.describing import default_optimizer
from autofit.hardware import catalog, gpus
from autofit.hardware.catalog import Card
from autofit.job import unlaunched
from autofit.job.job import Job
from autofit.knobs import KNOBS, OPTIONAL_PACKAGES, SPLIT
from autofit.planning.assumptions import about_model
from autofit.planning.doubts import Doubt, about_job, about_loading, about_versions, weigh
from autofit.planning.unmodelled import Unmodelled, unmodelled
from autofit.predict import model, releases, speed
from autofit.predict.predictor import Predictor

USUAL_CUTOFF = 2048
_PER_NODE = 8
_NO_CUTOFF = "no setting for the cutoff was found (--longest, --map)"
_UNCONSTRAINED = JobConstraints(sets_quantized_storage=True, places_by_engine=True, pads_on_request=True)
_OLDER = {"transformers": "4.48", "torch": "2.5"}  # of early 2025, for a job whose own versions are not known


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What the command line says beyond the job's own command."""

    workload: dict[str, Any] = field(default_factory=dict)  # fields of Workload
    knobs: Values = field(default_factory=dict)
    gpus: int | None = None
    gpus_in_log: int | None = None  # it counts where neither the options nor the command tell
    card: Card | None = None
    per_node: int | None = None
    host_bytes: int | None = None
    network_bytes_per_second: float = speed.USUAL_NETWORK
    versions: dict[str, str] = field(default_factory=dict)  # in place of the installed ones


@dataclass(frozen=True, kw_only=True)
class PlanInput:
    """A job that is ready to be predicted."""

    job: Job | None
    problem: Problem
    hardware: Hardware
    predictor: Predictor
    assumptions: list[str]
    doubts: list[Doubt] = field(default_factory=list)
    unmodelled: list[Unmodelled] = field(default_factory=list)

    def weighed(self, forecast: Forecast) -> Forecast:
        """With all that was assumed in its range and its verdict."""
        return weigh(forecast, self.predictor, self.hardware, self.doubts, self.unmodelled)

    def on(self, hardware: Hardware) -> PlanInput:
        """The same job on other hardware."""
        facts = dataclasses.replace(self.problem.facts, device=_device_facts(hardware))
        problem = dataclasses.replace(self.problem, facts=facts, host_bytes=hardware.host_bytes)
        return dataclasses.replace(self, hardware=hardware, problem=problem)


def _device_facts(hardware: Hardware) -> DeviceFacts:
    return DeviceFacts(
        device="cuda",
        world_size=hardware.topology.ranks,
        nodes=hardware.topology.nodes,
        capacity_bytes=hardware.card.capacity_bytes,
        capability=hardware.card.capability,
    )


def _hardware(job: Job | None, asked: Asked, options: Options, assumed: list[str]) -> Hardware:
    card = asked.card
    here = [] if card else [gpu for gpu in gpus.visible(os.environ) or [] if gpu.total_bytes]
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
    at_hand = (asked.gpus or asked.gpus_in_log or 0) // launchers or len(here)
    own = job.world_size(at_hand or None) if job else at_hand
    count = asked.gpus or own or asked.gpus_in_log or 1
    if not asked.gpus and count == asked.gpus_in_log:
        assumed.append(f"it runs on {count} GPUs, as its log suggests (--gpus)")
    elif not (asked.gpus or own):
        assumed.append("it runs on one GPU (--gpus)")
    if asked.gpus and own and job and own != asked.gpus:
        assumed.append(f"it runs on the {count} GPUs of --gpus, although its command starts {own}")
    per_node = count // launchers if 1 < launchers < count == own else _PER_NODE
    if asked.host_bytes is None:
        assumed.append("there is enough host memory (--host-memory)")
    return Hardware(
        card=card or catalog.USUAL, gpus=count, per_node=asked.per_node or per_node, host_bytes=asked.host_bytes
    )


def _described(asked: Asked, options: Options, topology: Topology, assumed: list[str]) -> unlaunched.Reading:
    """Without a command, a knob that is pinned to one value is the job's own."""
    knobs = {**asked.knobs, **{knob: values[0] for knob, values in options.pins.items() if len(values) == 1}}
    if "cutoff" in options.pins:
        knobs["cutoff"] = max(options.pins["cutoff"])
    if options.global_batch and not set(SPLIT) <= set(knobs):
        known = int(knobs.get("accumulation") or knobs.get("micro_batch") or 1)
        topology = (
            topology.under(Candidate(knobs)) if topology.ranks % Candidate(knobs).sequence_ranks == 0 else topology
        )
        unknown = "micro_batch" if "accumulation" in knobs else "accumulation"
        knobs[unknown] = max(topology.samples_per_rank(options.global_batch) // known, 1)
    sharding = "none" if knobs.get("offload", "none") == "none" else OFFLOAD_SHARDING
    usual: Values = {"micro_batch": 1, "checkpointing": "off", "sharding": sharding, "attention": "sdpa"}
    if missing := [f"{knob}={value}" for knob, value in usual.items() if knob not in knobs]:
        assumed.append(f"the job has {', '.join(missing)} (--pin)")
    defaults = {knob.name: knob.default for knob in KNOBS.values() if knob.default is not None}
    given = Candidate(defaults | usual | knobs)
    versions = Versions.of(Installed(sys.executable, os.environ, asked.versions).versions)
    as_trainer = {"optimizer": default_optimizer(versions), "evaluates": given.eval_batch is not None}
    workload = Workload(versions=versions, quantizes_experts=False, **as_trainer | asked.workload)  # type: ignore[arg-type]
    can_offload = shards_weights(given) if given.offload == "full" else given.sharding != "none"
    if given.offload != "none" and not can_offload:
        hint = f"pin sharding={OFFLOAD_SHARDING} with it."
        raise UsageError(f"sharding={given.sharding} has no offload={given.offload}", hint)
    if given.quantization != "none" and not workload.lora_rank:
        raise UsageError("quantized weights cannot be trained", "add --method lora.")
    if workload.lora_rank and not {"lora_targets", "lora_dropout"} <= set(asked.workload):
        layers = ", ".join(workload.lora_targets) or "all linear layers"
        assumed.append(
            f"LoRA of rank {workload.lora_rank} on {layers}, with dropout {workload.lora_dropout} (--lora-*)"
        )
    assumed += [text for name, text in engine_of(given).cost.assumptions.items() if name not in asked.workload]
    trainer = TrainerFacts(optim=workload.optimizer, bf16=True)
    facts = Facts(trainer=trainer, mixed_precision=workload.mixed_precision)
    return unlaunched.Reading(workload=workload, given=given, facts=facts, unread=() if given.cutoff else ("cutoff",))


def _read(job: Job, asked: Asked, options: Options, assumed: list[str]) -> unlaunched.Reading:
    reading = unlaunched.read(job)
    workload = dataclasses.replace(reading.workload, **asked.workload)
    given = reading.given.replace(**asked.knobs)
    unread = set(reading.unread)
    if "micro_batch" in unread:
        assumed.append(f"the micro-batch is {given.micro_batch}, since no setting for it was found (--map)")
    if "cutoff" in reading.unread and not workload.longest:
        if pinned := options.pins.get("cutoff"):
            given = given.replace(cutoff=max(pinned))
            unread.remove("cutoff")
        assumed.append(_NO_CUTOFF)
    if job.script:
        assumed.append(f"{job.script} does as its settings and the literals in its code say; it was read, and not run")
    return dataclasses.replace(reading, workload=workload, given=given, unread=tuple(unread))


def _with_older_libraries(job: Job | None, asked: Asked, options: Options, topology: Topology) -> Workload | None:
    """None if the versions are known: they were stated, or the job's own program is installed here."""
    if "transformers" in asked.versions or (job and job.is_installed):
        return None
    older = dataclasses.replace(asked, versions=_OLDER | asked.versions)
    if job is None:
        return _described(older, options, topology, []).workload
    return _read(Job(job.command, job.environment, job.mapped, older.versions), older, options, []).workload


def _constraints(job: Job | None, facts: Facts, given: Candidate, shape: Shape) -> JobConstraints:
    constraints = job.constraints(facts, given) if job else _UNCONSTRAINED
    if not shape.stored_as:
        return constraints
    obstacle = Obstacle(f"the checkpoint is quantized by {shape.stored_as}", "take its 16-bit one to bring it in")
    return dataclasses.replace(constraints, fixed=constraints.fixed | {"quantization": obstacle})


def _model_facts(shape: Shape, workload: Workload, is_placed_by_map: bool) -> ModelFacts:
    bits = workload.loaded_bits(shape)
    # Liger has a loss only for causal models, and transformers takes it from 4.45.
    can_fuse_loss = shape.is_causal and workload.task == "sft" and not workload.chunks_loss
    can_fuse_loss = can_fuse_loss and not workload.versions.before("transformers", 4, 45)
    return ModelFacts(
        parameters=shape.parameters + shape.adapters,
        trainable=shape.trained,
        quantizable=shape.linear if shape.adapters else 0,
        trainable_bits=workload.adapter_bits if shape.adapters else bits,
        frozen_bits=bits,
        layer_classes=shape.layer_classes,
        hidden=shape.hidden,
        logits=shape.vocabulary if can_fuse_loss else 0,
        adapters=bool(shape.adapters),
        attentions=("sdpa", "flash")[: 1 + shape.has_flash] if shape.has_sdpa else (),
        layers=shape.layers,
        heads=shape.heads,
        key_heads=shape.key_heads,
        attends_fully=shape.attends_fully,
        expert_classes=shape.expert_classes,
        placed_by_map=is_placed_by_map,
    )


def _data_facts(shape: Shape, workload: Workload, longest: int, job: Job | None) -> DataFacts:
    """Without a command, the collator is taken to suit any split of a sequence."""
    return DataFacts(
        rows=None,
        scanned=0,
        whole=False,
        longest=longest,
        sequences=workload.sequences,
        is_text=shape.has_text and not shape.tower,
        needs_mask=not workload.padded and job is not None,  # it packs its samples
        has_positions=job is None,
    )


@contextlib.contextmanager
def gathered(job: Job | None, asked: Asked, options: Options, environment: Mapping[str, str]) -> Iterator[PlanInput]:
    assumed: list[str] = []
    hardware = _hardware(job, asked, options, assumed)
    reading = _read(job, asked, options, assumed) if job else _described(asked, options, hardware.topology, assumed)
    given = reading.given
    if not reading.workload.model:
        raise UsageError("the job's settings name no model", "give it with --model, before the command.")
    workload = dataclasses.replace(reading.workload, model=os.path.expanduser(reading.workload.model))
    with model.opened(workload, job.python if job else sys.executable, environment) as traced:
        shape = releases.shape_under(traced.shape, workload)
        if shape.has_text and given.cutoff is None:
            given = given.replace(cutoff=workload.longest or min(USUAL_CUTOFF, shape.positions or USUAL_CUTOFF))
        if not shape.has_text and _NO_CUTOFF in assumed:
            assumed.remove(_NO_CUTOFF)
        if shape.stored_as:
            given = given.replace(quantization=f"{shape.stored_bits}bit" if shape.is_quantized else "none")
        predictor = Predictor(shape, workload, given, traced, network_bytes_per_second=asked.network_bytes_per_second)
        predictor.predict(given, hardware)  # the first trace
        if traced.failure and not shape.has_text:  # there is no rule of thumb without tokens
            raise UsageError(f"{workload.model} cannot be traced: {traced.failure}", "measure it with autofit tune.")
        if hardware.card.capability < 8 and (given.attention == "flash" or workload.mixed_precision == "bf16"):
            assumed.append(f"it runs at all: the {hardware.card.name} has neither bf16 nor flash attention")
        longest = given.cutoff if shape.has_text else None
        data = _data_facts(shape, workload, longest or 0, job)
        model_facts = _model_facts(shape, workload, reading.is_placed_by_map)
        facts = dataclasses.replace(reading.facts, device=_device_facts(hardware), model=model_facts, data=data)
        problem = Problem(
            given=given,
            facts=facts,
            options=options,
            constraints=_constraints(job, facts, given, shape),
            # A login node's environment may lack what the job's has, and what is missing can be installed.
            packages=dict.fromkeys(OPTIONAL_PACKAGES, "") | (job.packages if job else {}),
            host_bytes=hardware.host_bytes,
        )
        unsure = list(about_job(dataclasses.replace(reading, given=given), shape))
        unsure += [] if job else about_loading(given)
        if older := _with_older_libraries(job, asked, options, hardware.topology):
            unsure.append(about_versions(workload, older))
        yield PlanInput(
            job=job,
            problem=problem,
            hardware=hardware,
            predictor=predictor,
            assumptions=[*about_model(shape, workload, given), *assumed],
            doubts=unsure,
            unmodelled=unmodelled(job) if job else [],
        )
