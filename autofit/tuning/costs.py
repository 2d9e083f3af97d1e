"""What a change to the training costs, and what else the user should know of a config."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from autofit.core.answer import Answer
from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Purpose, Speed, Trial
from autofit.core.units import duration, size
from autofit.engines import master_bits
from autofit.knobs import KNOBS
from autofit.report import words

_NOTABLE_GAP = 0.05
_NOT_SWEPT = {"eval": "in evaluation", "save": "while saving"}
_NOTABLE_SECONDS = 10.0  # that new shapes add to a whole training
_SHAPE_CURES = {
    "cudnn_attention": "TORCH_CUDNN_SDPA_DEPRIORITIZED=1 keeps attention off cuDNN, which builds a plan for each",
    "cudnn_benchmark": "so does turning off cudnn.benchmark, which tries every plan for each",
    "compile": "so does torch.compile(dynamic=True)",
}


def changes_training(candidate: Candidate, problem: Problem, split_matters: str | None) -> list[str]:
    changed = candidate.changes_from(problem.given)
    knobs = [knob for knob in changed if KNOBS[knob].changes_training]
    return knobs + ["micro_batch"] * bool(split_matters and "micro_batch" in changed)


def costs(confirmed: Trial, problem: Problem, split_matters: str | None) -> Iterator[str]:
    candidate = confirmed.request.launched
    for knob in changes_training(candidate, problem, split_matters):
        if harm := KNOBS[knob].harm:
            yield harm.describe(candidate[knob], problem.facts, confirmed.facts)
        else:
            yield f"micro_batch {candidate.micro_batch} changes what is learned: {split_matters}"


def notes(confirmed: Trial, problem: Problem) -> Iterator[str]:
    candidate, given, facts = confirmed.request.launched, problem.given, confirmed.facts
    own_bits = (problem.facts.training and problem.facts.training.master_bits) or master_bits(given, problem)
    if facts.training and facts.training.master_bits and facts.training.master_bits > own_bits:
        bits = facts.training.master_bits
        yield f"{candidate.sharding} keeps {bits}-bit master weights, where the job's own have {own_bits}"
    uneven = facts.data is not None and len(facts.data.lengths) > 1
    if candidate.micro_batch != given.micro_batch and uneven and not (facts.trainer and facts.trainer.sums_tokens):
        yield "if the loss is a mean over each micro-batch, the new split weighs uneven samples a little differently"
    if candidate.micro_batch != given.micro_batch and confirmed.loop and confirmed.loop.random:
        yield "the job draws random numbers for its samples; the new split deals out other draws, as a new seed would"
    own_batch = given.micro_batch * given.accumulation * problem.topology.ranks
    if problem.global_batch != own_batch:
        yield f"--global-batch replaces the job's own global batch of {own_batch}"


def new_shape_notes(speed: Speed | None, candidate: Candidate, updates: int | None) -> Iterator[str]:
    shapes = speed and speed.new_shapes
    if not shapes:
        return
    if shapes.never_repeat:
        yield "no timed step had only shapes that were met before, so the speed includes what a new shape costs"
        return
    count = min(shapes.count, updates * candidate.accumulation) if updates else shapes.count
    if count * shapes.seconds >= _NOTABLE_SECONDS:
        cures = "; ".join(filter(None, ["padding to a multiple of 64 lowers that", _SHAPE_CURES.get(shapes.cause)]))
        yield (
            f"it will keep meeting new shapes of batch, at {shapes.seconds:.1f} s each (measured), which the speed "
            f"leaves out: up to {count:,} of them add {duration(count * shapes.seconds)} (projected); {cures}"
        )


def measurement_notes(answer: Answer, confirmed: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    """Where the figures that the search printed on its way differ from the result's."""
    outcome, loop = confirmed.outcomes[0], confirmed.loop
    swept = (o for t in trials if t.request.purpose is Purpose.SWEEP for o in t.outcomes if o.memory)
    twin = outcome.candidate.replace(allocator="default", eval_batch=None)
    if sweep := next((o for o in swept if o.candidate.replace(allocator="default", eval_batch=None) == twin), None):
        yield from _memory_gap(sweep, outcome)
    if (lost := answer.unconfirmed_gain) is not None:
        name = ", ".join(filter(None, [words.split(lost.candidate), words.layout(lost.candidate, outcome.candidate)]))
        yield f"{name} looked faster, but its confirmation showed no gain beyond the noise, so the job stays as it is"
    if loop and loop.stop and answer.own_stop and loop.stop != answer.own_stop:
        ends = f"{loop.stop:,} updates, not {answer.own_stop:,}"
        yield f"it makes {ends}, since the short batches at the end of an epoch fall otherwise under this split"
    if answer.stopped_by:
        yield f"the search ended early, for a cause outside the config: {answer.stopped_by.reason}"


def _memory_gap(sweep: Outcome, confirmed: Outcome) -> Iterator[str]:
    before, after = sweep.memory, confirmed.memory
    if not (before and after) or math.isclose(before.device_bytes, after.device_bytes, rel_tol=_NOTABLE_GAP):
        return
    if after.peak_phase in _NOT_SWEPT and after.device_bytes > before.device_bytes:
        cause = f"its peak comes {_NOT_SWEPT[after.peak_phase]}, which a sweep leaves out"
    elif not math.isclose(before.step_bytes, after.step_bytes, rel_tol=_NOTABLE_GAP):
        cause = f"a step's tensors take {size(after.step_bytes)}, and took {size(before.step_bytes)} in the sweep"
        if sweep.window != confirmed.window:
            cause += f", which accumulated {sweep.window} micro-batches and not {confirmed.window}"
    elif sweep.candidate.allocator != confirmed.candidate.allocator:
        cause = "the tensors are the same, but it has the other allocator"
    else:
        cause = "the tensors are the same, but the allocator caches other blocks in a fresh process"
    yield f"the confirmation took {size(after.device_bytes)} and the sweep {size(before.device_bytes)}: {cause}"
