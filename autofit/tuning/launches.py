"""Runs the launches of a tuning, and stores each as a trial with what it read."""

import functools
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autofit.config.editor import RenderedJob
from autofit.core.problem import Problem
from autofit.core.recovery import LateFailure, Resume
from autofit.core.result import Result
from autofit.core.trial import Fault, Purpose, Request, Trial, Verdict
from autofit.diagnose.failures import Failure
from autofit.hardware import gpus
from autofit.hardware.node import free_port
from autofit.knobs.checkpointing import one_layer_in
from autofit.probe import events
from autofit.probe.config import ProbeConfig, SweepPoint
from autofit.report import progress
from autofit.run.request import LaunchRequest
from autofit.run.runner import Runner
from autofit.run.sandbox.policy import Interference, SandboxPolicy
from autofit.run.trial import RECORDS, judge
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.launch import TrialLaunch
from autofit.run.trial.observe import Observation, observe
from autofit.store import fingerprint, run_script
from autofit.store.config_copies import put_on_disk
from autofit.store.files import write_whole
from autofit.store.folder import TRIAL_BYTES
from autofit.store.reads import Reads
from autofit.store.recording import Recorder
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context

MOST_ATTEMPTS = 5  # at one launch, where autofit's own doing or the machine made it fail
Attempt = tuple[Observation, Interference | None]


