"""Runs one launch of a tuning and stores it as a trial, with what it read."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from autofit.core.problem import Problem
from autofit.core.trial import Fault, Purpose, Request, Trial, Verdict
from autofit.diagnose.failures import Failure
from autofit.hardware import gpus
from autofit.hardware.node import free_port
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
from autofit.store.folder import put_on_disk, write_whole
from autofit.store.reads import Reads
from autofit.store.recording import Recorder
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context

MOST_ATTEMPTS = 5  # at one launch, where autofit's own doing or the machine made it fail
Attempt = tuple[Observation, Interference | None]
Guard = Callable[[TrialEvents], Fault | None]


class Launches:
    """Turns the search's requests into trials."""

    def __init__(self, context: Context, budget: Budget) -> None:
        self._context = context
        self._budget = budget
        locks = [] if context.folder.lock_fd is None else [context.folder.lock_fd]
        self._runner = Runner(
            context.leader, lambda request: TrialLaunch(request, context.host, context.secrets, locks)
        )
        self.sandboxing = SandboxPolicy(context.job, context.nodes, context.scratch, context.folder.path)
        self.reads = Reads()
        self._shrinks_check = True

    def has_time(self) -> bool:
        return not (self._budget.deadline and time.time() > self._budget.deadline)

    def variant(self) -> str:
        return fingerprint.digest([fingerprint.variant(self._context.job), self.reads.variant(self._context.job)])

    def run_as_given(self) -> Trial:
        context = self._context
        self.reads = Reads()
        number, observation = self._attempts(self._attempt_as_given, is_as_given=True)
        facts = observation.seen.facts()
        given = context.job.given(facts)
        self.reads.stated = context.job.stated(facts)
        request = Request(purpose=Purpose.AS_GIVEN, candidates=(given,), window=given.accumulation)
        return self._keep(judge.judge(number, request, observation, context.problem(facts, given)), earlier=())

    def run(self, request: Request, problem: Problem, earlier: Sequence[Trial]) -> Trial:
        """`earlier` are the trials of the same search, if there is one."""
        if not earlier:
            self.reads = Reads(stated=self._context.job.stated(problem.facts))
        attempt = functools.partial(self._attempt, request, problem, earlier)
        number, observation = self._attempts(attempt, is_as_given=False)
        return self._keep(judge.judge(number, request, observation, problem), earlier)

    def _attempts(self, attempt: Callable[[int], Attempt], is_as_given: bool) -> tuple[int, Observation]:
        """Each has a trial's number of its own. Gives the last."""
        retries_machine = is_as_given  # the search repeats its own launches
        for left in reversed(range(MOST_ATTEMPTS)):
            number, _ = self._context.folder.start_trial()
            observation, interference = attempt(number)
            failure = observation.failure
            if interference and not (interference.retry and left):
                if is_as_given:
                    return number, dataclasses.replace(observation, failure=None, out_of_scope=interference.reason)
                fault = Failure(Verdict.OUTSIDE_FAULT, interference.reason)
                return number, dataclasses.replace(observation, failure=fault, out_of_scope="")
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
            if not (left and self.has_time()):
                break
            progress.say(f"  {reason}; trying again")
        return number, observation

    def _attempt_as_given(self, number: int) -> Attempt:
        job = self._context.job
        port = free_port()
        config = self._probe_config(number, job.outputs(), job.stated_cutoff(), [])
        config = dataclasses.replace(config, whole_job=True, checks_loop=True)
        return self._launch(number, LaunchRequest(job=job.as_given(port), port=port), config, None, lambda seen: None)

    def _attempt(self, request: Request, problem: Problem, earlier: Sequence[Trial], number: int) -> Attempt:
        context = self._context
        launched = request.launched
        port = free_port()
        rendered = context.job.write(launched, problem, context.folder.trial_folder(number) / "config", port)
        put_on_disk(rendered)
        if request.purpose is Purpose.CONFIRM:
            rendered = context.folder.place_config(lambda home: context.job.write(launched, problem, home, port))
        points = [SweepPoint(c.micro_batch, c.checkpointing != "off", c.accumulation) for c in request.candidates]
        outputs = [*context.job.outputs(rendered.folder), *context.outputs(problem.facts)]
        config = dataclasses.replace(
            self._probe_config(number, outputs, launched.cutoff, earlier),
            settings=[] if request.purpose is Purpose.SPLIT_CHECK else points,
            timed=request.purpose not in (Purpose.REFERENCE, Purpose.SPLIT_CHECK),
            whole_job=request.purpose is Purpose.CONFIRM,
            checks_loop=problem.topology.global_batch(launched.samples_per_rank) == problem.global_batch,
        )
        is_search = bool(earlier) and earlier[0].request.purpose is Purpose.AS_GIVEN
        same_variant = is_search and self.variant() == earlier[0].variant
        guard = functools.partial(judge.fault, request=request, problem=problem, same_variant=same_variant)
        launch = LaunchRequest(job=rendered, port=port, candidate=launched, problem=problem)
        return self._launch(number, launch, config, request, guard)

    def _probe_config(
        self, number: int, outputs: list[Path], cutoff: int | None, earlier: Sequence[Trial]
    ) -> ProbeConfig:
        context = self._context
        own_cutoff = not earlier or cutoff == earlier[0].request.launched.cutoff
        return ProbeConfig(
            records=str(context.folder.trial_folder(number) / RECORDS),
            scratch=str(context.scratch / f"autofit-{uuid.uuid4().hex[:12]}"),
            scan_cache=str(context.folder.scan_cache(self.reads.name, None if own_cutoff else cutoff)),
            owner_pid=os.getpid(),
            outputs=[str(path) for path in outputs],
            shrinks_check=self._shrinks_check,
            has_caches=bool(earlier),
            memory_limit_bytes=context.options.memory_limit_bytes,
            headroom=context.options.headroom,
            held_before_bytes=gpus.held_bytes(),
            cutoff=cutoff,
            hurry_after=self._budget.hurry_after(earlier),
        )

    def _launch(
        self, number: int, launch: LaunchRequest, config: ProbeConfig, request: Request | None, guard: Guard
    ) -> Attempt:
        context = self._context
        config = self.sandboxing.enclose(config)
        started = time.time()
        folder = context.folder.trial_folder(number)
        title = f"Trial {number}, without the probe."
        script = run_script.render(launch.job, context.job.environment, folder, context.secrets, title)
        write_whole(folder / "command.sh", script)
        gpus_before = gpus.visible(context.job.environment) or []
        with progress.running(number, request, launch.problem.given if launch.problem else None) as show:

            def watch(seen: TrialEvents) -> Fault | None:
                if show is not None:
                    show(self._moment(seen, request, time.time() - started))
                return guard(seen)

            launch = dataclasses.replace(launch, probe=config)
            observation = observe(self._runner, launch, context.nodes, watch, self._budget.deadline)
        seen = observation.seen
        recorder = Recorder(context.job, context.folder.path, self.reads, started)
        recorder.add(seen.all(events.Read), seen.all(events.Installed), [config.scratch, config.sandbox.home])
        if model_config := seen.last(events.ModelConfig):
            write_whole(context.folder.model_config(number), model_config.text)
        if not gpus.wait_until_free(gpus_before):
            progress.say("warning: more GPU memory is in use than before this trial; another process may have taken it")
        return observation, self.sandboxing.review(config, observation)

    def _moment(self, seen: TrialEvents, request: Request | None, seconds: float) -> progress.Moment:
        setting = seen.current.setting
        candidate = request.candidates[setting] if request else None
        memory = seen.memory(setting)
        return progress.Moment(
            stage=seen.current.phase,
            candidate=candidate,
            peak_bytes=memory.device_bytes if memory else None,
            speed=seen.speed(setting, candidate.accumulation if candidate else None),
            seconds=seconds,
            seconds_left=self._budget.left(),
        )

    def _keep(self, trial: Trial, earlier: Sequence[Trial]) -> Trial:
        context = self._context
        own = fingerprint.digest(context.fingerprint(trial.facts.sources))
        trial = dataclasses.replace(
            trial,
            fingerprint=earlier[0].fingerprint if earlier else own,
            reads=self.reads.name,
            variant=self.variant(),
            schedule=fingerprint.schedule(context.job, trial.facts),
            length=fingerprint.length(context.job),
        )
        context.archive.write_reads(self.reads)
        context.folder.write_trial(trial)
        progress.finished(trial)
        return trial


def _broke_in_check(observation: Observation) -> bool:
    """A script may count on its samples' length, or on its own batch size."""
    has_crashed = observation.failure is None or observation.failure.verdict is Verdict.CRASHED
    return has_crashed and bool(observation.seen.all(events.Failure)) and observation.seen.current.phase == "loop_check"
