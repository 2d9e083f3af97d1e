"""A job on these nodes with these options: all that is known before any trial."""

from functools import cached_property
from pathlib import Path

from autofit.cluster.leader import Leader
from autofit.core.candidate import Candidate
from autofit.core.facts import Facts
from autofit.core.options import Options
from autofit.core.paths import portable
from autofit.core.problem import Problem
from autofit.core.result import Result
from autofit.engines import needs_own_optimizer
from autofit.hardware import slurm
from autofit.hardware.host import HostMemory
from autofit.hardware.node import Node
from autofit.job.job import Job
from autofit.run.sandbox import scratch
from autofit.store import arrays, file_names, fingerprint, relatives
from autofit.store.archive import Archive
from autofit.store.folder import RUNS, ResultFolder
from autofit.store.reads import Change, Reads
from autofit.store.recording import outputs_of
from autofit.store.run_script import Tasks
from autofit.tuning import checkpoints


class Context:
    """The job, the user's options, the nodes and the result folder of one tuning."""

    def __init__(self, job: Job, options: Options, leader: Leader | None = None, srun: list[str] | None = None) -> None:
        """`srun` is the options with which autofit itself had the tasks started."""
        self.job = job
        self.options = options
        self.leader = leader or Leader()
        self.secrets = job.secrets
        self.host = HostMemory(job.environment)
        self.nodes = [Node.here(job.environment), *(member.hello.node for member in self.leader.members)]
        self.node_count = len({node.name for node in self.nodes})
        self.gpu_count = len({(node.name, gpu.uuid) for node in self.nodes for gpu in node.gpus or ()})
        self.tasks = Tasks(count=len(self.nodes), srun=self._srun_options() if srun is None else srun)
        self.named_folder = options.out or fingerprint.default_folder(job)  # an array's task may have another
        task = slurm.array_task(job.environment)
        self.folder = ResultFolder(arrays.own_folder(self.named_folder, task, is_default=options.out is None))
        self.archive = Archive(self.folder)
        gpu_counts = {None if node.gpus is None else len(node.gpus) for node in self.nodes}
        self.world_size = job.world_size(gpu_counts.pop() if len(gpu_counts) == 1 else None)
        self._parts = fingerprint.take(job, self.nodes, options.memory_limit_bytes)

    @cached_property
    def scratch(self) -> Path:
        """Only trials need it, and on a full disk there may be none."""
        return scratch.choose(self.options.scratch, self.options.out or RUNS)

    def relatives(self) -> list[ResultFolder]:
        return list(map(ResultFolder, relatives.of(self.named_folder, self.folder.path)))

    def _srun_options(self) -> list[str]:
        if len(self.nodes) == 1:
            return []
        nodes = self.node_count if slurm.step_tasks(self.job.environment) > 1 else len(self.nodes)
        return [f"--nodes={nodes}", f"--ntasks={len(self.nodes)}", "--cpu-bind=none", "--kill-on-bad-exit"]

    def fingerprint(self, sources: tuple[str, ...]) -> fingerprint.Parts:
        return self._parts | fingerprint.sources(sources)

    def job_of(self, parts: dict[str, str]) -> str:
        """Names the job that a late failure counts for. With other pins, the user answers for the config."""
        return fingerprint.digest([sorted(file_names.values_by_role(parts).items()), self.options.steering()["pins"]])

    @property
    def held_bytes(self) -> int:
        """Of the fullest GPU, when this autofit started."""
        return max((gpu.used_bytes for node in self.nodes for gpu in node.gpus or ()), default=0)

    def changes_in(self, reads: Reads) -> list[Change]:
        no_inputs = [*outputs_of(self.job, self.folder.path), *map(str, self.job.files)]  # a copy of a config is none
        return list(reads.changes(self.job, list(map(portable, no_inputs))))

    def problem(self, facts: Facts, given: Candidate) -> Problem:
        checkpoint = self._checkpoint(facts)
        return Problem(
            given=given,
            facts=facts,
            options=self.options,
            constraints=self.job.constraints(facts, given),
            packages=self.job.packages,
            host_bytes=min(node.host_bytes for node in self.nodes),
            resumed=self.resumed(facts, given),
            resumes_own_optimizer=checkpoint is not None and needs_own_optimizer(checkpoint),
        )

    def problem_of(self, result: Result) -> Problem:
        assert result.facts and result.as_given
        return self.problem(result.facts, result.as_given.candidate)

    def outputs(self, facts: Facts) -> list[Path]:
        """A script may have its output folder in its code."""
        in_code = facts.trainer.output_dir if facts.trainer else None
        if in_code and not any(setting.is_output for setting in self.job.settings):
            return [*self.job.outputs(), Path(in_code)]
        return self.job.outputs()

    def _checkpoint(self, facts: Facts) -> Path | None:
        """The one that the job names, or the latest in its output folder."""
        named = [setting.value for setting in self.job.settings if setting.names_checkpoint]
        return checkpoints.find(named, self.outputs(facts), of_trainer=facts.trainer is not None)

    def resumed(self, facts: Facts, given: Candidate) -> Candidate | None:
        """What wrote the checkpoint from which the job may resume."""
        checkpoint = self._checkpoint(facts)
        if checkpoint is None:
            return None
        # A knob that did not exist when the record was made was left as the job has it.
        recorded = given.replace(**self.folder.read_state().written_for.get(str(checkpoint.parent), {}))
        global_batch = self.options.global_batch or facts.topology.batch_of(given)
        return checkpoints.written_by(checkpoint, given, recorded, facts.topology, global_batch)