class Launches:
    """Turns requests into the `trials` of one search, or of one confirmation of a stored winner."""

    def __init__(self, context: Context, budget: Budget) -> None:
        self._context = context
        self._budget = budget
        locks = [] if context.folder.lock_fd is None else [context.folder.lock_fd]
        self._runner = Runner(
            context.leader, lambda request: TrialLaunch(request, context.host, context.secrets, locks)
        )
        self.sandboxing = SandboxPolicy(context.job, context.nodes, context.scratch, context.folder.path)
        self.trials: list[Trial] = []
        self.reads = Reads()  # of those trials
        self.late_failures: tuple[LateFailure, ...] = ()
        self._shrinks_check = True
        self._beside_config: set[str] = set()

    def _has_time(self) -> bool:
        return not (self._budget.deadline and time.time() > self._budget.deadline)

    def _variant(self) -> str:
        return fingerprint.digest([fingerprint.variant(self._context.job), self.reads.variant(self._context.job)])

    def problem(self) -> Problem:
        """The job as the trials of a search have shown it. The first of them is the job as given."""
        own = self.trials[0]
        given = own.request.candidates[0]
        facts = own.facts
        for later in self.trials[1:]:
            facts = facts.completed_by(later.facts, same_data=later.request.launched.cutoff == given.cutoff)
        if facts.trainer and own.length != fingerprint.length(self._context.job):
            facts = replace(facts, length_is_stale=True)
        if facts.data and own.order != fingerprint.order(self._context.job, own.facts.topology.ranks):
            facts = replace(facts, data=replace(facts.data, orders=()))
        return replace(
            self._context.problem(facts, given), late_failures=tuple(map(self.completed, self.late_failures))
        )

    def completed(self, failure: LateFailure) -> LateFailure:
        """A knob that did not exist when its config was stored was as the job has it."""
        return replace(failure, candidate=self.trials[0].request.launched.replace(**failure.candidate))

    def run_as_given(self) -> None:
        context = self._context
        self.reads = Reads()
        number, observation = self._attempts(self._attempt_as_given, is_as_given=True)
        facts = observation.seen.facts()
        given = context.job.given(facts)
        self.reads.stated = context.job.stated(facts)
        request = Request.alone(Purpose.AS_GIVEN, given)
        self._keep(judge.judge(number, request, observation, context.problem(facts, given)))

    def run(self, request: Request, problem: Problem) -> bool:
        """False if there is no time for it."""
        if not self._has_time():
            return False
        if not self.trials:
            self.reads.stated = self._context.job.stated(problem.facts)
        number, observation = self._attempts(functools.partial(self._attempt, request, problem), is_as_given=False)
        self._keep(judge.judge(number, request, observation, problem))
        return True

    def run_resumed(self, result: Result, problem: Problem, resume: Resume) -> Observation:
        """It is stored, and is not among the trials of the search."""
        context = self._context
        request = Request.alone(Purpose.RESUME, result.candidate)

        def attempt(number: int) -> Attempt:
            port = free_port()
            home = context.folder.trial_folder(number) / "config"
            cap = result.memory_fraction
            rendered = context.job.write(result.candidate, problem, home, port, cap, resume=resume)
            put_on_disk(rendered)
            config = replace(
                self._probe_config(number, context.outputs(problem.facts), None), resumes=os.path.realpath(resume.path)
            )
            launch = LaunchRequest(
                job=rendered, port=port, candidate=result.candidate, problem=problem, memory_fraction=cap, resume=resume
            )
            return self._launch(number, launch, config, request)

        number, observation = self._attempts(attempt, is_as_given=True)
        error = observation.failure.detail if observation.failure else ""
        context.folder.write_trial(
            Trial(number=number, request=request, outcomes=(), seconds=observation.seconds, error=error)
        )
        return observation

    def _attempts(self, attempt: Callable[[int], Attempt], is_as_given: bool) -> tuple[int, Observation]:
        """Each has a trial's number of its own. Gives the last."""
        retries_machine = is_as_given  # the search repeats its own launches
        for left in reversed(range(MOST_ATTEMPTS)):
            number = self._context.folder.start_trial()
            observation, interference = attempt(number)
            failure = observation.failure
            if interference and not (interference.retry and left):
                if is_as_given:
                    return number, replace(observation, failure=None, out_of_scope=interference.reason)
                fault = Failure(Verdict.OUTSIDE_FAULT, interference.reason)
                return number, replace(observation, failure=fault, out_of_scope="")
            if interference:
                reason = interference.reason
            elif self._shrinks_check and _broke_in_check(observation):
                reason = "it failed on shortened samples, which may be why"
                self._shrinks_check = False
            elif retries_machine and failure and failure.verdict is Verdict.OUTSIDE_FAULT:
                reason = failure.reason
                retries_machine = False
            else:
                break
            if not (left and self._has_time()):
                break
            progress.say(f"  {reason}; trying again")
        return number, observation

    def _attempt_as_given(self, number: int) -> Attempt:
        job = self._context.job
        port = free_port()
        config = self._probe_config(number, job.outputs(), job.stated_cutoff())
        config = replace(config, whole_job=True, checks_loop=True)
        return self._launch(number, LaunchRequest(job=job.as_given(port), port=port), config, None)

    def _attempt(self, request: Request, problem: Problem, number: int) -> Attempt:
        context = self._context
        launched = request.launched
        port = free_port()
        self._beside_config.update(problem.facts.beside_config)
        problem = replace(problem, facts=replace(problem.facts, beside_config=tuple(sorted(self._beside_config))))
        rendered = context.job.write(launched, problem, context.folder.trial_folder(number) / "config", port)
        put_on_disk(rendered)
        if request.purpose is Purpose.CONFIRM:
            rendered = context.folder.place_config(lambda home: context.job.write(launched, problem, home, port))
        points = [
            SweepPoint(c.micro_batch, c.checkpointing != "off", c.fetches, one_layer_in(c.checkpointing))
            for c in request.candidates
        ]
        outputs = [*context.job.outputs(rendered.folder), *context.outputs(problem.facts)]
        config = replace(
            self._probe_config(number, outputs, launched.cutoff),
            settings=[] if request.purpose is Purpose.SPLIT_CHECK else points,
            timed=request.purpose not in (Purpose.REFERENCE, Purpose.SPLIT_CHECK),
            whole_job=request.purpose is Purpose.CONFIRM,
            confirms=request.purpose is Purpose.CONFIRM,
            checks_loop=problem.topology.batch_of(launched) == problem.global_batch,
        )
        launch = LaunchRequest(job=rendered, port=port, candidate=launched, problem=problem)
        return self._launch(number, launch, config, request)

    def _probe_config(self, number: int, outputs: list[Path], cutoff: int | None) -> ProbeConfig:
        context = self._context
        own_cutoff = not self.trials or cutoff == self.trials[0].request.launched.cutoff
        return ProbeConfig(
            records=str(context.folder.trial_folder(number) / RECORDS),
            scratch=str(context.scratch / f"autofit-{uuid.uuid4().hex[:12]}"),
            scan_cache=str(context.folder.scan_cache(self.reads.name, None if own_cutoff else cutoff)),
            owner_pid=os.getpid(),
            outputs=[str(path) for path in outputs],
            has_other_tasks=len(context.nodes) > 1,
            shrinks_check=self._shrinks_check,
            has_caches=bool(self.trials),
            memory_limit_bytes=context.options.memory_limit_bytes,
            headroom=context.options.headroom,
            held_before_bytes=gpus.held_bytes(),
            cutoff=cutoff,
            hurry_after=self._budget.hurry_after(self.trials),
        )

    def _launch(self, number: int, launch: LaunchRequest, config: ProbeConfig, request: Request | None) -> Attempt:
        context = self._context
        config = self.sandboxing.enclose(config)
        started = time.time()
        folder = context.folder.trial_folder(number)
        title = f"Trial {number}, without the probe."
        script = run_script.render(launch.job, context.job.environment, folder, context.secrets, title)
        write_whole(folder / "command.sh", script)
        gpus_before = gpus.visible(context.job.environment) or []
        is_search = bool(self.trials) and self.trials[0].request.purpose is Purpose.AS_GIVEN
        same_variant = is_search and self._variant() == self.trials[0].variant
        with progress.running(number, request, launch.problem, self._budget.end) as show:

            def watch(seen: TrialEvents) -> Fault | None:
                show(seen)
                if request and launch.problem and not config.resumes:
                    return judge.fault(seen, request, launch.problem, same_variant)
                return None

            launch = replace(launch, probe=config)
            observation = observe(self._runner, launch, context.nodes, watch, self._budget.deadline)
        if observation.failure:  # it may have failed to write its records, which says nothing about the job
            context.folder.check_room(TRIAL_BYTES // 8)
        seen = observation.seen
        recorder = Recorder(context.job, context.folder.path, self.reads, started)
        recorder.add(seen.all(events.Read), seen.all(events.Installed), [config.scratch, config.sandbox.home])
        if model_config := seen.last(events.ModelConfig):
            write_whole(context.folder.model_config(number), model_config.text)
        if not gpus.wait_until_free(gpus_before):
            progress.say("warning: more GPU memory is in use than before this trial; another process may have taken it")
        interference = self.sandboxing.review(config, observation)
        if missed := _missed_beside_config(launch.job, seen) - self._beside_config:
            self._beside_config |= missed
            reason = f"the script looked for {', '.join(sorted(missed))} beside the copy of its config"
            interference = interference or Interference(reason, retry=True)
        return observation, interference

    def _keep(self, trial: Trial) -> None:
        context = self._context
        own = fingerprint.identity(context.fingerprint(trial.facts.sources))
        trial = replace(
            trial,
            facts=replace(trial.facts, beside_config=tuple(sorted(self._beside_config))),
            fingerprint=self.trials[0].fingerprint if self.trials else own,
            reads=self.reads.name,
            variant=self._variant(),
            schedule=fingerprint.schedule(context.job, trial.facts),
            length=fingerprint.length(context.job),
            order=fingerprint.order(context.job, trial.facts.topology.ranks),
        )
        context.archive.write_reads(self.reads)
        context.folder.write_trial(trial)
        self.trials.append(trial)
        progress.finished(trial)


def _missed_beside_config(job: RenderedJob, seen: TrialEvents) -> set[str]:
    """What the original's folder has and the copy's lacks. Without it, the script may well train something else."""
    if job.folder is None:
        return set()
    looked_for = [Path(read.name) for read in seen.all(events.Read) if read.name.startswith(f"{job.folder}{os.sep}")]
    missed = set()
    for name, source in job.sources.items():
        home = (job.folder / name).parent
        inner = (path.relative_to(home) for path in looked_for if path.is_relative_to(home) and not path.exists())
        missed |= {str(path) for path in inner if (source.parent / path).is_file()}
    return missed


def _broke_in_check(observation: Observation) -> bool:
    """A script may count on its samples' length, or on its own batch size."""
    has_crashed = observation.failure is None or observation.failure.verdict is Verdict.CRASHED
    return has_crashed and bool(observation.seen.all(events.Failure)) and observation.seen.current.phase == "loop_check"
