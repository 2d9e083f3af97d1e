"""From the search's answer to the Result: its status and its figures. `report` puts the reasons and notes in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from autofit.core.answer import Answer
from autofit.core.problem import FixedKnob, Problem
from autofit.core.result import CHECKS, LeftOut, Proposal, Result, Status, Vetted
from autofit.core.trial import Outcome, Trial, Verdict, outcomes_of
from autofit.core.units import MiB
from autofit.hardware import peaks
from autofit.knobs import KNOBS
from autofit.report import notes, reasons
from autofit.search import freed_knobs

V = TypeVar("V", bound=Vetted)

# That a job has no setting for one of these is routine, and the summary leaves it to the report.
_RARELY_SETTABLE = (
    *("attention", "fused_loss", "eval_batch", "quantization", "optimizer"),
    *("offload_percent", "padding", "fused_optimizer", "workers", "ulysses_split"),
)


def without_search(problem: Problem, own: Trial) -> Result | None:
    """The result, if the job as given has already settled it."""
    result = _unvetted(problem, [own])
    outcome = result.as_given
    if own.out_of_scope or outcome is None:
        return replace(result, reason=own.out_of_scope or reasons.NOT_MEASURED, as_given=None)
    if outcome.verdict is Verdict.CUT_SHORT:
        return reasons.out_of_time(result)
    if outcome.verdict is Verdict.OUTSIDE_FAULT:
        return reasons.outside_fault(result, outcome, own)
    if outcome.verdict.is_breakdown:
        return reasons.job_failed(result, own)
    return None


def conclude(answer: Answer, problem: Problem, trials: Sequence[Trial]) -> Result:
    result = replace(
        _unvetted(problem, trials),
        left_out={str(what): reason for what, reason in answer.left_out.items()},
        notable_left_out=list(map(str, answer.notable)),
        fixed_in_code=list(_fixed_in_code(answer, problem, trials)),
    )
    confirmed = answer.confirmed
    fits_as_given = trials[0].outcomes[0].verdict is Verdict.FITS
    if confirmed:
        result = replace(result, loop=confirmed.loop, variant=confirmed.variant)
    elif answer.unfinished:
        return reasons.out_of_time(result)
    elif answer.stopped_by:
        return reasons.outside_fault(result, answer.stopped_by, trials[-1])
    elif not fits_as_given and (reason := reasons.why_unmeasured(problem, trials, _crash_that_may_fit(trials))):
        return replace(result, reason=reason, error=trials[-1].error)
    is_vetted = confirmed is not None and answer.permitted
    if not is_vetted and fits_as_given and not (problem.options.pins or problem.options.global_batch):
        return replace(result, reason=reasons.fits_only_as_given(trials))
    if confirmed and "accumulation" in problem.constraints.fixed:  # only now may it have been seen
        outcome = confirmed.outcomes[0]
        as_run = outcome.candidate.replace(accumulation=outcome.window)
        result = replace(result, global_batch=problem.topology.batch_of(as_run))
    if is_vetted:
        return _with_config(
            replace(result, status=Status.VETTED, advice=notes.foregone(answer)), answer, problem, trials
        )
    return _nothing_fits(result, answer, problem, trials)


def confirmed_again(stored: Result, answer: Answer, problem: Problem, trials: Sequence[Trial], changed: str) -> Result:
    """The stored result with today's measurements."""
    assert answer.confirmed and stored.as_given
    today = _with_config(stored, answer, problem, trials)
    if not answer.gradients_agree:
        today.unchecked["gradients"] = stored.unchecked.get("gradients", notes.COMPARED_EARLIER)
    return replace(
        today,
        changes_training=stored.changes_training,
        costs=stored.costs,
        notes=[*today.notes, notes.confirmed_again(changed)],
        as_given=replace(stored.as_given, candidate=problem.given),
        launches=len(trials),
        tuning_seconds=_seconds(trials),
        facts=problem.facts.without_lengths(),
        loop=answer.confirmed.loop,
        variant=answer.confirmed.variant,
        too_short_at=None,
    )


