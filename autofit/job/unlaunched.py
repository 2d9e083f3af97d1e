"""What a launch would have told of a job, as far as its command, files and code tell it too."""

from dataclasses import dataclass, replace

from autofit.analysis.declared import Declared
from autofit.config.refs import truth
from autofit.core.candidate import Candidate, Values
from autofit.core.facts import Facts, Flag, TrainerFacts
from autofit.core.workload import Workload
from autofit.frameworks.describing import Describer
from autofit.job.job import Job


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A job as it was read without a launch."""

    workload: Workload
    given: Candidate
    facts: Facts  # without the device, the model and the data
    unread: tuple[str, ...]  # knobs for which nothing was found


def _parser_facts(job: Job, declared: Declared) -> Facts:
    """A parser that is made from dataclasses takes their fields as flags, and as keys of a config."""
    opened = job.opened(Facts())
    framework = opened.framework
    names = set(opened.script.fields)
    if not names:
        names = {name for spellings in framework.spellings.values() for name in spellings[0].names}
    if framework.uses_trainer:
        names |= set(declared.fields)
    facts = Facts(flags=tuple(declared.flags), fsdp_version=opened.engine_config.fsdp_version)
    if opened.script.configs:
        return replace(facts, keys=dict.fromkeys(sorted(names)))
    return replace(facts, flags=(*facts.flags, *(Flag(names=(f"--{name}",), dest=name) for name in sorted(names))))


def read(job: Job) -> Reading:
    declared = Declared(job.code)
    facts = _parser_facts(job, declared)
    opened = job.opened(facts)
    framework = opened.framework
    engine = opened.engine_config
    describer = Describer(opened.script, declared, job.code.text, framework.uses_trainer)
    found: Values = {**framework.default_knobs, **describer.knobs_in_code(), **framework.read(), **engine.knobs}
    if engine.accumulation:
        found["accumulation"] = engine.accumulation
    if engine.checkpoints:
        found["checkpointing"] = "on"
    plain: Values = {"micro_batch": 8 if framework.uses_trainer else 1, "accumulation": 1, "attention": "sdpa"}
    facts = replace(facts, knobs=plain | found)
    given = job.given(facts)
    workload = replace(framework.describe(describer), zero=engine.zero, fsdp_version=engine.fsdp_version or 1)
    if workload.mixed_precision == "no":
        workload = replace(workload, mixed_precision=engine.mixed_precision or "no")
    if engine.optimizer:
        workload = replace(workload, optimizer=engine.optimizer)
    trainer = TrainerFacts(
        trainer_classes=("SFTTrainer",) if workload.is_sft_trainer else (),
        per_device_train_batch_size=given.micro_batch,
        gradient_accumulation_steps=given.accumulation,
        optim=workload.optimizer,
        bf16=workload.mixed_precision == "bf16",
        fp16=workload.mixed_precision == "fp16",
        save_strategy=str(describer.value("save_strategy") or "steps"),
        save_only_model=truth(describer.value("save_only_model")),
    )
    facts = replace(
        facts, trainer=trainer if framework.uses_trainer else None, mixed_precision=workload.mixed_precision
    )
    unread = tuple(knob for knob in ("micro_batch", "cutoff") if knob not in found)
    return Reading(workload=workload, given=given, facts=facts, unread=unread)
