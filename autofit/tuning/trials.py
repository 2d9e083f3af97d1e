"""The trials of one search: those that are stored, and the running of more."""

from __future__ import annotations

import dataclasses
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from autofit.core.guards import Fault
from autofit.core.problem import Problem
from autofit.core.trial import Purpose, Request, Trial, Verdict
from autofit.hardware import gpus
from autofit.job.draft import Written
from autofit.probe.records import Plan, Setting
from autofit.report import progress
from autofit.store import fingerprint, run_script
from autofit.store.folder import put_on_disk, write_whole
from autofit.trial import judge
from autofit.trial.launch import RECORDS, Machine
from autofit.trial.reading import Reading
from autofit.trial.runner import Observation, Runner, free_port
from autofit.tuning import recipe
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.sandboxing import Sandboxing


class Trials:
    def __init__(self, context: Context, budget: Budget, first: int) -> None:
        self._context, self._budget = context, budget
        self._variant, self._length = fingerprint.variant(context.job), fingerprint.length(context.job)
        self.all = self._stored(first)
        locks = [] if context.folder.lock_fd is None else [context.folder.lock_fd]
        machine = Machine(host=context.host, secrets=context.secrets, keep_open=locks)
        self.sandboxing = Sandboxing(context)
        self._runner = Runner(machine=machine, others=context.team, nodes=context.nodes)

    def _digest(self, as_given: Trial) -> str:
        return fingerprint.digest(self._context.fingerprint(as_given.facts.sources))

    def _stored(self, first: int) -> list[Trial]:
        """A job that broke down is tried anew: the user may have mended something that no fingerprint shows."""
        stored = self._context.folder.read_trials(first)
        for own in reversed([trial for trial in stored if trial.request.purpose is Purpose.AS_GIVEN]):
            verdicts = [outcome.verdict for outcome in own.outcomes]
            told = verdicts and not verdicts[0].is_breakdown and verdicts[0] is not Verdict.CUT_SHORT
            if told and own.fingerprint == self._digest(own):
                return [t for t in stored if t.number >= own.number and t.fingerprint == own.fingerprint]
        return []

    def problem(self) -> Problem:
        own = self.all[0]
        given, facts = own.request.candidates[0], own.facts
        for later in self.all[1:]:
            facts = facts.completed_by(later.facts, same_data=later.request.launched.cutoff == given.cutoff)
        if facts.trainer and own.length != self._length:
            facts = dataclasses.replace(facts, length_is_stale=True)
        return self._context.problem(facts, given)

    def model_config(self) -> Path | None:
        paths = (self._context.folder.model_config(trial.number) for trial in self.all)
        return next(filter(Path.is_file, paths), None)

    def run_as_given(self) -> Trial:
        context = self._context
        number, folder = context.folder.start_trial()
        plan = self._plan(folder, context.job.outputs(), [Setting()], Purpose.AS_GIVEN, context.job.stated_cutoff())
        port = free_port()
        context.team.tell("trial", folder=str(folder), plan=dataclasses.asdict(plan), port=port, recipe=None)
        observation = self._observe(number, None, context.job.as_given(port), plan, lambda reading: None)
        facts = observation.reading.facts()
        given = context.job.given(facts)
        request = Request(purpose=Purpose.AS_GIVEN, candidates=(given,), window=given.accumulation)
        trial = judge.judge(number, request, observation, context.problem(facts, given))
        return self._keep(trial, self._digest(trial))

    def run(self, request: Request) -> bool:
        if self._budget.deadline and time.time() > self._budget.deadline:
            return False
        context, problem, launched, port = self._context, self.problem(), request.launched, free_port()
        number, folder = context.folder.start_trial()
        written = context.job.write(launched, problem, folder / "config", port)
        put_on_disk(written)
        if request.purpose is Purpose.CONFIRM:
            written = context.folder.place_config(lambda home: context.job.write(launched, problem, home, port))
        settings = [Setting(c.micro_batch, c.checkpointing != "off", c.accumulation) for c in request.candidates]
        outputs = [*context.job.outputs(written.folder), *context.outputs(problem.facts)]
        plan = self._plan(folder, outputs, settings, request.purpose, launched.cutoff)
        same_variant = self._variant == self.all[0].variant
        how = recipe.of(written, launched, problem)
        context.team.tell("trial", folder=str(folder), plan=dataclasses.asdict(plan), port=port, recipe=how)
        observation = self._observe(
            number, request, written, plan, lambda reading: judge.fault(reading, request, problem, same_variant)
        )
        self._keep(judge.judge(number, request, observation, problem), self.all[0].fingerprint)
        return True

    def _plan(
        self, folder: Path, outputs: list[Path], settings: list[Setting], purpose: Purpose, cutoff: int | None
    ) -> Plan:
        context = self._context
        own_cutoff = not self.all or cutoff == self.all[0].request.launched.cutoff
        data = fingerprint.digest(context.fingerprint(())) + f"-{self.all[0].number if self.all else folder.name}"
        plan = Plan(
            records=str(folder / RECORDS),
            scratch=str(context.scratch / f"autofit-{uuid.uuid4().hex[:12]}"),
            scan_cache=str(context.folder.scan_cache(data, None if own_cutoff else cutoff)),
            owner_pid=os.getpid(),
            settings=settings,
            outputs=[str(path) for path in outputs],
            timed=purpose is not Purpose.REFERENCE,
            whole_job=purpose in (Purpose.AS_GIVEN, Purpose.CONFIRM),
            has_caches=purpose is not Purpose.AS_GIVEN,
            memory_limit_bytes=context.options.memory_limit_bytes,
            headroom=context.options.headroom,
            held_before_bytes=gpus.held_bytes(),
            cutoff=cutoff,
            hurry_after=self._budget.hurry_after(self.all),
        )
        return self.sandboxing.enclose(plan)

    def _observe(
        self,
        number: int,
        request: Request | None,
        written: Written,
        plan: Plan,
        guard: Callable[[Reading], Fault | None],
    ) -> Observation:
        context, started = self._context, time.monotonic()
        folder, given = context.folder.trial_folder(number), self.all[0].request.launched if self.all else None
        title = f"Trial {number}, without the probe."
        write_whole(
            folder / "command.sh", run_script.render(written, context.job.environment, folder, context.secrets, title)
        )
        before = gpus.visible(context.job.environment) or []
        with progress.running(number, request, given) as show:

            def watch(reading: Reading) -> Fault | None:
                if show is None:
                    return guard(reading)
                candidate = request.candidates[reading.setting] if request else None
                memory = reading.memory(reading.setting)
                moment = progress.Moment(
                    stage=reading.stage,
                    candidate=candidate,
                    peak_bytes=memory.device_bytes if memory else None,
                    speed=reading.speed(reading.setting, candidate.accumulation if candidate else None),
                    seconds=time.monotonic() - started,
                    seconds_left=self._budget.left(),
                )
                show(moment)
                return guard(reading)

            observation = self._runner.observe(written, plan, folder, watch, self._budget.deadline)
        self.sandboxing.review(plan, observation)
        if config := observation.reading.last("config"):
            write_whole(context.folder.model_config(number), config["text"])
        if not gpus.wait_until_free(before):
            progress.say("warning: more GPU memory is in use than before this trial; another process may have taken it")
        return observation

    def _keep(self, trial: Trial, digest: str) -> Trial:
        trial = dataclasses.replace(trial, fingerprint=digest, variant=self._variant, length=self._length)
        self._context.folder.write_trial(trial)
        self.all.append(trial)
        progress.finished(trial)
        return trial
