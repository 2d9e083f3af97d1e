"""What a result says of its confirmed config: what it costs, what was not checked, and what else is good to know."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from autofit.core.answer import Answer, Foregone
from autofit.core.candidate import Candidate
from autofit.core.problem import Gain, Problem
from autofit.core.result import Result, Status
from autofit.core.trial import Memory, NewShapes, Outcome, Purpose, Speed, Trial, outcomes_of
from autofit.core.units import duration, size
from autofit.engines import engine_of, master_bits
from autofit.engines.lightning import STRATEGY_LOOPS
from autofit.knobs import KNOBS, SPLIT, computes_otherwise, sequence_split, training_of
from autofit.knobs.base import Effect
from autofit.report import phrases

COMPARED_EARLIER = "they were compared with another config's only before the job changed"
_NOTABLE_GAP = 0.05  # between a sweep's memory and the confirmation's, as a share
_NOTABLE_SECONDS = 10.0  # that new shapes add to a whole training
_SHAPE_CURES = {
    "cudnn_attention": "; TORCH_CUDNN_SDPA_DEPRIORITIZED=1 keeps attention off cuDNN, which builds a plan for each",
    "cudnn_benchmark": "; so does turning off cudnn.benchmark, which tries every plan for each",
    "compile": "; so does torch.compile(dynamic=True)",
}


_FOREGONE = {
    Foregone.PACKING: ("packing the samples", "an update would have more of them, and there would be fewer updates"),
    Foregone.GROUPING: ("grouping the samples by length", "each update would have samples of like lengths"),
    Foregone.TF32: ("tf32", "products would keep 10 bits of each number's 23"),
}


def foregone(answer: Answer) -> list[str]:
    """Advice on what would be faster, and why autofit does not turn it on."""
    return [
        f"{_FOREGONE[lever][0]} would give {gain:.1f} times the speed (predicted), but {_FOREGONE[lever][1]}."
        for lever, gain in answer.foregone.items()
    ]


def cost(knob: str, confirmed: Trial, problem: Problem, split_matters: str | None) -> str:
    """Of a knob that changes the training."""
    value = confirmed.request.launched[knob]
    if harm := KNOBS[knob].harm:
        return harm.describe(value, problem.facts, confirmed.facts)
    cause = sequence_split.REWEIGHTING if knob == "sequence_split" else split_matters
    return f"{knob} {value} changes what is learned: {cause}"


def gain(predicted: Gain | None) -> str:
    if predicted is None:
        return "no gain"
    also = f", with {predicted.partner} freed too" if predicted.partner else ""
    if predicted.speedup:
        return f"{predicted.speedup:.2f} times the speed{also}"
    if predicted.saved_bytes is None:
        return "it could be lowered to make the job fit"
    enough = "enough" if predicted.is_enough else "not enough"
    return f"{size(predicted.saved_bytes)} less memory{also}, which is {enough} to fit"


def confirmed_again(changed: str) -> str:
    earlier = "How the job fares as given was measured before that; --retune searches anew"
    return f"the stored config was confirmed again. Changed: {changed}. {earlier}"


def unstored_variables(names: Sequence[str]) -> str:
    return f"the script reads {', '.join(names)} from its environment; set the same for run.sh"


def why_no_gradients(answer: Answer, problem: Problem, trials: Sequence[Trial]) -> str:
    """Why the winner's gradients were not held against another config's."""
    assert answer.confirmed
    winner = answer.confirmed.request.launched
    changed = winner.changes_from(problem.given)
    if answer.split_objection and "micro_batch" in changed:
        if answer.split_objection.is_shown:
            return "they depend on the micro-batch, which was allowed to change"
        return f"the split was allowed to change, and {answer.split_objection.cause}"
    if all(KNOBS[knob].effect is Effect.NONE and knob not in (*SPLIT, "checkpointing") for knob in changed):
        return "nothing that computes them was changed, so there is nothing to compare"
    if any(trial.loop and trial.loop.blank for trial in trials):
        return "the model gave only zeros and got no gradient, so there is nothing to compare"
    if not winner.has_update_of(problem.given):
        return "--global-batch makes another update than the job's own, so there is nothing to compare with"
    is_only_training = training_of(winner) != training_of(problem.given) and not computes_otherwise(
        winner, problem.given
    )
    if is_only_training or problem.ring_reweights(winner) or "ulysses_split" in changed:
        return "the training was allowed to change, so there is nothing to compare with"
    if not answer.confirmed.has_gradient:
        return "the first update is random even without dropout, or its gradient is zero or not finite"
    if sum(trial.has_gradient for trial in trials) > 1:
        return "no other layout that fits could be compared; it must start from the same weights"
    return "no other layout fits, so there is nothing to compare with"


def of_config(
    answer: Answer, problem: Problem, trials: Sequence[Trial], speed: Speed | None, updates: int | None
) -> Iterator[str]:
    confirmed = answer.confirmed
    assert confirmed
    outcome = confirmed.outcomes[0]
    yield from _of_training(confirmed, problem)
    yield from _gap_to_sweep(outcome, trials)
    if lost := answer.unconfirmed_gain:
        name = phrases.config(lost.candidate, outcome.candidate)
        yield f"{name} looked faster, but its confirmation showed no gain beyond the noise, so the job stays as it is"
    if confirmed.loop and confirmed.loop.stop and answer.own_stop and confirmed.loop.stop != answer.own_stop:
        ends = f"{confirmed.loop.stop:,} updates, not {answer.own_stop:,}"
        yield f"it makes {ends}, since the short batches at the end of an epoch fall otherwise under this split"
    if connections := confirmed.facts.open_connections:
        yield f"its own evaluation and saving ran in trials, where autofit could not stop {connections}"
    if answer.stopped_by:
        yield f"the search ended early, for a cause outside the config: {answer.stopped_by.reason}"
    if answer.ties:
        yield f"{answer.ties + 1} settings tied on speed; this one leaves the most memory free"
    if answer.may_fragment:
        yield "batches differ in size and little memory is spare: without allocator=expandable it may fragment"
    if outcome.memory and outcome.memory.cache_held:
        yield _of_cache(outcome.memory)
    if speed and speed.new_shapes:
        yield from _of_new_shapes(speed.new_shapes, (updates or 0) * outcome.window)
    if answer.not_worth_more:
        yield "the job is too short for another launch to pay; a --time-budget lets the search go on"
    if answer.unfinished:
        yield "the time budget ended the search early; a faster config may exist"


def _of_training(confirmed: Trial, problem: Problem) -> Iterator[str]:
    """Where it trains a little otherwise than the job, in ways that need no --allow."""
    candidate = confirmed.request.launched
    facts = confirmed.facts
    seen_bits = problem.facts.training.master_bits if problem.facts.training else None
    own_bits = seen_bits or master_bits(problem.given, problem)
    if facts.training and (bits := facts.training.master_bits) and bits > own_bits:
        yield f"{candidate.sharding} keeps {bits}-bit master weights, where the job's own have {own_bits}"
    has_new_engine = engine_of(candidate) is not engine_of(problem.given)
    if has_new_engine and facts.script and facts.script.loop in STRATEGY_LOOPS:
        yield f"under {engine_of(candidate).title}, Lightning's checkpoint is {engine_of(candidate).in_lightning}"
    has_new_split = candidate.micro_batch != problem.given.micro_batch
    is_uneven = facts.data is not None and len(facts.data.lengths) > 1
    if has_new_split and is_uneven and not (facts.trainer and facts.trainer.sums_tokens):
        yield "if the loss is a mean over each micro-batch, the new split weighs uneven samples a little differently"
    if has_new_split and confirmed.loop and confirmed.loop.random:
        yield "the job draws random numbers for its samples; the new split deals out other draws, as a new seed would"
    if candidate["padding"] == "rebalanced" != problem.given["padding"]:
        yield "an epoch's last update has only the samples that are left, where the job may repeat a few to fill it"
    own_batch = problem.topology.batch_of(problem.given)
    if problem.global_batch != own_batch:
        yield f"--global-batch replaces the job's own global batch of {own_batch}"


def _gap_to_sweep(confirmed: Outcome, trials: Sequence[Trial]) -> Iterator[str]:
    """Why the memory that a sweep printed for the same config differs from the result's."""
    swept = outcomes_of([trial for trial in trials if trial.request.purpose is Purpose.SWEEP])
    sweep = next((other for other in swept if other.memory and other.is_twin_of(confirmed)), None)
    if not (sweep and (before := sweep.memory) and (after := confirmed.memory)):
        return
    if math.isclose(before.device_bytes, after.device_bytes, rel_tol=_NOTABLE_GAP):
        return
    if after.peak_phase in ("eval", "save") and after.device_bytes > before.device_bytes:
        cause = f"its peak comes {phrases.PHASES[after.peak_phase]}, which a sweep leaves out"
    elif not math.isclose(before.step_bytes, after.step_bytes, rel_tol=_NOTABLE_GAP):
        cause = f"a step's tensors take {size(after.step_bytes)}, and took {size(before.step_bytes)} in the sweep"
        if sweep.window != confirmed.window:
            cause += f", which accumulated {sweep.window} micro-batches and not {confirmed.window}"
    elif sweep.candidate.allocator != confirmed.candidate.allocator:
        cause = "the tensors are the same, but it has the other allocator"
    else:
        cause = "the tensors are the same, but the allocator caches other blocks in a fresh process"
    yield f"the confirmation took {size(after.device_bytes)} and the sweep {size(before.device_bytes)}: {cause}"


