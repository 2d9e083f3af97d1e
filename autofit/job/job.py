"""What the user asked to run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.knobs import Candidate
from autofit.core.problem import Problem, Traits
from autofit.job import engines, launchers
from autofit.job.draft import Draft, Written
from autofit.job.engines import allocator
from autofit.job.engines.deepspeed import DeepSpeed
from autofit.job.engines.fsdp import Fsdp
from autofit.job.environment import locate, packages
from autofit.job.frameworks import Framework
from autofit.job.frameworks.own_script import OwnScript
from autofit.job.launchers.base import is_python
from autofit.job.places import KeyPlace, Place
from autofit.job.saving import needs_whole_weights
from autofit.job.script import Script
from autofit.job.words import Words, canonical

_OUTPUT = re.compile(
    r"o|out|outdir|output|logdir|save_to|(out|output|save|log|logging|results?|exp|experiment|run|work|project)"
    r"(_\w+)?_(dir|folder|path|file)"
)
# People use these for the model to load and for the one to save alike.
_MAYBE_OUTPUT = re.compile(r"(model|checkpoints?|ckpt)_(dir|folder|path)")
# What can change neither memory nor speed.
_VOLATILE = re.compile(
    r"(run|exp|experiment|project|job)_name|project|(\w+_)?seed|lr|(\w+_)?learning_rate|min_lr|lr_scheduler\w*|"
    r"warmup\w*|num_warmup_steps|(max|max_train|num_train|num|train|total)_steps|steps|(num_|num_train_|max_)?epochs|"
    r"resume\w*|overwrite_output_dir|report_to|logging_\w+|log_level|disable_tqdm|(save|eval)_steps|save_total_limit|"
    r"(hub|wandb|mlflow)_\w+|push_to_hub|weight_decay|adam_(beta\d|epsilon)|"
    r"main_process_(ip|port)|master_(addr|port)|rdzv_(id|endpoint)"
)


class OutOfScopeError(Exception):
    """The command is fine, but autofit cannot tune it."""


@dataclasses.dataclass(frozen=True)
class Setting:
    label: str
    value: Any
    place: Place | None = None

    @property
    def name(self) -> str:
        return canonical(re.split(r"[.: ]", self.label)[-1])

    @property
    def is_output(self) -> bool:
        return bool(_OUTPUT.fullmatch(self.name)) and isinstance(self.value, str) and bool(self.value)

    @property
    def may_be_output(self) -> bool:
        return self.is_output or (
            bool(_MAYBE_OUTPUT.fullmatch(self.name)) and isinstance(self.value, str) and bool(self.value)
        )

    @property
    def is_input(self) -> bool:
        """Whether what it names on disk is part of the job."""
        return not self.is_volatile and not re.search("cache|tmp|temp_|^(checkpoints?|ckpt)_(dir|folder)$", self.name)

    @property
    def is_volatile(self) -> bool:
        return bool(_OUTPUT.fullmatch(self.name) or _VOLATILE.fullmatch(self.name))


def resolve_program(command: list[str], environment: Mapping[str, str], implied: bool) -> list[str]:
    program = locate(command[0], environment, own_first=implied)
    if program is None:
        raise UsageError(f"there is no command {command[0]}", "activate the environment in which the job runs.")
    return [program, *command[1:]]


class Job:
    """Reads and checks everything at once, so that bad input is refused before any trial."""

    def __init__(self, command: list[str], environment: Mapping[str, str], mapped: Mapping[str, str]) -> None:
        recognised = launchers.recognise(command)
        if recognised is None:
            known = "accelerate launch, torchrun, deepspeed and python"
            raise OutOfScopeError(f"autofit reads commands that begin with {known}, not {Path(command[0]).name}")
        self.command, self.environment, self.mapped = command, dict(environment), mapped
        self._launcher, self._named = recognised
        self._at = self._named + self._launcher.script_index(command[self._named :])
        if self._at >= len(command):
            raise UsageError("the command names no script", "put the training script after the launcher's options.")
        self._texts: dict[Path, str] = {}
        self._script, self._framework = self._open(None, Facts())
        draft = self._script.draft
        self.target = command[self._at]
        self.script = Path(self.target) if self._launcher.runs_file(draft) else None
        if self.script and not os.path.exists(self.script):
            raise UsageError(f"there is no script {self.target}", f"check the path; it is taken from {Path.cwd()}.")
        if self._launcher.spans_nodes(draft):
            raise OutOfScopeError("it runs on several nodes, and autofit tunes on one")
        if is_python(command[0]) and any(re.fullmatch(r"-\w*[IES]\w*", word) for word in command[1 : self._named]):
            raise OutOfScopeError("python's -I, -E and -S keep the probe out")
        self.packages = packages(command[0], environment)

    def _open(self, folder: Path | None, facts: Facts) -> tuple[Script, Framework]:
        command = self.command
        draft = Draft(
            program=command[: self._named],
            options=Words(command[self._named : self._at], self._launcher.valueless),
            target=[command[self._at]],
            arguments=Words(command[self._at + 1 :]),
            environment=dict(self.environment),
            texts=self._texts,
            folder=folder,
        )
        self._launcher.open(draft)
        script = Script(draft, facts)
        framework = OwnScript(script, facts, self.mapped)
        DeepSpeed(script, self._launcher).open()
        Fsdp(script, self._launcher).open()
        return script, framework

    @property
    def config_paths(self) -> list[Path]:
        return [document.path for document in self._script.configs]

    @property
    def files(self) -> list[Path]:
        """Every config file of the job, the launcher's and the engine's too."""
        return [Path(os.path.abspath(document.path)) for document in self._script.draft.documents]

    @property
    def arguments(self) -> list[str]:
        return self.command[self._at + 1 :]

    def stated_update(self) -> int | None:
        """Samples in an update on each rank, if the command and files state both factors."""
        stated = self._framework.stated()
        size, count = stated.get("micro_batch"), stated.get("accumulation")
        return size * count if isinstance(size, int) and isinstance(count, int) else None

    def stated_cutoff(self) -> int | None:
        cutoff = self._framework.stated().get("cutoff")
        return cutoff if isinstance(cutoff, int) else None

    def world_size(self, gpus: int | None) -> int | None:
        return self._launcher.world_size(self._script.draft, gpus)

    def settings(self) -> list[Setting]:
        """Everything that the command and its files set."""
        draft = self._script.draft
        found = [Setting("launcher", type(self._launcher).__name__), Setting("script name", self.target)]
        found += [Setting(f"launcher --{canonical(use.name)}", use.value) for use in draft.options.uses()]
        found += [Setting(*setting) for setting in self._script.settings()]
        return found + list(_keys(draft))

    def outputs(self, folder: Path | None = None) -> list[Path]:
        """Where the job may write: a script takes a relative path from the working folder or from its config's."""
        script, _ = self._open(folder, Facts())
        homes = [Path.cwd(), *(path.absolute().parent for path in self.config_paths)]
        homes += [(folder / name).parent for name in script.draft.finish().files] if folder else []
        values = [os.path.expandvars(os.path.expanduser(s.value)) for s in self.settings() if s.may_be_output]
        return list(dict.fromkeys(Path(os.path.normpath(home / value)) for value in values for home in homes))

    def given(self, facts: Facts) -> Candidate:
        """The job's own knobs: as they were in force, or failing that, as it asked for them."""
        _, framework = self._open(None, facts)
        values: dict[str, Any] = {"micro_batch": 8 if facts.trainer or not facts.model else 1, "accumulation": 1}
        values.update(framework.stated(), allocator=allocator.read(self.environment))
        if (facts.accelerator_accumulation or 1) > 1:
            values["accumulation"] = facts.accelerator_accumulation
        values["accumulation"] = DeepSpeed(self._script, self._launcher).accumulation() or values["accumulation"]
        if trainer := facts.trainer:
            values.update(
                micro_batch=trainer.per_device_train_batch_size,
                accumulation=trainer.gradient_accumulation_steps,
                eval_batch=trainer.per_device_eval_batch_size,
                fused_loss="on" if trainer.use_liger_kernel else "off",
            )
            if values.get("checkpointing") != "offload" or not trainer.gradient_checkpointing:
                values["checkpointing"] = "on" if trainer.gradient_checkpointing else "off"
        if Fsdp(self._script, self._launcher).own_checkpointing():
            values["checkpointing"] = "on"
        return Candidate(**{**values, **facts.knobs})

    def traits(self, facts: Facts, given: Candidate) -> Traits:
        script, framework = self._open(None, facts)
        owns = DeepSpeed(script, self._launcher).owns_optimizer()
        saves = needs_whole_weights([*filter(None, [self.script]), *facts.sources])
        return dataclasses.replace(framework.traits(given), engine_owns_optimizer=owns, saves_whole_weights_at=saves)

    def as_given(self, port: int | None = None) -> Written:
        return self._finish(self._open(None, Facts())[0].draft, port)

    def write(
        self, candidate: Candidate, problem: Problem, folder: Path, port: int | None = None, cap: float | None = None
    ) -> Written:
        """The job with this candidate's knobs, its files bound for `folder`. `cap` is a share of each card."""
        script, framework = self._open(folder, problem.facts)
        changes = candidate.changes_from(problem.given)
        in_engine = Fsdp(script, self._launcher).own_checkpointing()
        if in_engine and (candidate.engine != "fsdp" or "checkpointing" in changes):
            in_engine.set(False)
            changes["checkpointing"] = candidate.checkpointing
        framework.write(changes, candidate, problem)
        engines.write(script, self._launcher, candidate, problem)
        if problem.on_cuda:
            self._launcher.hold_world_size(script.draft, problem.world_size)
        if problem.facts.output_follows_config:
            for setting in _keys(script.draft):
                if setting.is_output and isinstance(setting.place, KeyPlace) and setting.value[0] not in "/~$":
                    home = setting.place.document.path.absolute().parent
                    setting.place.set(os.path.normpath(home / setting.value))
        if cap:
            allocator.cap(script.draft.environment, cap)
        return self._finish(script.draft, port)

    def _finish(self, draft: Draft, port: int | None) -> Written:
        if port:
            self._launcher.bind(draft, port)
        return draft.finish()


def _keys(draft: Draft) -> Iterator[Setting]:
    for document in draft.documents:
        for keys, mapping in list(document.mappings()):
            for key, value in list(mapping.items()):
                if not isinstance(value, dict) or not isinstance(key, str):
                    path = (*keys, str(key))
                    yield Setting(f"{document.path.name}: {'.'.join(path)}", value, KeyPlace(document, path))
