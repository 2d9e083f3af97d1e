"""Which configs are clearly leaner than one that passed its trials and then ran out of memory in the training.

Trials cannot repeat such a failure, so the cost model compares the two. It takes the failure for the activations'
doing: whatever filled the GPU beside the model's state is taken to shrink as they do.
"""

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.recovery import LateFailure
from autofit.core.trial import Outcome, Verdict
from autofit.knobs import KNOBS
from autofit.predict.prior import Prior

_HOST_SHARE = 0.9


def _is_on_device(failure: LateFailure, problem: Problem) -> bool:
    return failure.verdict is Verdict.DEVICE_OOM or not problem.on_cuda


def outcomes(problem: Problem) -> list[Outcome]:
    """For a failure outside the steps, the rules for a trial's failure hold."""
    return [
        Outcome(candidate=one.candidate, verdict=Verdict.DEVICE_OOM, phase=one.phase, reason="in the training")
        for one in problem.late_failures
        if _is_on_device(one, problem) and (one.phase == "eval" or (one.phase != "step" and not one.neighbour_bytes))
    ]


def has_failed_in_steps(problem: Problem) -> bool:
    return any(one.phase == "step" and _is_on_device(one, problem) for one in problem.late_failures)


def is_clearly_leaner(candidate: Candidate, failure: LateFailure, problem: Problem, prior: Prior) -> bool:
    failed = failure.candidate
    if not _is_on_device(failure, problem):
        return prior.host_bytes(candidate) < _HOST_SHARE * prior.host_bytes(failed)
    knobs = (knob for knob in KNOBS.values() if knob.name != "eval_batch")  # the search sets that one last
    if any(knob.domain.takes_more_memory(candidate[knob.name], failed[knob.name]) for knob in knobs):
        return False
    if failure.phase != "step" and not failure.neighbour_bytes:
        return True
    # Both are taken at the moment at which the failed config's activations are largest.
    pairs = zip(prior.moments(failed), prior.moments(candidate), strict=True)
    (failed_state, failed_activations), (state, activations) = max(pairs, key=lambda pair: pair[0][1])
    ratio = activations / failed_activations if failed_activations else 1.0
    device = problem.facts.device
    capacity = (device and device.capacity_bytes) or (problem.host_bytes or 0) / problem.topology.ranks_per_node
    room = capacity - (device.context_bytes if device else 0)
    if failure.neighbour_bytes:
        beside_neighbour = room - failure.neighbour_bytes - capacity * problem.options.headroom
        return state + activations <= min(beside_neighbour, failed_state + failure.share * failed_activations)
    filled = max(room - failed_state, failed_activations)
    stranded = failure.stranded_bytes if candidate.allocator != failed.allocator else 0
    return state + (filled + failure.lacking_bytes - stranded) * ratio <= failed_state + failure.share * filled
