"""Follows a trial on all its nodes until it is over, and says what ended it."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from autofit.core.trial import Fault, Verdict
from autofit.diagnose import failures
from autofit.diagnose.failures import Failure
from autofit.hardware.node import Node
from autofit.probe import events
from autofit.run.request import LaunchRequest
from autofit.run.runner import Runner
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.watchdog import Watchdog

_HELLO_SECONDS = 60.0
_AFTER_FAILURE_SECONDS = 2.0  # for the other ranks to tell theirs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Observation:
    """What a trial's launch reported, and why it ended if it did not pass."""

    seen: TrialEvents
    seconds: float
    failure: Failure | None = None
    fault: Fault | None = None  # what a guard found
    out_of_scope: str = ""


def observe(
    runner: Runner,
    request: LaunchRequest,
    nodes: Sequence[Node],
    guard: Callable[[TrialEvents], Fault | None],
    deadline: float | None = None,
) -> Observation:
    """`guard` sees the events several times a second, and ends the launch by finding a fault."""
    seen = TrialEvents(request.job.folder, nodes)
    watchdog = Watchdog()
    hello_deadline = time.monotonic() + _HELLO_SECONDS
    stopped: Failure | None = None
    fault = None
    launch = runner.start(request)
    try:
        while not (seen.finished or stopped or fault or _is_over(seen)):
            seen.add(runner.poll())
            fault = guard(seen)
            if not seen.all(events.Exit):
                stopped = watchdog.check(seen)
            if deadline and time.time() > deadline:
                stopped = Failure(Verdict.CUT_SHORT, "the time budget ended")
            if not seen.all(events.Hello) and time.monotonic() > hello_deadline:
                break
    except BaseException:
        launch.close()
        raise
    result = runner.stop()
    seen.add(result.last_events)

    observation = Observation(seen=seen, seconds=result.seconds)
    has_passed = seen.finished and not seen.all(events.OutOfMemory)
    if (has_passed or fault) and not seen.trains_apart:
        return dataclasses.replace(observation, fault=fault)
    if stopped and stopped.verdict is Verdict.CUT_SHORT and not seen.all(events.Hello):
        return dataclasses.replace(observation, failure=stopped)  # before the probe could start
    if reason := _out_of_scope(seen, result.exit_status):
        return dataclasses.replace(observation, out_of_scope=reason)
    return dataclasses.replace(observation, failure=_first_failure(seen, stopped) or _from_logs(seen))


def _is_over(seen: TrialEvents) -> bool:
    """The other ranks would wait for a failed one until their own timeout, which may be years."""
    exits = seen.all(events.Exit)
    ends = [*seen.failures_of_ranks(), *seen.all(events.OutOfMemory), *seen.all(events.Unsupported), *exits]
    has_waited = any(time.time() - event.time > _AFTER_FAILURE_SECONDS for event in ends)
    return has_waited or len(exits) == len(seen.nodes) or seen.trains_apart


def _out_of_scope(seen: TrialEvents, exit_status: int | None) -> str:
    if seen.trains_apart:
        return f"its {len(seen.nodes)} tasks do not train as one job; each needs the others' number and address"
    if unsupported := seen.last(events.Unsupported):
        return unsupported.reason
    if not seen.all(events.Hello) and not exit_status:
        return "the probe did not start in it; something in the command clears PYTHONPATH"
    if in_probe := [event for event in seen.all(events.Failure) if event.in_probe]:
        first = in_probe[0]
        crashed = failures.from_exception(first.error, first.traceback).verdict is Verdict.CRASHED
        # The probe's own collectives fail like any other when a rank elsewhere has died.
        if crashed and not failures.is_aftermath(first.error) and not seen.all(events.Ending):
            return f"autofit's probe failed in it ({first.error})"
    if exit_status != 0 or seen.last(events.Failure) or seen.last(events.OutOfMemory):
        return ""
    if seen.all(events.Ending):  # by os._exit, or by starting another program
        return ""
    if seen.all(events.Data):
        updates = 30 if seen.facts().feeds_itself else 10
        return f"its loop ended before the measurements did; give it at least {updates} updates to run"
    return "it ended without training a torch model in a loop"


def _first_failure(seen: TrialEvents, stopped: Failure | None) -> Failure | None:
    """The earliest is the cause. Processes other than ranks may fail harmlessly, so they count only without ranks."""
    raised = seen.failures_of_ranks() if stopped or seen.ranks else seen.all(events.Failure)
    oom = seen.last(events.OutOfMemory)
    for event in sorted(raised, key=lambda event: event.time):
        if failures.is_aftermath(event.error):
            continue
        failure = failures.from_exception(event.error, event.traceback)
        if not oom or failure.verdict.lacks_memory:
            return dataclasses.replace(failure, reason=failure.reason + seen.where(event.task, event.rank))
    if oom:
        who = f"rank {oom.rank}{seen.on_node(oom.task)}"
        return Failure(Verdict.DEVICE_OOM, f"{who} ran out of device memory, and {oom.how}")
    return stopped


def _from_logs(seen: TrialEvents) -> Failure:
    """A task whose ranks saw their connections break is not where it began."""
    bystanders = {event.task for event in seen.failures_of_ranks() if failures.is_aftermath(event.error)}
    failed_at = {event.task: event.time for event in seen.all(events.Exit) if event.status}

    def innocence(log: events.Log) -> tuple[bool, bool, float]:
        return log.task in bystanders, log.verdict == Verdict.CRASHED, failed_at.get(log.task, math.inf)

    log = min(seen.all(events.Log), key=innocence)
    ranks = {device.rank for device in seen.all(events.Device) if device.task == log.task}
    rank = ranks.pop() if len(ranks) == 1 else log.blamed
    where = seen.where(log.task, rank) if len(seen.nodes) > 1 else ""
    return Failure(Verdict(log.verdict), log.reason + where, log.detail)