def _of_cache(memory: Memory) -> str:
    grows = f"its tensors take {size(memory.allocated_bytes)}, but the allocator's cache will fill the card"
    if memory.cap:
        return f"{grows} unless it is capped; it was measured under the cap that run.sh sets"
    return (
        f"{grows}, and leave no headroom for NCCL or cuBLAS. The peak is what it needs under a cap, and "
        "evaluation and saving were tried without one. run.sh can set a cap only where torch takes one from "
        "PYTORCH_CUDA_ALLOC_CONF, the script leaves that variable alone, and all GPUs have one size"
    )


def _of_new_shapes(shapes: NewShapes, batches: int) -> Iterator[str]:
    """`batches` are those of one rank in the whole training, or 0 where that is not known."""
    count = min(shapes.count, batches or shapes.count)
    if shapes.never_repeat:
        yield "no timed step had only shapes that were met before, so the speed includes what a new shape costs"
    elif count * shapes.seconds >= _NOTABLE_SECONDS:
        yield (
            f"it will keep meeting new shapes of batch, at {shapes.seconds:.1f} s each (measured), which the speed "
            f"leaves out: up to {count:,} of them add {duration(count * shapes.seconds)} (projected); "
            f"padding to a multiple of 64 lowers that{_SHAPE_CURES.get(shapes.cause, '')}"
        )


def with_late_failure(result: Result, failed: Candidate, given: Candidate) -> Result:
    config = phrases.config(failed, given)
    note = f"a training ran out of memory with {config}, so only leaner configs were tried; --retune forgets that"
    if result.status is Status.VETTED:
        return dataclasses.replace(result, notes=[*result.notes, note])
    return dataclasses.replace(result, advice=[*result.advice, note])
