"""One `autofit tune` or `autofit launch`: it finds its place in the job, and then leads or follows."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from autofit.cli import arguments, options
from autofit.cli.arguments import Arguments
from autofit.cli.main import tell
from autofit.cluster import assembly, identity, spread, wrappers
from autofit.cluster.discovery import LeaderDiscovery
from autofit.cluster.identity import TaskIdentity
from autofit.cluster.leader import Leader
from autofit.cluster.messages import Leave
from autofit.config.editor import RenderedJob
from autofit.core.errors import Exit, NodeError, NotTunedError, OutOfScopeError, UsageError
from autofit.core.result import Result, Status
from autofit.hardware import slurm
from autofit.hardware.node import Node
from autofit.job.job import Job, resolve_program
from autofit.report.progress import say
from autofit.run.processes import become
from autofit.store.files import as_json
from autofit.store.folder import RUNS
from autofit.supervise import order
from autofit.tuning import handover, not_tuned
from autofit.tuning.context import Context
from autofit.tuning.tune import tune

_SRUN_VARIABLE = "AUTOFIT_SRUN_OPTIONS"  # from the autofit that started srun to those in its tasks, for run.sh
_LOOK_ALIKE = ("--memory-limit", "--pin", "--allow", "--retune", "--no-tune", "--time-budget", "--recover")


class Task:
    """This process, as one of the job's tasks."""

    def __init__(self, verb: str, parsed: Arguments) -> None:
        self._verb = verb
        self._parsed = parsed
        self._command = parsed.command
        self._restart = order.take_restart()
        file = None if self._restart else options.FILE  # it may have been edited during the training
        self._options = options.read(parsed.own, file)
        self._option_words = options.as_words(parsed.own, file)
        self._again = [verb, *parsed.own_words]
        told = os.environ.pop(_SRUN_VARIABLE, None)
        self._srun: list[str] | None = json.loads(told) if told else None

    def run(self) -> int:
        if slip := slurm.node_rank_slip(os.environ):
            say(f"warning: {slip}")
        job: Job | UsageError
        try:
            self._command = resolve_program(self._command, os.environ, self._parsed.implied)
            if wrappers.is_wrapped(self._command):
                self._go_inside()
            job = Job(self._command, os.environ, self._options.places)
            if job.rendezvous.hosts and slurm.step_tasks(os.environ) == 1:
                return self._spread(job)
            task = identity.take(job.rendezvous, os.environ)
        except OutOfScopeError as error:
            return self._unvetted(error, Leader())
        except UsageError as error:  # the other tasks must hear of it
            job = error
            task = identity.from_srun(os.environ)
        if task.index != 0:
            return self._follow(task, job)
        with self._gathered(task, job) as leader:
            if isinstance(job, UsageError):
                raise job
            status = self._lead(job, leader)
            leader.tell(Leave(status=status))
            return status

    def _go_inside(self) -> None:
        command = wrappers.with_autofit(self._command, self._again)
        name = os.path.basename(self._command[0])
        if command is None:
            raise OutOfScopeError(f"it is not clear which launcher {name} starts; put autofit directly before it")
        if wrappers.enters_container(self._command):
            say("starting autofit inside the container, where it must be installed and see the result folder")
        told = wrappers.lasting_srun_options(self._command) if name == "srun" else self._srun
        srun = {} if told is None else {_SRUN_VARIABLE: json.dumps(told)}
        become(command, {**os.environ, **srun})

    def _spread(self, job: Job) -> int:
        if by_srun := spread.by_srun(job, self._again):
            command, environment = by_srun
            become(resolve_program(command, environment, implied=False), environment)
        return spread.by_ssh(job, self._again)

    def _discovery(self, task: TaskIdentity) -> LeaderDiscovery:
        return LeaderDiscovery(task, self._options.out or RUNS, os.environ)

    def _follow(self, task: TaskIdentity, job: Job | UsageError) -> int:
        # Imported here, so that a reuse on one node does not wait for the code that runs trials.
        from autofit.cluster.follower import Follower

        if not (task.by_srun or self._restart) and sys.stderr.isatty():
            say("this node follows the first, which reports for all")
        try:
            channel, index = self._discovery(task).join(assembly.hello(job, os.environ))
            return Follower(
                channel, index, job if isinstance(job, Job) else None, self._options, self._supervise
            ).follow()
        except NodeError as error:
            if slurm.task(os.environ) == 1:
                tell(error, self._again)  # the leader cannot say it
            raise

    def _supervision(self) -> order.Supervision:
        srun = {} if self._srun is None else {_SRUN_VARIABLE: json.dumps(self._srun)}
        return order.Supervision(again=[self._verb, *self._option_words, "--", *self._command], own_variables=srun)

    def _supervise(self, training: RenderedJob, restarts: int, link: dict[str, Any]) -> None:
        """On a follower."""
        node = Node.here(os.environ).name
        self._supervision().become(
            training.command, training.environment, node=node, restarts=restarts, leads=False, links=[link]
        )

    @contextlib.contextmanager
    def _gathered(self, task: TaskIdentity, job: Job | UsageError) -> Iterator[Leader]:
        try:
            leader = Leader(self._discovery(task).host(say) if task.count > 1 else ())
        except UsageError as absence:
            raise job if isinstance(job, UsageError) else absence from None
        finally:
            if task.claim:
                task.claim.close()
        try:
            yield leader
        except BaseException as error:
            status: int = error.exit if isinstance(error, UsageError) else Exit.USAGE
            if isinstance(error, SystemExit) and isinstance(error.code, int):
                status = error.code
            leader.tell(Leave(status=status))
            raise

    def _lead(self, job: Job, leader: Leader) -> int:
        warnings = [f"{warning.message}; {warning.hint}" for warning in job.warnings]
        for word in job.arguments:
            if arguments.own_flag(word) in _LOOK_ALIKE:
                warnings.append(f"{word} comes after the script, so it is the script's; autofit's options go before it")
        try:
            warnings += assembly.check(job, leader)
        except OutOfScopeError as error:
            return self._unvetted(error, leader)
        for warning in () if self._restart else warnings:
            say(f"warning: {warning}")
        context = Context(job, self._options, leader, self._srun)
        if self._verb == "launch" and self._options.recover is not None:
            from autofit.recovery.launch import SupervisedLaunch

            return SupervisedLaunch(context, self._supervision(), self._print).run(self._restart)
        result = tune(context, trains=self._verb == "launch")
        self._print(result)
        if self._verb == "launch" and handover.may_train(context, result):
            handover.train(context, result)
        return result.status.exit

    def _unvetted(self, error: OutOfScopeError, leader: Leader) -> int:
        if self._options.no_tune and not self._restart:
            raise NotTunedError(f"this job cannot be tuned, so it has no stored result: {error}", not_tuned.HINT)
        say(f"this job cannot be tuned: {error}")
        if self._restart:  # it has been edited, and must not start from the first update
            return self._restart.crash.status
        self._print(Result(status=Status.UNVETTED, reason=str(error)))
        if self._verb == "launch":
            handover.as_given(self._command, leader)
        return Status.UNVETTED.exit

    def _print(self, result: Result) -> None:
        if "json" in self._parsed.own and slurm.task(os.environ) == 0:
            sys.stdout.write(as_json(result))
