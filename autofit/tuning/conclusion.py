"""From the search's answer to the Result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from autofit.core.answer import Answer
from autofit.core.problem import Problem
from autofit.core.result import CHECKS, Proposal, Result, Status
from autofit.core.trial import Outcome, Trial, Verdict
from autofit.diagnose.failures import may_lack_memory
from autofit.knobs import training_of
from autofit.report import words
from autofit.search import freed_knobs, numerics_check
from autofit.tuning import cache_cap, costs, no_fit


def _common(problem: Problem, trials: Sequence[Trial]) -> dict[str, Any]:
    return {
        "global_batch": problem.global_batch if problem.facts.device else None,
        "world_size": problem.topology.ranks if problem.facts.device else None,
        "device": problem.facts.device.device if problem.facts.device else None,
        "as_given": next(iter(trials[0].outcomes), None),
        "launches": len(trials),
        "tuning_seconds": round(sum(trial.seconds for trial in trials), 1),
        "facts": problem.facts,
    }


def without_search(problem: Problem, own: Trial) -> Result | None:
    """The result, if the job as given has already settled it."""
    common, outcome = _common(problem, [own]), next(iter(own.outcomes), None)
    if own.out_of_scope or outcome is None:
        reason = own.out_of_scope or "its trial ended without a measurement"
        common["as_given"] = None
        return Result(status=Status.UNVETTED, reason=reason, **common)
    if outcome.verdict is Verdict.CUT_SHORT:
        return Result(status=Status.OUT_OF_TIME, reason=_NO_TIME, advice=[_MORE_TIME], **common)
    if outcome.verdict is Verdict.OUTSIDE_FAULT:
        return _stopped(outcome, own, common)
    if outcome.verdict.lacks_memory and own.facts.device is None and outcome.phase == "step":
        return Result(status=Status.UNVETTED, reason=_OTHER_LOOP, advice=[_BY_HAND], **common)
    if outcome.verdict.is_breakdown:
        step = _NO_ENGINE if may_lack_memory(outcome.reason) else _NOT_MEMORY
        advice = [f"{step}; the log is trials/{own.number}/log.txt."]
        return Result(status=Status.JOB_FAILED, reason=words.verdict(outcome), error=own.error, advice=advice, **common)
    return None


def _stopped(fault: Outcome, last: Trial, common: dict[str, Any]) -> Result:
    reason = f"two launches in a row failed for a cause outside the config: {fault.reason}"
    advice = [f"mend that and run the same command again; the log is trials/{last.number}/log.txt."]
    return Result(status=Status.UNVETTED, reason=reason, error=last.error, advice=advice, **common)


_OTHER_LOOP = (
    "it runs out of memory in a step of its own loop, without Trainer or Accelerator, so no other config could be tried"
)
_NOT_MEMORY = "this is not about memory. Mend it and run the same command again"
_NO_ENGINE = "try a smaller micro-batch, and if that fails too, look for a second cuDNN on the library path"
_BY_HAND = "lower its batch size and raise its accumulation by the same factor."
_NO_TIME = "the time budget ended before any config was confirmed"
_MORE_TIME = "run the same command again to go on from the finished trials, or raise --time-budget."


def conclude(answer: Answer, problem: Problem, trials: Sequence[Trial]) -> Result:
    common = {**_common(problem, trials), "notable_left_out": list(map(str, answer.notable))}
    common["left_out"] = {str(what): reason for what, reason in answer.left_out.items()}
    if answer.confirmed:
        common |= {"loop": answer.confirmed.loop, "variant": answer.confirmed.variant}
    winner = answer.confirmed.request.launched if answer.confirmed and answer.permitted else None
    common["fixed_in_code"] = [
        dataclasses.replace(fixed, gain=freed_knobs.expected(fixed.knob, winner, problem, trials, answer.split_held))
        for fixed in problem.constraints.in_code
    ]
    if answer.confirmed is None and answer.unfinished:
        return Result(status=Status.OUT_OF_TIME, reason=_NO_TIME, advice=[_MORE_TIME], **common)
    if answer.confirmed is None and answer.stopped_by:
        return _stopped(answer.stopped_by, trials[-1], common)
    if answer.confirmed is None and (reason := no_fit.why_unmeasured(problem, trials)):
        return Result(status=Status.UNVETTED, reason=reason, error=trials[-1].error, **common)
    steered = problem.options.pins or problem.options.global_batch
    if not (answer.confirmed and answer.permitted) and trials[0].outcomes[0].verdict is Verdict.FITS and not steered:
        return Result(status=Status.UNVETTED, reason=f"it fits as given, but {no_fit.last_straw(trials)}", **common)
    advice, reason = list(no_fit.advice(problem, trials)), no_fit.last_straw(trials)
    if not (answer.confirmed and answer.permitted):
        helpful = (
            str(name) for name in answer.left_out if name in answer.notable or no_fit.may_help(str(name), problem)
        )
        common["notable_left_out"] = list(helpful)
    if answer.split_objection and answer.split_held and problem.given.micro_batch > 1:
        fitted = (o.candidate for trial in trials for o in trial.outcomes if o.verdict is Verdict.FITS)
        if any(candidate.micro_batch < problem.given.micro_batch for candidate in fitted):
            does = "changes" if answer.split_objection.is_shown else "may change"
            reason = f"a smaller micro-batch does, but it {does} the training: {answer.split_objection.cause}"
        advice.insert(0, "--allow micro_batch lets the search use a smaller micro-batch all the same.")
    if answer.confirmed is None:
        return Result(status=Status.NOTHING_FITS, reason=reason, advice=advice, **common)
    vetted = _vetted(answer, answer.confirmed, problem, trials)
    if "accumulation" in problem.constraints.fixed:  # only now may it have been seen
        common["global_batch"] = (
            vetted["knobs"]["micro_batch"] * vetted["knobs"]["accumulation"] * problem.topology.ranks
        )
    if answer.permitted:
        return Result(status=Status.VETTED, **vetted, **common)
    needed = [knob for knob in vetted["changes_training"] if not problem.options.permits(knob)]
    accept = [word for knob in needed for word in ("--pin", f"{knob}={vetted['knobs'][knob]}")]
    return Result(
        status=Status.NOTHING_FITS,
        reason="the config below does, but it changes the training",
        proposals=[Proposal(**vetted, accept=accept)],
        advice=advice,
        **common,
    )


def confirmed_again(stored: Result, answer: Answer, problem: Problem, trials: Sequence[Trial], changed: str) -> Result:
    """The stored result with today's measurements."""
    assert answer.confirmed and stored.as_given
    vetted = _vetted(answer, answer.confirmed, problem, trials)
    vetted.update(changes_training=stored.changes_training, costs=stored.costs)
    if not answer.gradients_agree:
        earlier = "they were compared with another config's only before the job changed"
        vetted["unchecked"]["gradients"] = stored.unchecked.get("gradients", earlier)
    vetted["notes"].append(
        f"the stored config was confirmed again. Changed: {changed}. "
        "How the job fares as given was measured before that; --retune searches anew"
    )
    return dataclasses.replace(
        stored,
        **vetted,
        as_given=dataclasses.replace(stored.as_given, candidate=problem.given),
        launches=len(trials),
        tuning_seconds=round(sum(trial.seconds for trial in trials), 1),
        facts=problem.facts.without_lengths(),
        loop=answer.confirmed.loop,
        variant=answer.confirmed.variant,
        too_short_at=None,
    )


