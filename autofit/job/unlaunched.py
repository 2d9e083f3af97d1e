"""What a launch would have told of a job, as far as its command, files and code tell it too."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from autofit.analysis.declared import Declared
from autofit.config.refs import truth
from autofit.core.candidate import Candidate, Values
from autofit.core.facts import Facts, Flag, TrainerFacts
from autofit.core.workload import Workload
from autofit.job.job import Job


@dataclass(frozen=True, kw_only=True)
class Reading:
    workload: Workload
    given: Candidate
    facts: Facts  # without the device, the model and the data
    unread: tuple[str, ...]  # knobs for which nothing was found


def _parser_facts(job: Job, declared: Declared) -> Facts:
    """A parser that is made from dataclasses takes their fields as flags, and as keys of a config."""
    framework = job.opened(Facts())
    names = sorted(framework.known_names() | set(declared.fields if framework.uses_trainer() else ()))
    if framework.script.configs:
        return Facts(flags=tuple(declared.flags), keys=dict.fromkeys(names))
    return Facts(flags=(*declared.flags, *(Flag(names=(f"--{name}",), dest=name) for name in names)))


def read(job: Job) -> Reading:
    declared = Declared(job.code)
    facts = _parser_facts(job, declared)
    framework = job.opened(facts)
    describer = framework.describer(declared)
    found: Values = {**framework.usual_knobs(), **describer.knobs_in_code(), **framework.stated()}
    found |= {"accumulation": count} if (count := framework.deepspeed.accumulation()) else {}
    found |= {"checkpointing": "on"} if framework.fsdp.own_checkpointing() else {}
    found |= framework.deepspeed.stated() or framework.fsdp.stated()
    plain: Values = {"micro_batch": 8 if framework.uses_trainer() else 1, "accumulation": 1, "attention": "sdpa"}
    facts = dataclasses.replace(facts, knobs=plain | found)
    given, fields = job.given(facts), framework.described(describer)
    if fields.get("mixed_precision", "no") == "no":
        fields["mixed_precision"] = job.launcher_precision() or framework.deepspeed.precision() or "no"
    if framework.deepspeed.has_optimizer():
        fields["optimizer"] = "adamw_torch_fused"  # DeepSpeed's own
    version = framework.fsdp.version()
    workload = Workload(**fields, zero=framework.deepspeed.buffers(), fsdp_version=version or 1)
    trainer = TrainerFacts(
        trainer_classes=("SFTTrainer",) * workload.chunks_loss,
        per_device_train_batch_size=given.micro_batch,
        gradient_accumulation_steps=given.accumulation,
        optim=workload.optimizer,
        bf16=workload.mixed_precision == "bf16",
        fp16=workload.mixed_precision == "fp16",
        save_strategy=str(describer.value("save_strategy") or "steps"),
        save_only_model=truth(describer.value("save_only_model")),
    )
    facts = dataclasses.replace(
        facts,
        trainer=trainer if framework.uses_trainer() else None,
        mixed_precision=workload.mixed_precision,
        fsdp_version=version,
    )
    unread = tuple(knob for knob in ("micro_batch", "cutoff") if knob not in found)
    return Reading(workload=workload, given=given, facts=facts, unread=unread)
