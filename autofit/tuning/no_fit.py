"""For a search without an answer: whether it shows that nothing fits, and what would help."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autofit.core.problem import Problem
from autofit.core.trial import Trial, Verdict
from autofit.core.units import size
from autofit.knobs import KNOBS
from autofit.predict.prior import Prior
from autofit.report import words

_ANY_DEVICE = ("micro_batch", "accumulation", "checkpointing", "cutoff")


def may_help(left_out: str, problem: Problem) -> bool:
    """Whether the user could bring it in, by a setting or a package. No advice mends a lack of GPUs."""
    knob, _, value = left_out.partition("=")
    package = KNOBS[knob].packages.get(value) if knob in KNOBS else None
    is_missing = problem.on_cuda and package is not None and package not in problem.packages
    return is_missing or problem.resumed is not None or (knob in problem.constraints.fixed and knob in _ANY_DEVICE)


def why_unmeasured(problem: Problem, trials: Sequence[Trial]) -> str | None:
    """Why the search's lack of an answer does not show that nothing fits."""
    if trials[0].outcomes[0].verdict is Verdict.FITS:
        return None
    if out_of_scope := next((trial.out_of_scope for trial in trials if trial.out_of_scope), None):
        return out_of_scope
    if problem.facts.device is None:
        return "it runs out of memory before it makes a Trainer or an Accelerator, whatever its settings"
    outcomes = [outcome for trial in trials for outcome in trial.outcomes]
    lacking = [outcome for outcome in outcomes if outcome.verdict.lacks_memory]
    for broken in (outcome for outcome in reversed(outcomes) if outcome.verdict.is_breakdown):
        size, recomputes = broken.candidate.micro_batch, broken.candidate.checkpointing != "off"
        as_lean = (o for o in lacking if o.phase != "step" or o.candidate.micro_batch <= size)
        if not any(o.phase != "step" or o.candidate.checkpointing != "off" or not recomputes for o in as_lean):
            return f"{words.split(broken.candidate)} may fit, but it failed for another cause: {broken.reason}"
    return None


def last_straw(trials: Sequence[Trial]) -> str:
    failures = [outcome for trial in trials for outcome in trial.outcomes if outcome.verdict is not Verdict.FITS]
    if not failures:
        return "the pins or the checkpoints leave no other candidate to try"
    if len(trials) == 1:
        model = trials[0].facts.model
        no_room = f", or has no room for its {model.parameters:,} weights and their optimizer state" if model else ""
        return f"the job's own config does not, and every other is left out{no_room}"
    last = failures[-1]
    return f"the last config that was tried is {words.split(last.candidate)} ({words.verdict(last)})"


def advice(problem: Problem, trials: Sequence[Trial]) -> Iterator[str]:
    model, options = problem.facts.model, problem.options
    failures = [o for trial in trials for o in trial.outcomes if o.verdict.lacks_memory]
    if any(outcome.phase == "eval" and "projected" in outcome.reason for outcome in failures):
        yield "evaluation keeps every prediction; set eval_accumulation_steps or preprocess_logits_for_metrics."
    if options.pins:
        yield "a --pin narrows the search; without it, more can be tried."
    if not (model and failures):
        return
    prior = Prior(problem)
    floor = prior.unsharded_bytes()
    if not model.adapters and model.trainable > model.parameters / 2:
        yield f"LoRA would drop most of the {size(floor)} (predicted) that weights, gradients and optimizer state take."
    if problem.on_cuda:
        yield "more GPUs would shard the weights and optimizer state further; larger ones also hold more activations."
    if problem.on_cuda and problem.host_bytes:
        offloaded = prior.offloaded_bytes()
        if offloaded > problem.host_bytes:
            has = size(problem.host_bytes)
            yield f"offload needs about {size(offloaded)} (predicted) of host memory, and the job has {has}."
    if (buckets := problem.constraints.bucket_elements * problem.facts.compute_bits // 8) > 0.02 * problem.budget_bytes:
        yield f"the buckets in the DeepSpeed config take {size(buckets)} (predicted); lower reduce_bucket_size."
    if options.memory_limit_bytes:
        yield f"--memory-limit holds each device to {size(options.memory_limit_bytes)}."