def _vetted(answer: Answer, confirmed: Trial, problem: Problem, trials: Sequence[Trial]) -> dict[str, Any]:
    outcome = confirmed.outcomes[0]
    memory, candidate = outcome.memory, outcome.candidate.replace(accumulation=outcome.window)
    earlier = (o.speed for trial in trials for o in trial.outcomes if o.candidate == candidate and o.speed)
    speed = outcome.speed or next(earlier, None)
    steps = problem.total_steps or (confirmed.loop.stop if confirmed.loop else None)
    assert memory
    unchecked = dict(confirmed.unchecked)
    if not answer.gradients_agree:
        unchecked["gradients"] = _why_no_gradients(answer, confirmed, problem, trials)
    notes = [*costs.notes(confirmed, problem), *costs.measurement_notes(answer, confirmed, trials)]
    if answer.ties:
        notes.append(f"{answer.ties + 1} settings tied on speed; this one leaves the most memory free")
    if answer.may_fragment:
        notes.append("batches differ in size and little memory is spare: without allocator=expandable it may fragment")
    notes += [*cache_cap.notes(confirmed), *costs.new_shape_notes(speed, candidate, steps)]
    if answer.not_worth_more:
        notes.append("the job is too short for another launch to pay; a --time-budget lets the search go on")
    if answer.unfinished:
        notes.append("the time budget ended the search early; a faster config may exist")
    return {
        "knobs": dict(candidate),
        "samples_per_second": speed and speed.samples_per_second,
        "tokens_per_second": speed and speed.tokens_per_second,
        "speed_uncertainty": speed and speed.uncertainty,
        "speedup": answer.speedup,
        "projected_training_seconds": steps and speed and steps * problem.global_batch / speed.samples_per_second,
        "peak_device_bytes": memory.device_bytes,
        "peak_host_bytes": memory.host_bytes,
        "device_capacity_bytes": memory.capacity_bytes,
        "memory_fraction": cache_cap.share_of_card(confirmed, problem),
        "changes_training": costs.changes_training(candidate, problem, answer.split_matters),
        "costs": list(costs.costs(confirmed, problem, answer.split_matters)),
        "checked": [check for check in CHECKS if check not in unchecked],
        "unchecked": unchecked,
        "notes": notes,
        "confirmed_in_trial": confirmed.number,
    }


def _why_no_gradients(answer: Answer, confirmed: Trial, problem: Problem, trials: Sequence[Trial]) -> str:
    given, winner = problem.given, confirmed.request.launched
    if answer.split_objection and winner.micro_batch != given.micro_batch:
        if answer.split_objection.is_shown:
            return "they depend on the micro-batch, which was allowed to change"
        return f"the split was allowed to change, and {answer.split_objection.cause}"
    if winner.replace(allocator=given.allocator, eval_batch=given.eval_batch) == given:
        return "nothing that computes them was changed, so there is nothing to compare"
    if any(trial.loop and trial.loop.blank for trial in trials):
        return "the model gave only zeros and got no gradient, so there is nothing to compare"
    if winner.samples_per_rank != given.samples_per_rank:
        return "--global-batch makes another update than the job's own, so there is nothing to compare with"
    if training_of(winner) != training_of(given) and not numerics_check.applies(winner, given):
        return "the training was allowed to change, so there is nothing to compare with"
    if not numerics_check.has_gradient(confirmed):
        return "the first update is random even without dropout, or its gradient is zero or not finite"
    if any(numerics_check.has_gradient(trial) for trial in trials if trial is not confirmed):
        return "no other layout that fits could be compared; it must start from the same weights"
    return "no other layout fits, so there is nothing to compare with"
