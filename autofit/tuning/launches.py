"""Runs one launch of a tuning and stores it as a trial, with what it read."""

from __future__ import annotations

import dataclasses
import os
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from autofit.config.editor import RenderedJob
from autofit.core.problem import Problem
from autofit.core.trial import Fault, Purpose, Request, Trial, Verdict
from autofit.diagnose.failures import Failure
from autofit.hardware import gpus
from autofit.probe.events import ProbeConfig, SweepPoint
from autofit.report import progress
from autofit.run import judge
from autofit.run.launch import RECORDS, Machine
from autofit.run.runner import Observation, Runner, free_port
from autofit.run.trial_events import TrialEvents
from autofit.store import fingerprint, run_script
from autofit.store.folder import put_on_disk, write_whole
from autofit.store.reads import Reads
from autofit.store.recording import Recorder
from autofit.tuning import recipe
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.sandboxing import Sandboxing

MOST_ATTEMPTS = 5  # at one launch, where autofit's own doing or the machine made it fail
Attempt = tuple[int, ProbeConfig, Observation]  # with the trial's number


class Launches:
    def __init__(self, context: Context, budget: Budget) -> None:
        self._context, self._budget = context, budget
        locks = [] if context.folder.lock_fd is None else [context.folder.lock_fd]
        machine = Machine(host=context.host, secrets=context.secrets, keep_open=locks)
        self._runner = Runner(machine=machine, others=context.team, nodes=context.nodes)
        self.sandboxing = Sandboxing(context)
        self.reads = Reads()
        self._shrinks_check = True

    def has_time(self) -> bool:
        return not (self._budget.deadline and time.time() > self._budget.deadline)

    def variant(self) -> str:
        return fingerprint.digest([fingerprint.variant(self._context.job), self.reads.variant(self._context.job)])

    def run_as_given(self) -> Trial:
        context, self.reads = self._context, Reads()
        number, observation = self._attempts(self._attempt_as_given, is_as_given=True)
        facts = observation.reading.facts()
        given = context.job.given(facts)
        self.reads.stated = context.job.opened(facts).stated()
        request = Request(purpose=Purpose.AS_GIVEN, candidates=(given,), window=given.accumulation)
        trial = judge.judge(number, request, observation, context.problem(facts, given))
        return self._keep(trial, fingerprint.digest(context.fingerprint(facts.sources)))

    def run(self, request: Request, problem: Problem, earlier: Sequence[Trial]) -> Trial:
        """`earlier` are the trials of the same search, if there is one."""
        if not earlier:
            self.reads = Reads(stated=self._context.job.opened(problem.facts).stated())
        number, observation = self._attempts(lambda: self._attempt(request, problem, earlier), is_as_given=False)
        trial = judge.judge(number, request, observation, problem)
        own = fingerprint.digest(self._context.fingerprint(trial.facts.sources))
        return self._keep(trial, earlier[0].fingerprint if earlier else own)

    def _attempts(self, attempt: Callable[[], Attempt], is_as_given: bool) -> tuple[int, Observation]:
        retries_machine = is_as_given  # the search repeats its own launches
        for left in reversed(range(MOST_ATTEMPTS)):
            number, plan, observation = attempt()
            failure, interference = observation.failure, self.sandboxing.review(plan, observation)
            if interference and not (interference.retry and left):
                if is_as_given:
                    return number, dataclasses.replace(observation, failure=None, out_of_scope=interference.reason)
                fault = Failure(Verdict.OUTSIDE_FAULT, interference.reason)
                return number, dataclasses.replace(observation, failure=fault, out_of_scope="")
            if interference:
                again = interference.reason
            elif self._shrinks_check and _broke_in_check(observation):
                again, self._shrinks_check = "it failed on shortened samples, which may be why", False
            elif retries_machine and failure and failure.verdict is Verdict.OUTSIDE_FAULT:
                again, retries_machine = failure.reason, False
            else:
                break
            if not (left and self.has_time()):
                break
            progress.say(f"  {again}; trying again")
        return number, observation

    def _attempt_as_given(self) -> Attempt:
        context, port = self._context, free_port()
        number, folder = context.folder.start_trial()
        plan = self._plan(folder, context.job.outputs(), context.job.stated_cutoff(), [])
        plan = self.sandboxing.enclose(dataclasses.replace(plan, whole_job=True, checks_loop=True))
        context.team.tell("trial", folder=str(folder), plan=dataclasses.asdict(plan), port=port, recipe=None)
        return number, plan, self._observe(number, None, None, context.job.as_given(port), plan, lambda reading: None)

    def _attempt(self, request: Request, problem: Problem, earlier: Sequence[Trial]) -> Attempt:
        context, launched, port, purpose = self._context, request.launched, free_port(), request.purpose
        number, folder = context.folder.start_trial()
        written = context.job.write(launched, problem, folder / "config", port)
        put_on_disk(written)
        if purpose is Purpose.CONFIRM:
            written = context.folder.place_config(lambda home: context.job.write(launched, problem, home, port))
        settings = [SweepPoint(c.micro_batch, c.checkpointing != "off", c.accumulation) for c in request.candidates]
        outputs = [*context.job.outputs(written.folder), *context.outputs(problem.facts)]
        plan = dataclasses.replace(
            self._plan(folder, outputs, launched.cutoff, earlier),
            settings=[] if purpose is Purpose.SPLIT_CHECK else settings,
            timed=purpose not in (Purpose.REFERENCE, Purpose.SPLIT_CHECK),
            whole_job=purpose is Purpose.CONFIRM,
            checks_loop=problem.topology.global_batch(launched.samples_per_rank) == problem.global_batch,
        )
        plan = self.sandboxing.enclose(plan)
        is_search = bool(earlier) and earlier[0].request.purpose is Purpose.AS_GIVEN
        same_variant = is_search and self.variant() == earlier[0].variant
        how = recipe.of(written, launched, problem)
        context.team.tell("trial", folder=str(folder), plan=dataclasses.asdict(plan), port=port, recipe=how)

        def guard(reading: TrialEvents) -> Fault | None:
            return judge.fault(reading, request, problem, same_variant)

        return number, plan, self._observe(number, request, problem, written, plan, guard)

    def _plan(self, folder: Path, outputs: list[Path], cutoff: int | None, earlier: Sequence[Trial]) -> ProbeConfig:
        context = self._context
        own_cutoff = not earlier or cutoff == earlier[0].request.launched.cutoff
        return ProbeConfig(
            records=str(folder / RECORDS),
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

    def _observe(
        self,
        number: int,
        request: Request | None,
        problem: Problem | None,
        written: RenderedJob,
        plan: ProbeConfig,
        guard: Callable[[TrialEvents], Fault | None],
    ) -> Observation:
        context, started = self._context, time.time()
        folder = context.folder.trial_folder(number)
        title = f"Trial {number}, without the probe."
        write_whole(
            folder / "command.sh", run_script.render(written, context.job.environment, folder, context.secrets, title)
        )
        before = gpus.visible(context.job.environment) or []
        with progress.running(number, request, problem.given if problem else None) as show:

            def watch(reading: TrialEvents) -> Fault | None:
                if show is not None:
                    show(self._moment(reading, request, time.time() - started))
                return guard(reading)

            observation = self._runner.observe(written, plan, folder, watch, self._budget.deadline)
        reading = observation.reading
        installed = reading.all("installed")
        Recorder(context.job, context.folder.path, self.reads).add(
            reading.all("read"), installed, [plan.scratch, plan.sandbox.home], started
        )
        if config := reading.last("config"):
            write_whole(context.folder.model_config(number), config["text"])
        if not gpus.wait_until_free(before):
            progress.say("warning: more GPU memory is in use than before this trial; another process may have taken it")
        return observation

    def _moment(self, reading: TrialEvents, request: Request | None, seconds: float) -> progress.Moment:
        candidate = request.candidates[reading.setting] if request else None
        memory = reading.memory(reading.setting)
        return progress.Moment(
            stage=reading.stage,
            candidate=candidate,
            peak_bytes=memory.device_bytes if memory else None,
            speed=reading.speed(reading.setting, candidate.accumulation if candidate else None),
            seconds=seconds,
            seconds_left=self._budget.left(),
        )

    def _keep(self, trial: Trial, digest: str) -> Trial:
        context = self._context
        trial = dataclasses.replace(
            trial,
            fingerprint=digest,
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
    reading, failure = observation.reading, observation.failure
    has_broken = bool(reading.all("failure")) and (failure is None or failure.verdict is Verdict.CRASHED)
    return has_broken and reading.stage == "loop_check"
