"""What one failure says about other candidates. It rules out only what is sure to fail too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Trial, Verdict
from autofit.engines import value_of
from autofit.knobs import KNOBS
from autofit.search.space import searched_knobs

# Under one engine, these are known to leave the host's memory about as it is. Any other knob may change it.
_DEVICE_ONLY = ("sharding", "attention", "fused_loss", "allocator")


def is_no_leaner(candidate: Candidate, other: Candidate, knobs: Iterable[str]) -> bool:
    """Whether, in each of these knobs, it has the other's value or one that is known to take more device memory."""
    changed = (knob for knob in knobs if candidate[knob] != other[knob])
    return all(KNOBS[knob].domain.takes_more_memory(candidate[knob], other[knob]) for knob in changed)


def lacks_device_memory_too(candidate: Candidate, failure: Outcome) -> bool:
    failed = failure.candidate
    if failure.phase == "save" and candidate.optimizer != failed.optimizer:
        return False
    if failure.phase in ("load", "save"):
        return is_no_leaner(candidate, failed, (knob.name for knob in KNOBS.values() if knob.cost.acts_at_load))
    if candidate.accumulation == 1 < failure.window:
        return False  # without accumulation, no gradients are alive during the forward pass
    return is_no_leaner(candidate, failed, ["micro_batch", *searched_knobs()])


def lacks_host_memory_too(candidate: Candidate, failure: Outcome, problem: Problem) -> bool:
    failed = failure.candidate
    known = (*_DEVICE_ONLY, "offload", "checkpointing", "cutoff")
    others = ["engine", *(knob for knob in searched_knobs() if knob not in known)]
    if any(value_of(candidate, knob) != value_of(failed, knob) for knob in others):
        return False
    if not is_no_leaner(failed, candidate, ["offload"]):  # what is leaner on the device is heavier on the host
        return False
    if failure.phase != "step" or (failed.offload != "none" and failed.checkpointing != "offload"):
        return True  # the activations were not the cause
    keeps_all_on_host = not problem.on_cuda and candidate.checkpointing == "off"
    keeps_as_much = keeps_all_on_host or candidate.checkpointing == failed.checkpointing
    return keeps_as_much and is_no_leaner(candidate, failed, ["micro_batch", "cutoff"])


def shares_the_blame(candidate: Candidate, failure: Outcome, given: Candidate) -> bool:
    """Whether it has the values that a guard has blamed."""
    first = failure.blame[0]
    if first in KNOBS and KNOBS[first].is_blamed_whole:
        return candidate[first] != given[first]
    if all(candidate[knob] == given[knob] for knob in searched_knobs()):
        return False  # the job's own settings train as the job does, by definition
    return all(value_of(candidate, knob) == value_of(failure.candidate, knob) for knob in failure.blame)


def is_shortened(trial: Trial) -> bool:
    """Whether it ran with less accumulation than its candidate has, as a sweep does to save time."""
    return trial.request.window != trial.request.candidates[0].accumulation


def outside_fault(trials: Sequence[Trial]) -> Outcome | None:
    """The failure that ended the last trial, if it was the machine's or the launcher's. Its config is tried again."""
    launched = trials[-1].request.launched
    # The first trial ran from the job's own files, and not from written ones.
    fitted = (o.candidate for trial in trials[1:-1] for o in trial.outcomes if o.verdict is Verdict.FITS)
    has_loaded = any(candidate.replace(accumulation=launched.accumulation) == launched for candidate in fitted)
    should_load = has_loaded and not is_shortened(trials[-1])  # a script may refuse a shortened update
    for outcome in trials[-1].outcomes:
        breaks_in_load = outcome.verdict.is_breakdown and outcome.phase == "load"
        if outcome.verdict is Verdict.OUTSIDE_FAULT or (should_load and breaks_in_load):
            return outcome
    return None
