"""Whether a launch runs with the values that its files ask for."""

from autofit.core.candidate import Candidate
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.trial import Fault, Verdict
from autofit.engines import engine_of

_SPECIAL_TOKENS = 8  # that a tokenizer may add after it has cut a sample


def not_in_force(launched: Candidate, seen: Facts, problem: Problem) -> Fault | None:
    """Judges what the launch has reported so far."""
    own, device = problem.facts.device, seen.device
    if own and device and (device.world_size, device.device) != (own.world_size, own.device):
        reason = f"it ran on {device.world_size} {device.device} ranks, not {own.world_size} on {own.device}"
        return Fault(Verdict.NOT_APPLIED, reason, ("engine",))
    for knob, value in seen.knobs.items():
        wanted = launched[knob]
        if value == wanted or knob == "accumulation":
            continue
        if knob == "eval_batch" and knob in problem.constraints.fixed:  # it may follow the micro-batch
            continue
        is_unchanged = wanted == problem.given[knob]
        # What the job as given never got far enough to show was only assumed.
        if is_unchanged and knob not in problem.facts.knobs and knob != "sharding":
            continue
        blame = ("engine", "offload") if knob == "offload" else (knob,)
        if is_unchanged and engine_of(launched) is not engine_of(problem.given):
            blame = ("engine",)
        return Fault(Verdict.NOT_APPLIED, f"{knob} was set to {wanted}, but {value} was in force", blame)
    return _ignored_cutoff(launched, seen, problem)


def _ignored_cutoff(launched: Candidate, seen: Facts, problem: Problem) -> Fault | None:
    if not (seen.data and launched.cutoff) or launched.cutoff == problem.given.cutoff:
        return None
    # A pair of answers is cut as a whole, or each answer is.
    most_tokens = launched.cutoff * max(1, seen.data.sequences) + _SPECIAL_TOKENS
    own_longest = problem.facts.data.longest if problem.facts.data else None
    if seen.data.longest > most_tokens or launched.cutoff < seen.data.longest == own_longest:
        reason = f"cutoff was set to {launched.cutoff}, but a sample of {seen.data.longest} tokens came through"
        return Fault(Verdict.NOT_APPLIED, reason, ("cutoff",))
    return None


def wrong_accumulation(launched: Candidate, seen: Facts, problem: Problem) -> Fault | None:
    counted = seen.knobs.get("accumulation")
    own_is_unknown = "accumulation" in problem.constraints.fixed and "accumulation" not in problem.facts.knobs
    if counted in (None, launched.accumulation) or own_is_unknown:
        return None
    engine = engine_of(launched)
    if engine.accumulates_itself and engine is not engine_of(problem.given):
        reason = f"under {engine.title} an update took {counted} micro-batches, not {launched.accumulation}"
        if problem.facts.trainer is None and problem.facts.accelerator_accumulation == 1 < problem.given.accumulation:
            reason = f"the loop accumulates by hand, so {reason}"
        return Fault(Verdict.TRAINS_DIFFERENTLY, reason, ("engine",))
    reason = f"accumulation was set to {launched.accumulation}, but {counted} was in force"
    return Fault(Verdict.NOT_APPLIED, reason, ("accumulation",))
