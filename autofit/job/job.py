"""What the user asked to run."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from autofit import frameworks
from autofit.analysis.code import Code
from autofit.config import included
from autofit.config.argv import Argv, canonical
from autofit.config.diagnostics import Diagnostic, refuse_faults
from autofit.config.editor import JobEditor, RenderedJob
from autofit.config.installed import Installed, locate
from autofit.config.setting_roles import Setting, in_files
from autofit.core.candidate import Candidate, Values
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.facts import Facts
from autofit.core.problem import JobConstraints, Problem
from autofit.core.recovery import Resume
from autofit.frameworks.base import FrameworkCommand
from autofit.hardware import slurm
from autofit.job.opened import OpenJob
from autofit.launchers import hostfile
from autofit.launchers.base import Placement, Rendezvous, is_python, reference
from autofit.secrets.hiding import Secrets


def resolve_program(command: list[str], environment: Mapping[str, str], implied: bool) -> list[str]:
    program = locate(command[0], environment, own_first=implied)
    if program is None:
        raise UsageError(f"there is no command {command[0]}", "activate the environment in which the job runs.")
    return [program, *command[1:]]


class Job:
    """A command with its files. It is read and checked at once, so that bad input is refused before any trial."""

    def __init__(
        self,
        command: list[str],
        environment: Mapping[str, str],
        mapped: Mapping[str, str],
        versions: Mapping[str, str] | None = None,
        texts: Mapping[Path, str] | None = None,
    ) -> None:
        """`versions` are for a job that will run with other libraries than those installed here.

        `texts` stand for files that are not on disk.
        """
        self.command = command
        self.environment = dict(environment)
        self.mapped = mapped
        self._texts = dict(texts or {})
        self._installed = Installed(command[0], environment, versions)
        self.python = self._installed.python  # the interpreter of the job's environment
        self._parts = frameworks.read_command(command, self._installed)
        self.arguments = self._parts.arguments
        self.target = self._parts.target
        is_subcommand = isinstance(self._parts, FrameworkCommand)
        is_module = Argv(self._parts.options).find("-m", "--module", "--no_python")
        self.script = None if is_subcommand or is_module else Path(self.target)
        self.code = Code([self.target]) if self.script else Code([])
        self._framework = frameworks.recognise(self._parts, self.code)
        if is_subcommand:
            self.target = f"{self._framework.package}-{self.target}"
        self._own = self.opened(Facts())
        self.config_paths = [document.path for document in self._own.script.configs]
        self.files = list(self._own.editor.documents)  # the launcher's and engine's too
        configs = included.contents(command, self.script, self.code.text, self._own.editor.documents.values())
        self.secrets = Secrets(command, self.environment, configs)
        self.warnings = self._check()
        self.rendezvous = self._own.launcher.rendezvous()
        # If the job may run on other nodes next time, no node's name, port or job id may stay in what is written.
        self.may_move_nodes = self.rendezvous.launchers > 1 or slurm.job_id(environment) is not None
        self.packages = self._installed.versions_with(self._framework.package)
        self.framework_name = self._framework.name
        self.is_installed = (self._framework.package or "torch") in self.packages  # so this is where it runs

    def _check(self) -> list[Diagnostic]:
        """Raises for what stops the job, and gives the warnings."""
        own = self._own
        if is_python(self.command[0]) and any(re.fullmatch(r"-\w*[IES]\w*", word) for word in self._parts.program[1:]):
            raise OutOfScopeError("python's -I, -E and -S keep the probe out")
        if reason := own.framework.out_of_scope():
            raise OutOfScopeError(self.secrets.hide(reason))
        found = list(own.editor.diagnostics)
        if self.script and not os.path.exists(self.script):
            hint = f"check the path; it is taken from {Path.cwd()}."
            found.append(Diagnostic(f"there is no script {self.target}", hint))
        found += [*own.launcher.review(), *own.framework.review()]
        found = self.secrets.hide_within([*found, *frameworks.load_plugins().warnings])  # they quote the job's values
        refuse_faults(found)
        return list(dict.fromkeys(found))

    def opened(self, facts: Facts, folder: Path | None = None) -> OpenJob:
        """A fresh copy, with its files bound for `folder`. Without a folder, it keeps to the user's files."""
        editor = JobEditor(
            options=Argv(self._parts.options, self._parts.launcher.valueless),
            arguments=Argv(self._parts.arguments),
            target=self._parts.target,
            environment=dict(self.environment),
            join=self._parts.join,
            installed=self._installed,
            texts=self._texts,
            folder=folder,
            beside=facts.beside_config,
        )
        launcher = self._parts.launcher(editor)
        framework = self._framework(editor, self.code.and_also(facts.sources), facts, self.mapped)
        return OpenJob(self._parts, launcher, framework)

    def stated(self, facts: Facts | None = None) -> Values:
        """The knobs that the command and its files state."""
        opened = self.opened(facts) if facts else self._own
        return opened.framework.read()

    def stated_update(self) -> int | None:
        """Samples in an update on each rank, if the command and files state both factors."""
        stated = self.stated()
        return Candidate(stated).samples_per_rank if {"micro_batch", "accumulation"} <= set(stated) else None

    def stated_cutoff(self) -> int | None:
        return Candidate(self.stated()).cutoff

    @property
    def module_folders(self) -> list[str]:
        return self._installed.folders

    def world_size(self, gpus: int | None) -> int | None:
        return self._own.launcher.world_size(gpus)

    @cached_property
    def settings(self) -> Sequence[Setting]:
        """Everything that the command and its files set."""
        own = self._own
        found = [Setting("launcher", self._parts.launcher.__name__), Setting("script name", self.target)]
        found += [Setting(f"launcher --{canonical(use.name)}", use.value) for use in own.editor.options.uses()]
        found += [*own.script.settings(), *in_files(own.editor.documents.values())]
        found += [Setting(name, own.script.get(name) or path) for name, path in own.framework.default_paths.items()]
        found += own.framework.knobs.in_variables()
        if self.rendezvous.launchers == 1:
            return found
        lasting = [setting for setting in found if not self._names_nodes(setting)]
        return [*lasting, Setting("ranks", self.world_size(None))]

    def _names_nodes(self, setting: Setting) -> bool:
        is_option = setting.label.startswith("launcher") and setting.name in self._parts.launcher.node_specific
        return is_option or setting.name == hostfile.ACCELERATE_KEY

    def outputs(self, folder: Path | None = None) -> list[Path]:
        """Where the job may write: a script takes a relative path from the working folder or from its config's."""
        homes = [Path.cwd(), *(path.absolute().parent for path in self.config_paths)]
        if folder:
            homes += [(folder / name).parent for name in self.opened(Facts(), folder).editor.finish().files]
        values = [setting.value for setting in self.settings if setting.may_be_output]
        paths = [os.path.expandvars(os.path.expanduser(value)) for value in values]
        return list(dict.fromkeys(Path(os.path.normpath(home / path)) for path in paths for home in homes))

    def given(self, facts: Facts) -> Candidate:
        """The job's own knobs: as they were in force, or failing that, as it asked for them."""
        return self.opened(facts).given()

    def constraints(self, facts: Facts, given: Candidate) -> JobConstraints:
        return self.opened(facts).constraints(given)

    def as_given(self, port: int | None = None, rendezvous: Rendezvous | None = None) -> RenderedJob:
        return self._finish(self.opened(Facts()), port, rendezvous)

    def write(
        self,
        candidate: Candidate,
        problem: Problem,
        folder: Path,
        port: int | None = None,
        cap: float | None = None,
        rendezvous: Rendezvous | None = None,
        resume: Resume | None = None,
    ) -> RenderedJob:
        """The job with this candidate's knobs, its files bound for `folder`.

        `port` gives it a fresh rendezvous, and `cap` is a share of each GPU's memory.
        """
        opened = self.opened(problem.facts, folder)
        opened.apply(candidate, problem, cap)
        if resume:
            opened.framework.resume(resume)
        if rendezvous and (job_id := slurm.job_id(self.environment)):
            self._refer_to_job(opened.editor, job_id)
        return self._finish(opened, port, rendezvous)

    def _refer_to_job(self, editor: JobEditor, job_id: str) -> None:
        """Turns the job's id in a run's name back into $SLURM_JOB_ID. A short id could be any number, and stays."""
        named = {setting.value for setting in self.settings if setting.names_run and len(job_id) > 3}
        for words in (editor.arguments.words, editor.options.words):
            for index, word in enumerate(words):
                if word in named or word.partition("=")[2] in named:
                    words[index] = re.sub(rf"(?<!\d){job_id}(?!\d)", reference("JOB_ID"), word)

    def _finish(self, opened: OpenJob, port: int | None, rendezvous: Rendezvous | None) -> RenderedJob:
        rendezvous = rendezvous or self.rendezvous
        if port and self.rendezvous.launchers > 1:
            placement = Placement(rendezvous=rendezvous.afresh(port))
        else:
            placement = Placement(rendezvous=rendezvous if self.may_move_nodes else None, port=port)
        opened.launcher.apply(placement)
        rendered = opened.editor.finish()
        private = tuple(name for name, text in rendered.files.items() if self.secrets.hide(text) != text)
        return replace(rendered, private=private)
