"""A job on these nodes with these options: all that is known before any trial."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from pathlib import Path

from autofit.cluster.leader import Leader
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.options import Options
from autofit.core.paths import portable
from autofit.core.problem import Problem
from autofit.core.serial import build
from autofit.hardware import slurm
from autofit.hardware.host import HostMemory
from autofit.hardware.node import Node
from autofit.job.job import Job
from autofit.run.sandbox import scratch
from autofit.store import arrays, fingerprint
from autofit.store.archive import Archive
from autofit.store.folder import RUNS, ResultFolder
from autofit.store.reads import Change, Reads
from autofit.store.recording import outputs_of
from autofit.store.run_script import Tasks
from autofit.tuning import checkpoints


def scratch_for(options: Options) -> Path:
    results = os.path.abspath(options.out or RUNS)
    return Path(os.path.abspath(options.scratch or scratch.default_folder(results)))


class Context:
    def __init__(self, job: Job, options: Options, team: Leader | None = None, srun: list[str] | None = None) -> None:
        """`srun` is the options with which autofit itself had the tasks started."""
        self.job, self.options, self.team = job, options, team or Leader()
        self.secrets = job.secrets
        self.host, self.scratch = HostMemory(job.environment), scratch_for(options)
        self.nodes = [Node.here(job.environment), *(member.node for member in self.team.members)]
        self.tasks = Tasks(count=len(self.nodes), srun=self._srun_options() if srun is None else srun)
        shared, task = options.out or fingerprint.default_folder(job), slurm.array_task(job.environment)
        own = arrays.own_folder(shared, task, is_default=options.out is None)
        self.folder = ResultFolder(own)
        self.relatives = [] if task is None else list(map(ResultFolder, arrays.relatives(shared, own)))
        counts = {None if node.gpus is None else len(node.gpus) for node in self.nodes}
        self.world_size = job.world_size(counts.pop() if len(counts) == 1 else None)
        self._fixed = fingerprint.take(job, self.nodes, options.memory_limit_bytes, self.secrets)
        self.inputs = fingerprint.inputs(job)
        self.archive = Archive(self.folder)

    @property
    def node_count(self) -> int:
        return len({node.name for node in self.nodes})

    @property
    def gpu_count(self) -> int:
        return len({(node.name, gpu.uuid) for node in self.nodes for gpu in node.gpus or ()})

    def _srun_options(self) -> list[str]:
        if len(self.nodes) == 1:
            return []
        nodes = self.node_count if slurm.step_tasks(self.job.environment) > 1 else len(self.nodes)
        return [f"--nodes={nodes}", f"--ntasks={len(self.nodes)}", "--cpu-bind=none", "--kill-on-bad-exit"]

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

    def changes_in(self, reads: Reads) -> list[Change]:
        return list(reads.changes(self.job, list(map(portable, outputs_of(self.job, self.folder.path)))))

    def with_stated_clipping(self, facts: Facts) -> Facts:
        """A DeepSpeed config that autofit makes has the job's clipping in it, as a number."""
        stated = [setting.clipping for setting in self.job.settings() if setting.clipping is not None]
        if not stated or isinstance(facts.engine_clipping, (int, float)):
            return facts
        return dataclasses.replace(
            facts,
            trainer=facts.trainer and dataclasses.replace(facts.trainer, max_grad_norm=stated[0]),
            training=facts.training and dataclasses.replace(facts.training, clipping=stated[0]),
        )

    def problem(self, facts: Facts, given: Candidate) -> Problem:
        return Problem(
            given=given,
            facts=facts,
            options=self.options,
            constraints=self.job.constraints(facts, given),
            packages=self.job.packages,
            host_bytes=min(node.host_bytes for node in self.nodes),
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
