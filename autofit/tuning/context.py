"""A job on this machine with these options: all that is known before any trial."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path

from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.knobs import Candidate
from autofit.core.options import Options
from autofit.core.problem import Problem
from autofit.core.secrets import Secrets
from autofit.core.serial import build
from autofit.hardware import gpus
from autofit.hardware.host import HostMemory
from autofit.job.job import Job
from autofit.store import fingerprint
from autofit.store.folder import ResultFolder
from autofit.tuning import checkpoints


class Context:
    def __init__(self, job: Job, options: Options) -> None:
        self.job, self.options = job, options
        self.folder = ResultFolder(options.out or fingerprint.default_folder(job))
        self.secrets = Secrets(job.command, job.environment)
        self.host = HostMemory(job.environment)
        self.gpus = gpus.visible(job.environment)
        self.scratch = Path(os.path.abspath(options.scratch or tempfile.gettempdir()))
        self.world_size = job.world_size(None if self.gpus is None else len(self.gpus))
        self._fixed = fingerprint.take(job, self.gpus, options.memory_limit_bytes, self.host.limit_bytes, self.secrets)
        self.inputs = fingerprint.inputs(job, self.folder.path)

    def check(self) -> None:
        if inside := next((path for path in self.job.files if path.is_relative_to(self.folder.path / "config")), None):
            raise UsageError(
                f"{inside} is one of the files that autofit writes", "give it your own config, or another --out."
            )
        for setting in self.job.settings():
            if setting.is_output_folder:
                _check_writable(Path(os.path.expanduser(setting.value)), f"change {setting.label}.")
        _check_writable(self.scratch, "name another folder with --scratch.")

    def fingerprint(self, sources: tuple[str, ...]) -> fingerprint.Parts:
        return self._fixed | self.inputs | fingerprint.sources(sources)

    def problem(self, facts: Facts, given: Candidate) -> Problem:
        return Problem(
            given=given,
            facts=facts,
            options=self.options,
            traits=self.job.traits(facts, given),
            packages=self.job.packages,
            host_bytes=self.host.limit_bytes,
            resumed=self.resumed(facts, given),
        )

    def outputs(self, facts: Facts) -> list[Path]:
        """A script may have its output folder in its code."""
        in_code = facts.trainer and facts.trainer.output_dir and not any(s.is_output for s in self.job.settings())
        return self.job.outputs() + ([Path(str(facts.trainer and facts.trainer.output_dir))] if in_code else [])

    def resumed(self, facts: Facts, given: Candidate) -> Candidate | None:
        """What wrote the checkpoint that the job names, or the latest in its output folder."""
        named = [s.value for s in self.job.settings() if s.names_checkpoint]
        paths = [Path(os.path.abspath(os.path.expanduser(path))) for path in named if os.path.isdir(path)]
        latest_in = functools.partial(checkpoints.latest_in, of_trainer=facts.trainer is not None)
        found = [path if checkpoints.is_one(path) else latest_in(path) or path for path in paths]
        checkpoint = next(filter(None, [*found, *map(latest_in, self.outputs(facts))]), None)
        if checkpoint is None:
            return None
        knobs = self.folder.read_state().written_for.get(str(checkpoint.parent))
        ranks = facts.device.world_size if facts.device else 1
        update = (self.options.global_batch or 0) // ranks or given.micro_batch * given.accumulation
        return checkpoints.written_by(checkpoint, given, build(Candidate, knobs) if knobs else None, update)


def _check_writable(folder: Path, hint: str) -> None:
    """Without creating it, or anything that has a name."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        cause = error.strerror if existing.is_dir() else f"{existing} is a file"
        raise UsageError(f"cannot write to {folder}: {cause}", hint) from None