def _seconds(trials: Sequence[Trial]) -> float:
    return round(sum(trial.seconds for trial in trials), 1)


def _unvetted(problem: Problem, trials: Sequence[Trial]) -> Result:
    """What every result has, whatever its status turns out to be."""
    result = Result(
        status=Status.UNVETTED,
        as_given=next(iter(trials[0].outcomes), None),
        launches=len(trials),
        tuning_seconds=_seconds(trials),
        facts=problem.facts,
    )
    if device := problem.facts.device:
        return replace(result, global_batch=problem.global_batch, world_size=device.world_size, device=device.device)
    return result


def _fixed_in_code(answer: Answer, problem: Problem, trials: Sequence[Trial]) -> Iterator[FixedKnob]:
    winner = answer.confirmed.request.launched if answer.confirmed and answer.permitted else None
    for fixed in problem.constraints.in_code:
        gain = freed_knobs.expected(fixed.knob, winner, problem, trials, answer.split_held)
        obstacle = str(problem.constraints.fixed[fixed.knob])
        left_out = tuple(str(what) for what, reason in answer.left_out.items() if reason == obstacle)
        yield replace(fixed, gain=notes.gain(gain), has_gain=gain is not None, left_out=left_out)


def _crash_that_may_fit(trials: Sequence[Trial]) -> Outcome | None:
    """The last breakdown of a config that is leaner than every one that ran out of memory."""
    outcomes = outcomes_of(trial for trial in trials if not trial.out_of_scope)

    def shows_too_large(full: Outcome, broken: Outcome) -> bool:
        recomputes_as_much = full.candidate.checkpointing != "off" or broken.candidate.checkpointing == "off"
        is_as_lean = full.candidate.micro_batch <= broken.candidate.micro_batch and recomputes_as_much
        return full.verdict.lacks_memory and (full.phase != "step" or is_as_lean)

    for broken in reversed(outcomes):
        if broken.verdict.is_breakdown and not any(shows_too_large(full, broken) for full in outcomes):
            return broken
    return None


def _nothing_fits(result: Result, answer: Answer, problem: Problem, trials: Sequence[Trial]) -> Result:
    helpful = [what for what in answer.left_out if what in answer.notable or _user_can_bring_in(what, problem)]
    result = reasons.nothing_fits(replace(result, notable_left_out=list(map(str, helpful))), answer, problem, trials)
    if answer.confirmed is None:
        return result
    proposal = _with_config(Proposal(), answer, problem, trials)
    needed = [knob for knob in proposal.changes_training if not problem.options.permits(knob)]
    accept = [word for knob in needed for word in ("--pin", f"{knob}={proposal.candidate[knob]}")]
    return replace(result, proposals=[replace(proposal, accept=accept)])


def _user_can_bring_in(what: LeftOut, problem: Problem) -> bool:
    """By a package, by moving checkpoints away, or by a setting. No advice mends a lack of GPUs."""
    package = KNOBS[what.knob].packages.get(what.value) if what.knob in KNOBS else None
    lacks_package = problem.on_cuda and package is not None and package not in problem.packages
    lacks_setting = what.knob in problem.constraints.fixed and what.knob not in _RARELY_SETTABLE
    if what.knob == "sequence_split":  # it is the alternative to a cutoff
        return problem.on_cuda and problem.topology.ranks > 1 and problem.longest_tokens > 0
    return lacks_package or lacks_setting or problem.resumed is not None


