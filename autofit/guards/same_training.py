"""Whether a launch's first updates have the job's own optimizer, precision, clipping and learning rate."""

import dataclasses
import math

from autofit.core.candidate import Candidate
from autofit.core.facts import Facts, OptimizerFacts, TrainingFacts
from autofit.core.problem import Problem
from autofit.core.trial import Fault, Verdict
from autofit.engines import engine_of, master_bits
from autofit.knobs import SPLIT

_REPLACE_OPTIMIZER = ("offload", "offload_percent", "optimizer", "fused_optimizer")


def trains_differently(launched: Candidate, seen: Facts, problem: Problem, same_variant: bool) -> Fault | None:
    """`same_variant`: the job still has the seed, the learning rate and so on that its own facts were taken with."""
    if fault := _other_batches(launched, seen, problem, same_variant):
        return fault
    live = seen.training
    if live is None:
        return None
    own = problem.facts.training or TrainingFacts()
    engine, own_engine = engine_of(launched), engine_of(problem.given)
    if not live.script_stepped and not own_engine.accumulates_itself:
        return _fault(f"the loop accumulates by hand, and {engine.title} would update after every micro-batch")

    # Under another split the script itself may choose other settings, which is for the split's own check to name.
    changed = launched.changes_from(problem.given).keys()
    same_split = changed.isdisjoint(SPLIT)
    same_job = same_variant and same_split
    stored = (own.optimizer or problem.facts.own_optimizer) if same_variant else None
    wanted = seen.own_optimizer or stored
    if stored and same_split:
        wanted = stored
    may_be_replaced = same_split or engine is not own_engine or not changed.isdisjoint(_REPLACE_OPTIMIZER)
    if may_be_replaced and wanted and live.optimizer and _rule_of(wanted) != _rule_of(live.optimizer):
        reason = f"the optimizer became {_in_words(live.optimizer)}; the job's own is {_in_words(wanted)}"
        return Fault(Verdict.TRAINS_DIFFERENTLY, reason, ("engine", "offload", "optimizer"))

    if "quantization" not in changed and (fault := _other_precision(live, own, problem)):
        return fault
    if engine is own_engine:
        return None
    return _other_clipping(live, problem) or _other_rate(live, own.learning_rate if same_job else None)


def _other_batches(launched: Candidate, seen: Facts, problem: Problem, same_variant: bool) -> Fault | None:
    if launched["padding"] == problem.given["padding"]:
        return None
    if seen.sees_neighbour:
        return Fault(Verdict.TRAINS_DIFFERENTLY, "each sample attends to the one before it in its batch", ("padding",))
    own, data = problem.facts.data, seen.data
    if not (own and own.orders and data and data.rows == own.rows):
        return None
    epochs = 1 if problem.has_one_epoch else 2
    if data.orders[:epochs] == own.orders[:epochs] or not (same_variant or launched["padding"] == "rebalanced"):
        return None
    which = "after the first epoch its" if data.orders[:1] == own.orders[:1] else "its"
    return Fault(Verdict.TRAINS_DIFFERENTLY, f"{which} updates would have other samples than the job's", ("padding",))


def _fault(reason: str) -> Fault:
    return Fault(Verdict.TRAINS_DIFFERENTLY, reason, ("engine",))


def _rule_of(optimizer: OptimizerFacts) -> OptimizerFacts:
    """Without what changes only its memory."""
    return dataclasses.replace(optimizer, foreach=False, state_bits=None)


def _in_words(optimizer: OptimizerFacts) -> str:
    settings = [f"{name} {value}" for name, value in vars(_rule_of(optimizer)).items() if value and name != "rule"]
    return f"{optimizer.rule} ({', '.join(settings)})" if settings else optimizer.rule


def _other_precision(live: TrainingFacts, own: TrainingFacts, problem: Problem) -> Fault | None:
    own_bits = own.master_bits or master_bits(problem.given, problem)
    if live.master_bits and live.master_bits < own_bits:
        return _fault(f"the master weights have {live.master_bits} bits; the job's own have {own_bits}")
    # "bfloat16" ends in "float16" too, so either passes for a job of which only the width is known.
    own_dtype = own.compute_dtype or ("float32" if problem.facts.compute_bits == 32 else "float16")
    if problem.facts.mixed_precision is not None and live.compute_dtype and not live.compute_dtype.endswith(own_dtype):
        return _fault(f"it computes in {live.compute_dtype}, which the job does not")
    return None


def _other_clipping(live: TrainingFacts, problem: Problem) -> Fault | None:
    limit, verdict = problem.facts.clipping, Verdict.TRAINS_DIFFERENTLY
    if limit is None:  # a loop's own limit shows only once a launch has finished an update; the next one will write it
        limit, verdict = live.script_clipping, Verdict.CUT_SHORT
    if math.isclose(live.clipping, limit, rel_tol=1e-6):
        return None
    return Fault(verdict, f"gradients are clipped at {live.clipping:g}, not {limit:g}", ("engine",))


def _other_rate(live: TrainingFacts, own_rate: float | None) -> Fault | None:
    rate = live.learning_rate
    if rate is None or own_rate is None or math.isclose(rate, own_rate, rel_tol=0.05):
        return None
    return _fault(f"the schedule gave a learning rate of {rate:g} after the first updates, not {own_rate:g}")
