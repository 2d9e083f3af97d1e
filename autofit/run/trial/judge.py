"""From what was observed to a verdict on each candidate."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from autofit.core.problem import Problem
from autofit.core.trial import Fault, Memory, Outcome, Purpose, Request, Trial, Verdict
from autofit.core.units import MiB, size
from autofit.diagnose.failures import may_lack_memory
from autofit.guards.in_force import not_in_force, wrong_accumulation
from autofit.guards.same_training import trains_differently
from autofit.probe import events
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.observe import Observation

_CHECKS = ("load", "worst_batch", "optimizer_step", "eval", "save")


def fault(seen: TrialEvents, request: Request, problem: Problem, same_variant: bool) -> Fault | None:
    """What the guards find, while the launch runs."""
    launched = request.launched
    facts = seen.facts()
    settled = seen.knobs()
    if (
        launched.checkpointing != "off"
        and settled.get("checkpointing") == "off"
        and not any(event.stepped for event in seen.all(events.KnobsInForce))
    ):
        settled.pop("checkpointing", None)  # a model that calls torch's checkpoint shows it only in its backward pass
    return (
        not_in_force(launched, dataclasses.replace(facts, knobs=settled), problem)
        or trains_differently(launched, facts, problem, same_variant)
        or wrong_accumulation(launched, facts, problem)
    )


def judge(number: int, request: Request, observation: Observation, problem: Problem) -> Trial:
    seen = observation.seen
    outcomes = (_outcome(index, request, observation, problem) for index in range(len(request.candidates)))
    unchecked = _unchecked(observation, problem)
    return Trial(
        number=number,
        request=request,
        outcomes=tuple(outcome for outcome in outcomes if outcome),
        seconds=observation.seconds,
        facts=seen.facts(),
        gradient=None if observation.fault else seen.gradient(),
        loop=None if observation.fault else seen.loop(),
        checked=tuple(check for check in _CHECKS if check not in unchecked),
        unchecked=unchecked,
        error=observation.failure.detail if observation.failure else "",
        out_of_scope=observation.out_of_scope,
    )


def _only_eval_or_save_broke(observation: Observation, request: Request, problem: Problem) -> bool:
    """Evaluation and saving are called otherwise than the script calls them, which must not condemn its own engine."""
    failure = observation.failure
    if not (failure and failure.verdict.is_breakdown and observation.seen.is_past_steps):
        return False
    if failure.verdict is Verdict.DISK_FULL or observation.seen.all(events.Refused):
        return True
    if problem.facts.has_ended:  # under the job's own config it ran to its end
        return False
    return (request.launched.sharding, request.launched.offload) == (problem.given.sharding, problem.given.offload)


def _outcome(index: int, request: Request, observation: Observation, problem: Problem) -> Outcome | None:
    """None if the launch did not get far enough to tell."""
    seen = observation.seen
    candidate = request.candidates[index]
    is_sweep = request.purpose is Purpose.SWEEP
    is_done = bool(seen.of_setting(events.Fits, index))
    window = seen.knobs().get("accumulation")
    if is_sweep and candidate.accumulation == 1:  # the probe fills the rest of the window with what takes no memory
        window = 1
    fits = Outcome(
        candidate=candidate,
        verdict=Verdict.FITS,
        window=window if isinstance(window, int) else request.window,
        memory=seen.memory(index),
        speed=seen.speed(index, candidate.fetches if is_sweep else None),
    )

    def failed(verdict: Verdict, reason: str, phase: str) -> Outcome:
        return dataclasses.replace(fits, verdict=verdict, reason=reason, phase=phase)

    if observation.fault or observation.out_of_scope:
        if index:
            return None
        found = observation.fault or Fault(Verdict.CRASHED, observation.out_of_scope, ())
        outcome = failed(found.verdict, found.reason, "load")
        return dataclasses.replace(outcome, memory=None, speed=None, blame=found.blame)
    failure = observation.failure
    if failure and index == seen.current.setting and not _only_eval_or_save_broke(observation, request, problem):
        outcome = failed(failure.verdict, failure.reason, seen.phase)
        memory = fits.memory if is_done else None
        return dataclasses.replace(outcome, memory=memory, may_lack_memory=may_lack_memory(failure.reason))
    memory = fits.memory
    tightest = seen.tightest(index)
    if memory is None or tightest is None or (index and not seen.of_setting(events.Memory, index)):
        return None
    if memory.exceeds(problem.options.headroom):
        outcome = failed(Verdict.OVER_LIMIT, _over_limit(seen, tightest, memory, problem), tightest.phase)
        return dataclasses.replace(outcome, is_projected=bool(tightest.projected_bytes))
    task, host_bytes = seen.fullest_host()
    host_limit_bytes = seen.nodes[task].host_bytes
    if host_bytes > host_limit_bytes * (1 - problem.options.headroom):
        reason = f"it needs {size(host_bytes)} of the job's {size(host_limit_bytes)} of host memory{seen.where(task)}"
        return failed(Verdict.HOST_OOM, reason, "eval" if seen.all(events.HostProjection) else "step")
    if strain := _strain(seen, index, memory, problem):
        return failed(Verdict.TOO_TIGHT, strain, "step")
    saved = seen.saved
    if saved and saved.fault and candidate.sharding != problem.given.sharding:
        return dataclasses.replace(failed(Verdict.BAD_SAVE, saved.fault, "save"), blame=("sharding",))
    return fits if is_done and (fits.speed or not is_sweep) else None


def _over_limit(seen: TrialEvents, tightest: events.Memory, memory: Memory, problem: Problem) -> str:
    needs = f"it needs {size(memory.device_bytes)}"
    if tightest.projected_bytes:
        needs += " for the whole evaluation set (projected)"
    if len(seen.nodes) == 1:
        return f"{needs}, of {size(problem.budget_bytes)} with headroom"
    budget_bytes = (memory.capacity_bytes or 0) * (1 - problem.options.headroom)  # the nodes' GPUs may differ
    return f"{needs}, of {size(budget_bytes)} with headroom{seen.where(tightest.task, tightest.rank)}"


def _strain(seen: TrialEvents, index: int, memory: Memory, problem: Problem) -> str | None:
    for timing in seen.of_setting(events.Timing, index):
        # A cache that is held in is emptied as a matter of course, and the speed has that in it.
        if len(timing.steps) > 1 and not memory.cache_held and all(step.retries for step in timing.steps):
            return "the allocator had to empty its cache and retry in every step"
        step_bytes = steady_growth(timing.steps)
        if step_bytes and step_bytes * (problem.total_steps or 0) > problem.budget_bytes - memory.device_bytes:
            return f"memory grows by {size(step_bytes)} with each step, and would run out before the end"
    return None


def steady_growth(steps: Sequence[events.StepTiming]) -> float:
    """Bytes in each update. 0 unless it is steady: batches of different sizes make the figure go up and down."""
    growth = [
        (after.allocated_bytes - before.allocated_bytes) / max(after.position - before.position, 1)
        for before, after in itertools.pairwise(steps)
    ]
    return statistics.fmean(growth) if len(growth) > 1 and min(growth) >= max(max(growth) / 2, MiB) else 0.0


def _unchecked(observation: Observation, problem: Problem) -> dict[str, str]:
    """Why, for each check that was not made."""
    seen = observation.seen
    reasons = {}
    data = seen.last(events.Data)
    script = seen.last(events.Script)
    if script and script.has_other_data:
        reasons["worst_batch"] = "the script goes on to train on other data, which was not scanned"
    elif script and script.feeds_itself:
        reasons["worst_batch"] = "the script makes its own batches, so the worst is the largest that the trial saw"
    elif data and not data.whole:
        stretched = "stretched to the cutoff" if problem.given.cutoff else "used as it is, since no cutoff is known"
        rows = f"of {data.rows:,} rows" if data.rows else "rows of a stream"
        reasons["worst_batch"] = f"only {data.scanned:,} {rows} were scanned; the largest batch was {stretched}"
    training = seen.last(events.Training)
    if not (training and training.stepped):
        reasons["optimizer_step"] = "fp16 overflow made every update skip"
    elif script and script.thaws_weights:
        reasons["optimizer_step"] = "a callback unfreezes more weights in a later epoch, which will take more memory"
    for check, event in (("eval", seen.last(events.Evaluated)), ("save", seen.saved)):
        if observation.failure and (reason := _cut_off(check, event, seen, observation.failure.reason)):
            reasons[check] = reason
        elif event is None:
            reasons[check] = "the trial did not get that far"
        elif isinstance(event, events.Evaluated) and event.absent:
            reasons[check] = "the job does not evaluate"
        elif isinstance(event, events.Saved) and event.fault:
            reasons[check] = f"{event.fault}, as with the job's own settings"
        elif reason := event.unchecked or event.partial:
            reasons[check] = reason
    return reasons


def _cut_off(check: str, event: events.Evaluated | events.Saved | None, seen: TrialEvents, error: str) -> str | None:
    """How a failure has kept this check from being made, if it has."""
    if not seen.all(events.Ending):
        return f"it failed: {error}" if event is None and seen.phase == check else None
    if refused := seen.last(events.Refused):
        error = f"it tried to reach {', '.join(refused.servers)}, which a trial may not: {error}"
    if seen.phase == check and not refused:
        return f"it failed: {error}"
    if event is None or event.unchecked or seen.phase == check == "eval":
        return f"the script stopped before that was done: {error}"
    return f"the script stopped before its end: {error}" if check == "save" else None
