"""The two guards on every trial: is the candidate really in force, and does it train as the job does?"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from autofit.core.facts import Facts, Gradient, OptimizerFacts
from autofit.core.knobs import Candidate
from autofit.core.problem import Problem
from autofit.core.trial import Verdict

# Agreement in the first update's loss and gradient norm. Kernels round differently in 16 bits.
TOLERANCE = {32: 2e-3, 16: 5e-2}


@dataclass(frozen=True)
class Fault:
    verdict: Verdict
    reason: str
    blame: tuple[str, ...]  # "engine" stands for every kind of sharding that the same library does


def not_in_force(launched: Candidate, seen: Facts, problem: Problem) -> Fault | None:
    """Holds what a launch has reported so far against what its files asked for."""
    own = problem.facts.device
    if own and seen.device and (seen.device.world_size, seen.device.device) != (own.world_size, own.device):
        found = f"{seen.device.world_size} {seen.device.device} ranks"
        return Fault(Verdict.NOT_APPLIED, f"it ran on {found}, not {own.world_size} on {own.device}", ("engine",))
    for knob, value in seen.knobs.items():
        wanted = launched[knob]
        if value == wanted or knob == "accumulation":
            continue
        # What the job as given never got far enough to show was only assumed.
        if wanted == problem.given[knob] and knob not in problem.facts.knobs and knob != "sharding":
            continue
        blame = {"sharding": ("sharding",), "offload": ("engine", "offload")}.get(knob, (knob,))
        if wanted == problem.given[knob] and launched.engine != problem.given.engine:
            blame = ("engine",)
        return Fault(Verdict.NOT_APPLIED, f"{knob} was set to {wanted}, but {value} was in force", blame)
    if seen.data and launched.cutoff and launched.cutoff != problem.given.cutoff:
        # A pair is cut as a whole, or each answer is; special tokens may come on top.
        slack = launched.cutoff * max(1, seen.data.sequences) + 8
        own_longest = problem.facts.data.longest if problem.facts.data else None
        if seen.data.longest > slack or launched.cutoff < seen.data.longest == own_longest:
            reason = f"cutoff was set to {launched.cutoff}, but a sample of {seen.data.longest} tokens came through"
            return Fault(Verdict.NOT_APPLIED, reason, ("cutoff",))
    return None


def wrong_accumulation(launched: Candidate, seen: Facts, problem: Problem) -> Fault | None:
    window = seen.knobs.get("accumulation")
    unknown = "accumulation" in problem.constraints.fixed and "accumulation" not in problem.facts.knobs
    if window in (None, launched.accumulation) or unknown:
        return None
    if launched.engine == "deepspeed" and problem.given.engine != "deepspeed":
        reason = f"under DeepSpeed an update took {window} micro-batches, not {launched.accumulation}"
        if problem.facts.trainer is None and problem.facts.accelerator_accumulation == 1 < problem.given.accumulation:
            reason = f"the loop accumulates by hand, so {reason}"
        return Fault(Verdict.TRAINS_DIFFERENTLY, reason, ("engine",))
    reason = f"accumulation was set to {launched.accumulation}, but {window} was in force"
    return Fault(Verdict.NOT_APPLIED, reason, ("accumulation",))


def _comparable(optimizer: OptimizerFacts) -> OptimizerFacts:
    return dataclasses.replace(optimizer, foreach=False, state_bits=None)


def _in_words(optimizer: OptimizerFacts) -> str:
    settings = {name: value for name, value in vars(_comparable(optimizer)).items() if value and name != "rule"}
    return f"{optimizer.rule} ({', '.join(f'{name} {value}' for name, value in settings.items())})".removesuffix(" ()")


def trains_differently(launched: Candidate, seen: Facts, problem: Problem, same_variant: bool) -> Fault | None:
    live, own = seen.training, problem.facts.training
    if live is None:
        return None

    def fault(reason: str, *blame: str) -> Fault:
        return Fault(Verdict.TRAINS_DIFFERENTLY, reason, blame or ("engine",))

    if not live.script_stepped and problem.given.engine != "deepspeed":
        return fault("the loop accumulates by hand, and DeepSpeed would update after every micro-batch")
    # Under another split the script itself may choose other settings, which is for the split's own check to name.
    same_split = (launched.micro_batch, launched.accumulation) == (
        problem.given.micro_batch,
        problem.given.accumulation,
    )
    same_job = same_variant and same_split
    stored = (own and own.optimizer) or problem.facts.own_optimizer
    optimizer = (stored if same_job else None) or seen.own_optimizer or (stored if same_variant else None)
    only_split = not same_split and (launched.engine, launched.offload, launched.optimizer) == (
        problem.given.engine,
        problem.given.offload,
        problem.given.optimizer,
    )
    if optimizer and live.optimizer and not only_split and _comparable(optimizer) != _comparable(live.optimizer):
        reason = f"the optimizer became {_in_words(live.optimizer)}; the job's own is {_in_words(optimizer)}"
        return fault(reason, "engine", "offload", "optimizer")
    bits = (own and own.master_bits) or problem.master_bits(problem.given)
    if live.master_bits and live.master_bits < bits and launched.quantization == problem.given.quantization:
        return fault(f"the master weights have {live.master_bits} bits; the job's own have {bits}")
    own_compute = (own and own.compute_dtype) or ("float32" if problem.facts.compute_bits == 32 else "float16")
    same_weights = launched.quantization == problem.given.quantization and problem.facts.mixed_precision is not None
    if same_weights and live.compute_dtype and not live.compute_dtype.endswith(own_compute):
        return fault(f"it computes in {live.compute_dtype}, which the job does not")
    if launched.engine == problem.given.engine:
        return None
    known = problem.facts.clipping
    clipping = live.script_clipping if known is None else known
    if not math.isclose(live.clipping, clipping, rel_tol=1e-6):
        # A loop's own limit is not known until some launch has finished an update. The next one will write it.
        verdict = Verdict.CUT_SHORT if known is None else Verdict.TRAINS_DIFFERENTLY
        return Fault(verdict, f"gradients are clipped at {live.clipping:g}, not {clipping:g}", ("engine",))
    rate, own_rate = live.learning_rate, own.learning_rate if own and same_job else None
    if rate is not None and own_rate is not None and not math.isclose(rate, own_rate, rel_tol=0.05):
        return fault(f"the schedule gave a learning rate of {rate:g} after the first updates, not {own_rate:g}")
    return None


def comparable(one: Gradient, other: Gradient) -> bool:
    """Whether two launches began from the same weights, up to a cast to 16 bits."""
    pairs = zip(one.weights, other.weights, strict=False)
    return len(one.weights) == len(other.weights) and all(
        math.isclose(a, b, rel_tol=0.02, abs_tol=1e-6) for a, b in pairs
    )


def disagreement(
    one: Gradient, other: Gradient, compute_bits: int, accumulation: int, slack: float = 0.0
) -> str | None:
    # A long sum of equal gradients in 16 bits loses more with each term.
    tolerance = TOLERANCE[32] if compute_bits >= 32 else max(TOLERANCE[16], accumulation / 1024)
    for name, mine, theirs in (("loss", one.loss, other.loss), ("gradient norm", one.norm, other.norm)):
        if not math.isclose(mine, theirs, rel_tol=tolerance + slack, abs_tol=1e-6):
            return f"on the same samples, the {name} was {mine:.4g} against {theirs:.4g}"
    return None
