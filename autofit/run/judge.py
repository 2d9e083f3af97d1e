"""From what was observed to a verdict on each candidate."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from typing import Any

from autofit.core.problem import Problem
from autofit.core.trial import Fault, Outcome, Purpose, Request, Trial, Verdict
from autofit.core.units import MiB, size
from autofit.guards.in_force import not_in_force, wrong_accumulation
from autofit.guards.same_training import trains_differently
from autofit.run.runner import Observation
from autofit.run.trial_events import TrialEvents


def fault(reading: TrialEvents, request: Request, problem: Problem, same_variant: bool) -> Fault | None:
    launched, seen = request.launched, reading.facts()
    return (
        not_in_force(launched, dataclasses.replace(seen, knobs=_settled(reading, launched.checkpointing)), problem)
        or trains_differently(launched, seen, problem, same_variant)
        or wrong_accumulation(launched, seen, problem)
    )


def _settled(reading: TrialEvents, checkpointing: str) -> dict[str, Any]:
    """A model that calls torch's checkpoint itself shows that only in its first backward pass."""
    knobs = reading.knobs()
    if checkpointing == "on" and not reading.all("live", stepped=True):
        knobs.pop("checkpointing", None)
    return knobs


def judge(number: int, request: Request, observation: Observation, problem: Problem) -> Trial:
    reading = observation.reading
    verdicts = (_outcome(index, request, observation, problem) for index in range(len(request.candidates)))
    outcomes = tuple(outcome for outcome in verdicts if outcome)
    checked, unchecked = _checks(observation, problem)
    return Trial(
        number=number,
        request=request,
        outcomes=outcomes,
        seconds=observation.seconds,
        facts=reading.facts(),
        gradient=None if observation.fault else reading.gradient(),
        loop=None if observation.fault else reading.loop(),
        checked=checked,
        unchecked=unchecked,
        error=observation.failure.detail if observation.failure else "",
        out_of_scope=observation.out_of_scope,
    )


def _only_rehearsal_broke(observation: Observation, request: Request, problem: Problem) -> bool:
    """Evaluation and saving are called otherwise than the script calls them, which must not condemn its own engine."""
    failure, reading = observation.failure, observation.reading
    if not (failure and failure.verdict.is_breakdown and reading.phase in ("eval", "save") and reading.all("fits")):
        return False
    own = (request.launched.sharding, request.launched.offload) == (problem.given.sharding, problem.given.offload)
    return own or failure.verdict is Verdict.DISK_FULL


def _outcome(index: int, request: Request, observation: Observation, problem: Problem) -> Outcome | None:
    reading, failure, candidate = observation.reading, observation.failure, request.candidates[index]
    window = reading.knobs().get("accumulation")
    base = Outcome(
        candidate=candidate,
        verdict=Verdict.FITS,
        window=window if isinstance(window, int) else request.window,
        memory=reading.memory(index),
        speed=reading.speed(index, candidate.accumulation if request.purpose is Purpose.SWEEP else None),
    )

    def failed(verdict: Verdict, reason: str, phase: str, **more: Any) -> Outcome:
        return dataclasses.replace(base, verdict=verdict, reason=reason, phase=phase, **more)

    if observation.fault or observation.out_of_scope:
        found = observation.fault or Fault(Verdict.CRASHED, observation.out_of_scope, ())
        return (
            None if index else failed(found.verdict, found.reason, "load", blame=found.blame, memory=None, speed=None)
        )
    if failure and index == reading.setting and not _only_rehearsal_broke(observation, request, problem):
        return failed(
            failure.verdict,
            failure.reason,
            reading.phase,
            memory=base.memory if reading.all("fits", setting=index) else None,
        )
    memory, tightest = base.memory, reading.tightest(index)
    if memory is None or tightest is None or (index and not reading.all("memory", setting=index)):
        return None
    if memory.exceeds(problem.options.headroom):
        projected = " for the whole evaluation set (projected)" if tightest["projected_bytes"] else ""
        room = f"{size(problem.budget_bytes)} with headroom"
        if len(reading.nodes) > 1:  # they may differ
            budget = (memory.capacity_bytes or 0) * (1 - problem.options.headroom)
            room = f"{size(budget)} with headroom{reading.where(tightest)}"
        return failed(
            Verdict.OVER_LIMIT, f"it needs {size(memory.device_bytes)}{projected}, of {room}", tightest["phase"]
        )
    node = reading.fullest_host()[0]
    if node and memory.host_bytes > node.host_bytes * (1 - problem.options.headroom):
        reason = f"it needs {size(memory.host_bytes)} of the job's {size(node.host_bytes)} of host memory"
        reason += f" (on {node.name})" * (len(reading.nodes) > 1)
        return failed(Verdict.HOST_OOM, reason, "eval" if reading.all("host_projection") else "step")
    if strain := _strain(reading, index, problem.budget_bytes - memory.device_bytes, problem):
        return failed(Verdict.TOO_TIGHT, strain, "step")
    if (bad := reading.last("save").get("fault")) and candidate.sharding != problem.given.sharding:
        return failed(Verdict.BAD_SAVE, bad, "save", blame=("sharding",))
    if request.purpose is Purpose.SWEEP and base.speed is None:
        return None
    return base if reading.all("fits", setting=index) else None


def _strain(reading: TrialEvents, index: int, room_bytes: float, problem: Problem) -> str | None:
    # A cache that is held in is emptied as a matter of course, and the speed has that in it.
    held = reading.all("memory", setting=index, cache_held=True)
    for block in reading.all("timing", setting=index):
        steps = block["steps"]
        if len(steps) > 1 and not held and all(step["retries"] for step in steps):
            return "the allocator had to empty its cache and retry in every step"
        growth = [b["allocated_bytes"] - a["allocated_bytes"] for a, b in itertools.pairwise(steps)]
        # Steady growth: batches of different sizes make the figure go up and down.
        steady = len(growth) > 1 and min(growth) >= max(max(growth) / 2, MiB)
        if steady and statistics.fmean(growth) * (problem.total_steps or 0) > room_bytes:
            return f"memory grows by {size(statistics.fmean(growth))} with each step, and would run out before the end"
    return None


def _checks(observation: Observation, problem: Problem) -> tuple[tuple[str, ...], dict[str, str]]:
    reading, unchecked = observation.reading, {}
    data = reading.last("data")
    if data and not data["whole"]:
        stretched = "stretched to the cutoff" if problem.given.cutoff else "used as it is, since no cutoff is known"
        rows = f"of {data['rows']:,} rows" if data["rows"] else "rows of a stream"
        unchecked["worst_batch"] = f"only {data['scanned']:,} {rows} were scanned; the largest batch was {stretched}"
    if not reading.last("training").get("stepped"):
        unchecked["optimizer_step"] = "fp16 overflow made every update skip"
    for check in ("eval", "save"):
        record = reading.last(check)
        if record.get("absent"):
            unchecked[check] = "the job does not evaluate"
        elif record.get("fault"):
            unchecked[check] = f"{record['fault']}, as with the job's own settings"
        elif reason := record.get("unchecked") or record.get("partial"):
            unchecked[check] = reason
        elif not record:
            broke = observation.failure and reading.phase == check and f"it failed: {observation.failure.reason}"
            unchecked[check] = broke or "the trial did not get that far"
    done = ("load", "worst_batch", "optimizer_step", "eval", "save")
    return tuple(check for check in done if check not in unchecked), unchecked
