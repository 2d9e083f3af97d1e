"""What the user asked to run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit import frameworks, launchers
from autofit.analysis.code import Code
from autofit.analysis.saving import needs_whole_weights
from autofit.config import included
from autofit.config.argv import Argv, canonical
from autofit.config.diagnostics import Diagnostic, refuse_faults
from autofit.config.editor import JobEditor, RenderedJob
from autofit.config.environment import locate
from autofit.config.installed import Installed
from autofit.config.refs import KeyRef, VariableRef
from autofit.config.settings import Setting, in_files
from autofit.core.candidate import Candidate, Values
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.facts import Facts
from autofit.core.problem import JobConstraints, Problem
from autofit.engines import engine_of
from autofit.engines import settings as engine_settings
from autofit.frameworks.base import Framework
from autofit.hardware import slurm
from autofit.knobs import allocator
from autofit.launchers.base import is_python
from autofit.launchers.rendezvous import Rendezvous, reference
from autofit.secrets.hiding import Secrets


def resolve_program(command: list[str], environment: Mapping[str, str], implied: bool) -> list[str]:
    program = locate(command[0], environment, own_first=implied)
    if program is None:
        raise UsageError(f"there is no command {command[0]}", "activate the environment in which the job runs.")
    return [program, *command[1:]]


class Job:
    """Reads and checks everything at once, so that bad input is refused before any trial."""

    def __init__(self, command: list[str], environment: Mapping[str, str], mapped: Mapping[str, str]) -> None:
        self.command, self.environment, self.mapped = command, dict(environment), mapped
        self._installed = Installed(command[0], environment)
        parts = launchers.recognise(command, environment, self._installed)
        if parts is None:
            raise OutOfScopeError(f"autofit reads commands of {launchers.KNOWN}, not of {Path(command[0]).name}")
        self._parts, self._launcher, self.arguments = parts, parts.launcher, parts.arguments
        self.target = f"{parts.framework}-{parts.target}" if parts.framework else parts.target
        self._texts: dict[Path, str] = {}
        self._secrets: dict[int, Secrets] = {}  # by the number of files that had been read
        is_file = not parts.framework and self._launcher.runs_file(self._editor(None))
        self.script = Path(self.target) if is_file else None
        self.code = Code(filter(None, [self.script]))
        self._kind = frameworks.recognise(parts, self.code)
        self._framework = self._open(None, Facts())
        editor = self._framework.script.editor
        if is_python(command[0]) and any(re.fullmatch(r"-\w*[IES]\w*", word) for word in parts.program[1:]):
            raise OutOfScopeError("python's -I, -E and -S keep the probe out")
        if reason := self._framework.out_of_scope():
            raise OutOfScopeError(self.secrets.hide(reason))
        diagnostics = [*parts.review(editor), *self._framework.review()]
        if self.script and not os.path.exists(self.script):
            hint = f"check the path; it is taken from {Path.cwd()}."
            diagnostics.insert(0, Diagnostic(f"there is no script {self.target}", hint))
        diagnostics = self.secrets.hide_within(diagnostics)  # they quote the job's values
        refuse_faults([*self.secrets.hide_within(editor.diagnostics), *diagnostics])
        self.rendezvous = self._launcher.rendezvous(editor)
        # Then no node's name, port or job id may stay in what is written.
        self.moves = self.rendezvous.launchers > 1 or slurm.job_id(environment) is not None
        self.warnings = list(dict.fromkeys(diagnostics))
        self.packages = self._installed.versions

    def _editor(self, folder: Path | None) -> JobEditor:
        return JobEditor(
            options=Argv(self._parts.options, self._launcher.valueless),
            arguments=Argv(self._parts.arguments),
            target=self._parts.target,
            environment=dict(self.environment),
            join=self._parts.join,
            installed=self._installed,
            texts=self._texts,
            folder=folder,
        )

    def _open(self, folder: Path | None, facts: Facts) -> Framework:
        editor = self._editor(folder)
        self._parts.open(editor)
        return self._kind(editor, self._launcher, self.code.and_also(facts.sources), facts, self.mapped)

    def opened(self, facts: Facts) -> Framework:
        """For reading."""
        return self._open(None, facts)

    @property
    def python(self) -> str:
        """The interpreter of the job's environment."""
        return self._installed.python

    @property
    def secrets(self) -> Secrets:
        """Those of the command, the environment and the config files."""
        documents = self._framework.script.editor.documents
        # Files are opened as they are needed, so there may be more than the last time.
        if len(documents) not in self._secrets:
            configs = included.contents(self.command, self.script, documents)
            self._secrets[len(documents)] = Secrets(self.command, self.environment, configs)
        return self._secrets[len(documents)]

    def launcher_precision(self) -> str | None:
        return self._launcher.mixed_precision(self._framework.script.editor)

    @property
    def config_paths(self) -> list[Path]:
        return [document.path for document in self._framework.script.configs]

    @property
    def files(self) -> list[Path]:
        """Every config file of the job, the launcher's and the engine's too."""
        return [Path(os.path.abspath(document.path)) for document in self._framework.script.editor.documents]

    def stated(self, facts: Facts | None = None) -> Values:
        return (self.opened(facts) if facts else self._framework).stated()

    def stated_update(self) -> int | None:
        """Samples in an update on each rank, if the command and files state both factors."""
        stated = self._framework.stated()
        size, count = stated.get("micro_batch"), stated.get("accumulation")
        return size * count if isinstance(size, int) and isinstance(count, int) else None

    def stated_cutoff(self) -> int | None:
        cutoff = self._framework.stated().get("cutoff")
        return cutoff if isinstance(cutoff, int) else None

    def world_size(self, gpus: int | None) -> int | None:
        return self._launcher.world_size(self._framework.script.editor, gpus)

    def settings(self) -> list[Setting]:
        """Everything that the command and its files set."""
        editor = self._framework.script.editor
        found = [Setting("launcher", type(self._launcher).__name__), Setting("script name", self.target)]
        found += [Setting(f"launcher --{canonical(use.name)}", use.value) for use in editor.options.uses()]
        found += [Setting(*setting) for setting in self._framework.script.settings()]
        found += [*in_files(editor.documents), *self._framework.implied()]
        if self.rendezvous.launchers == 1:
            return found
        own = (s for s in found if not (s.name in self._launcher.naming_nodes and s.label.startswith("launcher")))
        return [*(s for s in own if s.name != "deepspeed_hostfile"), Setting("ranks", self.world_size(None))]

    def outputs(self, folder: Path | None = None) -> list[Path]:
        """Where the job may write: a script takes a relative path from the working folder or from its config's."""
        script = self._open(folder, Facts()).script
        homes = [Path.cwd(), *(path.absolute().parent for path in self.config_paths)]
        homes += [(folder / name).parent for name in script.editor.finish().files] if folder else []
        values = [os.path.expandvars(os.path.expanduser(s.value)) for s in self.settings() if s.may_be_output]
        return list(dict.fromkeys(Path(os.path.normpath(home / value)) for value in values for home in homes))

    def given(self, facts: Facts) -> Candidate:
        """The job's own knobs: as they were in force, or failing that, as it asked for them."""
        framework = self._open(None, facts)
        values: dict[str, Any] = {"micro_batch": 8 if facts.trainer or not facts.model else 1, "accumulation": 1}
        editor, on_cuda = framework.script.editor, facts.device is None or facts.device.device == "cuda"
        if on_cuda:
            self._claim_allocator(framework, facts.device.world_size if facts.device else 1)
        values.update(framework.stated(), allocator=allocator.read(editor.environment))
        if (facts.accelerator_accumulation or 1) > 1:
            values["accumulation"] = facts.accelerator_accumulation
        values["accumulation"] = framework.deepspeed.accumulation() or values["accumulation"]
        if trainer := facts.trainer:
            values.update(
                micro_batch=trainer.per_device_train_batch_size,
                accumulation=trainer.gradient_accumulation_steps,
                eval_batch=trainer.per_device_eval_batch_size,
            )
            values.update(framework.asked_of_trainer(values))
        if framework.fsdp.own_checkpointing():
            values["checkpointing"] = "on"
        return Candidate(**{**values, **facts.knobs})

    def _claim_allocator(self, framework: Framework, ranks: int) -> None:
        self._parts.claim_allocator(framework.script.editor, ranks)
        framework.claim_allocator()

    def constraints(self, facts: Facts, given: Candidate) -> JobConstraints:
        saves = needs_whole_weights(self.code.and_also(facts.sources))
        return dataclasses.replace(self._open(None, facts).constraints(given), saves_whole_weights_at=saves)

    def as_given(self, port: int | None = None, rendezvous: Rendezvous | None = None) -> RenderedJob:
        return self._finish(self._open(None, Facts()).script.editor, port, rendezvous)

    def write(
        self,
        candidate: Candidate,
        problem: Problem,
        folder: Path,
        port: int | None = None,
        cap: float | None = None,
        rendezvous: Rendezvous | None = None,
    ) -> RenderedJob:
        """The job with this candidate's knobs, its files bound for `folder`.

        `port` gives it a fresh rendezvous, and `cap` is a share of each card.
        """
        framework = self._open(folder, problem.facts)
        editor = framework.script.editor
        editor.variables += [s.label for s in framework.implied() if isinstance(s.place, VariableRef)]
        changes = candidate.changes_from(problem.given)
        in_engine = framework.fsdp.own_checkpointing()
        if in_engine and (engine_of(candidate).name != "fsdp" or "checkpointing" in changes):
            in_engine.set(False)
            changes["checkpointing"] = candidate.checkpointing
        framework.write(changes, candidate, problem)
        if cap or "allocator" in changes:
            self._claim_allocator(framework, problem.topology.ranks)
        engine_settings.write(self._launcher, editor, framework.deepspeed, framework.fsdp, candidate, problem, cap)
        if problem.on_cuda and not (problem.facts.device and problem.facts.device.uneven):
            self._launcher.hold_world_size(editor, problem.topology.ranks)
        if problem.facts.output_follows_config:
            for setting in in_files(editor.documents):
                if setting.is_output and isinstance(setting.place, KeyRef) and setting.value[0] not in "/~$":
                    home = setting.place.document.path.absolute().parent
                    setting.place.set(os.path.normpath(home / setting.value))
        if rendezvous and (job_id := slurm.job_id(self.environment)):
            self._refer_to_job(editor, job_id)
        return self._finish(editor, port, rendezvous)

    def _refer_to_job(self, editor: JobEditor, job_id: str) -> None:
        """As in `--output_dir runs/$SLURM_JOB_ID`. A short id could be any number."""
        named = {s.value for s in self.settings() if s.names_run and len(job_id) > 3}
        for words in (editor.arguments.words, editor.options.words):
            for index, word in enumerate(words):
                if word in named or word.partition("=")[2] in named:
                    words[index] = re.sub(rf"(?<!\d){job_id}(?!\d)", reference("JOB_ID"), word)

    def _finish(self, editor: JobEditor, port: int | None, rendezvous: Rendezvous | None) -> RenderedJob:
        rendezvous, several = rendezvous or self.rendezvous, self.rendezvous.launchers > 1
        if self.moves:
            self._launcher.join(editor, rendezvous.afresh(port) if port and several else rendezvous)
        if port and not several:
            self._launcher.bind(editor, port)
        return editor.finish()
