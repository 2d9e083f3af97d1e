"""Follows one launch on all its nodes until it is over, and says what ended it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from autofit.config.editor import RenderedJob
from autofit.core.trial import Fault, Verdict
from autofit.diagnose import failures
from autofit.diagnose.failures import Failure
from autofit.hardware.node import Node
from autofit.hardware.node import free_port as free_port
from autofit.probe.events import ProbeConfig, Record
from autofit.run.launch import Machine
from autofit.run.trial_events import TrialEvents, process_of, task_of
from autofit.run.watchdog import Patience, Watchdog

POLL_SECONDS = 0.2
_HELLO_SECONDS = 60.0


class Others(Protocol):
    """The other tasks' launches. Each of their records has its `task`, and this machine's time."""

    def news(self) -> list[Record]: ...

    def stop(self) -> None:
        """Does not wait."""

    def last_words(self) -> list[Record]:
        """Waits until nothing of the trial is left on any node."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    reading: TrialEvents
    seconds: float
    failure: Failure | None = None
    fault: Fault | None = None  # what a guard found
    out_of_scope: str = ""


@dataclass(frozen=True, kw_only=True)
class Runner:
    machine: Machine
    others: Others
    nodes: Sequence[Node]  # by task
    patience: Patience = field(default_factory=Patience)

    def observe(
        self,
        written: RenderedJob,
        plan: ProbeConfig,
        folder: Path,
        guard: Callable[[TrialEvents], Fault | None],
        deadline: float | None = None,
    ) -> Observation:
        """`guard` sees the reading several times a second, and ends the launch by finding a fault."""
        started, reading, watchdog = time.monotonic(), TrialEvents(written.folder, self.nodes), Watchdog(self.patience)
        stopped: Failure | None = None
        fault = None
        with self.machine.start(written, plan, folder) as launch:
            while not (reading.finished or stopped or fault or self._is_over(reading)):
                reading.add([*launch.news(POLL_SECONDS), *self.others.news()])
                fault = guard(reading)
                stopped = None if reading.all("exit") else watchdog.check(reading)
                if deadline and time.time() > deadline:
                    stopped = Failure(Verdict.CUT_SHORT, "the time budget ended")
                if not reading.all("hello") and time.monotonic() - started > _HELLO_SECONDS:
                    break
            reading.add([*launch.news(0), launch.account()])
            ended = time.time()
            self.others.stop()
        # A rank whose neighbours have just been killed fails too.
        late = self.others.last_words()
        reading.add(record for record in late if record["time"] < ended or record["kind"] not in ("failure", "exit"))
        return self._observation(reading, time.monotonic() - started, stopped, fault)

    def _is_over(self, reading: TrialEvents) -> bool:
        """The other ranks would wait for a failed one until their own timeout, which may be years."""
        ends = [record for record in reading.all("failure") if process_of(record) in reading.ranks]
        ends += reading.all("oom") + reading.all("unsupported") + reading.all("exit")
        waited = any(time.time() - record["time"] > self.patience.after_failure for record in ends)
        return waited or len(reading.all("exit")) == len(self.nodes) or reading.trains_apart

    def _observation(
        self, reading: TrialEvents, seconds: float, stopped: Failure | None, fault: Fault | None
    ) -> Observation:
        has_passed = reading.finished and not reading.all("oom")
        if (has_passed or fault) and not reading.trains_apart:
            return Observation(reading=reading, seconds=seconds, fault=fault)
        if stopped and stopped.verdict is Verdict.CUT_SHORT and not reading.all("hello"):
            return Observation(reading=reading, seconds=seconds, failure=stopped)  # before the probe could start
        if reason := _out_of_scope(reading):
            return Observation(reading=reading, seconds=seconds, out_of_scope=reason)
        failure = _first_failure(reading, stopped) or _from_logs(reading)
        return Observation(reading=reading, seconds=seconds, failure=failure)


def _out_of_scope(reading: TrialEvents) -> str:
    statuses = [record["status"] for record in reading.all("exit")]
    if reading.trains_apart:
        return f"its {len(reading.nodes)} tasks do not train as one job; each needs the others' number and address"
    if unsupported := reading.last("unsupported"):
        return str(unsupported["reason"])
    if not reading.all("hello") and not any(statuses):
        return "the probe did not start in it; something in the command clears PYTHONPATH"
    if failure := next(iter(reading.all("failure", in_probe=True)), None):
        # The probe's own collectives fail like any other when a rank elsewhere has died.
        crashed = failures.from_exception(failure["error"], failure["traceback"]).verdict is Verdict.CRASHED
        if crashed and not failures.is_aftermath(failure["error"]):
            return f"autofit's probe failed in it ({failure['error']})"
        return ""
    if statuses and not any(statuses) and not reading.all("failure") and not reading.all("oom"):
        if reading.all("data"):
            return "its loop ended before the measurements did; give it at least 10 updates to run"
        return "it ended without training through Trainer or Accelerator"
    return ""


def _first_failure(reading: TrialEvents, stopped: Failure | None) -> Failure | None:
    """The earliest is the cause. Processes other than ranks may fail harmlessly, so they count only without ranks."""
    records = [record for record in reading.all("failure") if not failures.is_aftermath(record["error"])]
    records.sort(key=lambda record: record["time"])
    of_ranks = [record for record in records if process_of(record) in reading.ranks]
    for record in of_ranks or ([] if stopped or reading.ranks else records):
        failure = failures.from_exception(record["error"], record["traceback"])
        if not reading.all("oom") or failure.verdict.lacks_memory:
            return Failure(failure.verdict, failure.reason + reading.where(record), failure.detail)
    if oom := reading.last("oom"):
        who = f"rank {oom['rank']}{reading.on_node(oom)}"
        how = oom.get("how", "the script caught the error")
        return Failure(Verdict.DEVICE_OOM, f"{who} ran out of device memory, and {how}")
    return stopped


def _from_logs(reading: TrialEvents) -> Failure:
    """A task whose ranks saw their connections break is not where it began."""
    of_ranks = (record for record in reading.all("failure") if process_of(record) in reading.ranks)
    bystanders = {task_of(record) for record in of_ranks if failures.is_aftermath(record["error"])}
    ended = {task_of(record): record["time"] for record in reading.all("exit") if record["status"]}

    def innocence(log: Record) -> tuple[bool, bool, float]:
        return task_of(log) in bystanders, log["verdict"] == Verdict.CRASHED, ended.get(task_of(log), math.inf)

    log = min(reading.all("log"), key=innocence)
    own = [record["rank"] for record in reading.all("device") if task_of(record) == task_of(log)]
    rank = own[0] if len(set(own)) == 1 else log["blamed"]
    where = reading.where({**log, "rank": rank}) if len(reading.nodes) > 1 else ""
    return Failure(Verdict(log["verdict"]), log["reason"] + where, log["detail"])