def _with_config(target: V, answer: Answer, problem: Problem, trials: Sequence[Trial]) -> V:
    """A result or a proposal, with the confirmed config and its figures."""
    confirmed = answer.confirmed
    assert confirmed
    outcome = confirmed.outcomes[0]
    assert outcome.memory
    candidate = outcome.candidate.replace(accumulation=outcome.window)
    earlier = (other.speed for other in outcomes_of(trials) if other.candidate == candidate and other.speed)
    speed = outcome.speed or next(earlier, None)
    updates = problem.total_steps
    if not updates and confirmed.loop:
        updates = confirmed.loop.stop
    training_seconds = updates * problem.global_batch / speed.samples_per_second if speed and updates else None
    gpu_hours = training_seconds * problem.topology.ranks / 3600 if training_seconds and problem.on_cuda else None
    unchecked = dict(confirmed.unchecked)
    if not answer.gradients_agree:
        unchecked["gradients"] = notes.why_no_gradients(answer, problem, trials)
    changed = candidate.changes_from(problem.given)
    changes_training = [knob for knob in changed if KNOBS[knob].changes_training]
    if answer.split_matters and "micro_batch" in changed:
        changes_training.append("micro_batch")
    if problem.ring_reweights(candidate):
        changes_training.append("sequence_split")
    return replace(
        target,
        knobs=dict(candidate),
        samples_per_second=speed.samples_per_second if speed else None,
        tokens_per_second=speed.tokens_per_second if speed else None,
        speed_uncertainty=speed.uncertainty if speed else None,
        speedup=answer.speedup,
        projected_training_seconds=training_seconds,
        projected_gpu_hours=gpu_hours,
        mfu=_mfu(confirmed),
        data_wait_share=outcome.speed.data_wait_share if outcome.speed else None,
        peak_device_bytes=outcome.memory.device_bytes,
        peak_host_bytes=outcome.memory.host_bytes,
        device_capacity_bytes=outcome.memory.capacity_bytes,
        memory_fraction=_cache_cap(confirmed, problem),
        changes_training=changes_training,
        costs=[notes.cost(knob, confirmed, problem, answer.split_matters) for knob in changes_training],
        checked=[check for check in CHECKS if check not in unchecked],
        unchecked=unchecked,
        notes=list(notes.of_config(answer, problem, trials, speed, updates)),
        confirmed_in_trial=confirmed.number,
    )


def _mfu(confirmed: Trial) -> float | None:
    speed = confirmed.outcomes[0].speed
    device = confirmed.facts.device
    training = confirmed.facts.training
    # With fp8, some products have one peak and some another.
    if not (speed and speed.flops_per_second and device and training) or confirmed.facts.mixed_precision == "fp8":
        return None
    teraflops = peaks.teraflops(device.card, training.compute_dtype, training.has_tf32)
    if teraflops is None:
        return None
    share = speed.flops_per_second / (teraflops * 1e12 * device.world_size)
    return share if share <= 1 else None  # the job does not compute what was counted, or not at that precision


def _cache_cap(confirmed: Trial, problem: Problem) -> float | None:
    """The share of the GPU that the training's allocator may take. The confirmation ran under it, or stayed below it.

    NCCL, cuBLAS and module loads cannot take memory back from torch's cache, so a cache that may fill the GPU gets one.
    """
    device = confirmed.facts.device
    outcome = confirmed.outcomes[0]
    if not (device and device.cap_by_variable and device.card_bytes and outcome.memory):
        return None
    limit_bytes = problem.options.memory_limit_bytes
    allowed_bytes = []
    if limit_bytes and limit_bytes < device.card_bytes:
        allowed_bytes.append(limit_bytes - device.context_bytes - 2 * MiB)
    # Each batch that is longer than all before it gets new blocks, and the old ones stay in the cache.
    grows = problem.lengths_differ and outcome.candidate.allocator == "default"
    if grows and problem.options.headroom and device.capacity_bytes and device.capacity_bytes != limit_bytes:
        room_bytes = int(device.capacity_bytes * (1 - problem.options.headroom / 2)) - device.context_bytes
        if room_bytes > outcome.memory.reserved_bytes:  # another rank may have more, and use it
            allowed_bytes.append(room_bytes)
    shares = [math.floor(allowed / device.card_bytes * 10_000) / 10_000 for allowed in allowed_bytes]
    return min([*shares, *filter(None, [outcome.memory.cap])], default=None)
