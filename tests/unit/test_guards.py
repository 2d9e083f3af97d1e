"""Each guard objects to the change that it is for, and to nothing in a launch that trains as the job does."""

from dataclasses import replace

import pytest

from autofit.core.candidate import Candidate
from autofit.core.facts import (
    DataFacts,
    DeviceFacts,
    Facts,
    Gradient,
    LoopFacts,
    ModelFacts,
    OptimizerFacts,
    TrainingFacts,
)
from autofit.core.problem import Problem
from autofit.core.trial import Verdict
from autofit.guards.gradients import disagreement, same_start
from autofit.guards.in_force import not_in_force, wrong_accumulation
from autofit.guards.loop import course_differs
from autofit.guards.same_training import trains_differently
from autofit.probe import events
from autofit.run.trial.judge import steady_growth

GIVEN = Candidate(micro_batch=2, accumulation=4, attention="sdpa", cutoff=512)
ZERO = GIVEN.replace(sharding="zero2")
ADAMW = OptimizerFacts(rule="adamw", betas=(0.9, 0.999), eps=1e-8)
TRAINING = TrainingFacts(optimizer=ADAMW, master_bits=32, compute_dtype="bfloat16", clipping=0.3, learning_rate=1e-4)
OWN = Facts(
    knobs=dict(GIVEN),
    device=DeviceFacts(device="cuda", world_size=2),
    model=ModelFacts(parameters=100, trainable=100),
    data=DataFacts(rows=9, scanned=9, whole=True, longest=512),
    mixed_precision="bf16",
    own_optimizer=ADAMW,
    training=TRAINING,
)
PROBLEM = Problem(given=GIVEN, facts=OWN)


def seen_under(launched, **knobs):
    return replace(OWN, knobs={**launched, **knobs})


@pytest.mark.parametrize("launched", [GIVEN, ZERO, GIVEN.replace(micro_batch=4, accumulation=2, checkpointing="on")])
def test_a_launch_that_does_as_it_is_told_passes(launched):
    seen = seen_under(launched)
    assert not_in_force(launched, seen, PROBLEM) is None
    assert wrong_accumulation(launched, seen, PROBLEM) is None
    assert trains_differently(launched, seen, PROBLEM, same_variant=True) is None


@pytest.mark.parametrize(
    ("asked", "knob", "blame"),
    [
        ({"micro_batch": 4}, "micro_batch", ("micro_batch",)),
        ({"checkpointing": "on"}, "checkpointing", ("checkpointing",)),
        ({"sharding": "fsdp_full"}, "sharding", ("sharding",)),
        ({"sharding": "zero2", "offload": "optimizer"}, "offload", ("engine", "offload")),
        ({"attention": "flash"}, "attention", ("attention",)),
        ({"fused_loss": "on"}, "fused_loss", ("fused_loss",)),
        ({"allocator": "expandable"}, "allocator", ("allocator",)),
        ({"quantization": "4bit"}, "quantization", ("quantization",)),
        ({"optimizer": "8bit"}, "optimizer", ("optimizer",)),
    ],
)
def test_a_knob_that_the_script_ignores_is_not_applied(asked, knob, blame):
    launched = GIVEN.replace(**asked)
    fault = not_in_force(launched, seen_under(launched, **{knob: GIVEN[knob]}), PROBLEM)
    assert (fault.verdict, fault.blame) == (Verdict.NOT_APPLIED, blame)
    assert fault.reason == f"{knob} was set to {asked[knob]}, but {GIVEN[knob]} was in force"


def test_an_engine_is_blamed_for_a_knob_that_it_changes_and_for_other_ranks():
    assert not_in_force(ZERO, seen_under(ZERO, attention="eager"), PROBLEM).blame == ("engine",)
    alone = replace(seen_under(ZERO), device=DeviceFacts(device="cuda", world_size=1))
    assert not_in_force(ZERO, alone, PROBLEM).reason == "it ran on 1 cuda ranks, not 2 on cuda"


@pytest.mark.parametrize(("longest", "is_ignored"), [(256, False), (264, False), (265, True), (512, True)])
def test_a_cutoff_must_shorten_the_samples(longest, is_ignored):
    launched = GIVEN.replace(cutoff=256)
    seen = replace(seen_under(launched), data=replace(OWN.data, longest=longest))
    assert (not_in_force(launched, seen, PROBLEM) is not None) is is_ignored


def test_another_accumulation_is_the_knobs_fault_or_deepspeeds():
    fault = wrong_accumulation(GIVEN, seen_under(GIVEN, accumulation=1), PROBLEM)
    assert (fault.verdict, fault.blame) == (Verdict.NOT_APPLIED, ("accumulation",))
    fault = wrong_accumulation(ZERO, seen_under(ZERO, accumulation=1), PROBLEM)
    assert (fault.verdict, fault.blame) == (Verdict.TRAINS_DIFFERENTLY, ("engine",))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"script_stepped": False}, "DeepSpeed would update after every micro-batch"),
        ({"optimizer": replace(ADAMW, rule="adam")}, "the optimizer became adam ("),
        ({"optimizer": replace(ADAMW, weight_decay=0.01)}, "weight_decay 0.01"),
        ({"master_bits": 16}, "the master weights have 16 bits; the job's own have 32"),
        ({"compute_dtype": "float32"}, "it computes in float32"),
        ({"clipping": 1.0}, "clipped at 1, not 0.3"),
        ({"learning_rate": 2e-4}, "a learning rate of 0.0002 after the first updates, not 0.0001"),
    ],
)
def test_an_engine_that_trains_otherwise_is_refused(change, reason):
    seen = replace(seen_under(ZERO), training=replace(TRAINING, **change))
    fault = trains_differently(ZERO, seen, PROBLEM, same_variant=True)
    assert fault.verdict is Verdict.TRAINS_DIFFERENTLY and reason in fault.reason


def test_a_learning_rate_that_the_user_has_since_changed_is_no_fault():
    seen = replace(seen_under(ZERO), training=replace(TRAINING, learning_rate=2e-4))
    assert trains_differently(ZERO, seen, PROBLEM, same_variant=False) is None


@pytest.mark.parametrize(("bits", "error", "differs"), [(32, 0.001, 0), (32, 0.003, 1), (16, 0.04, 0), (16, 0.06, 1)])
@pytest.mark.parametrize("figure", ["loss", "norm"])
def test_gradients_agree_within_the_precision(figure, bits, error, differs):
    own = Gradient(loss=1.0, norm=1.0, weights=(0.5,))
    assert bool(disagreement(own, replace(own, **{figure: 1 + error}), bits, accumulation=4)) == differs
    assert same_start(own, replace(own, weights=(0.501,))) and not same_start(own, replace(own, weights=(0.6,)))


LOOP = LoopFacts(rates={"0": 0.0, "500": 1e-4}, settings={"learning_rate": 1e-4}, stop=1000, stop_understood=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"stop": 1001}, None),  # a short last update
        ({"stop": 500}, "would stop after 500 updates"),
        ({"stop": None}, "would stop after no set number of updates"),
        ({"settings": {"learning_rate": 2e-4}}, "the learning rate follows the split"),
        ({"rates": {"0": 0.0, "500": 5e-5}}, "the learning rate of update 501 is 5e-05"),
        ({"stop_understood": False}, "could not be seen when the loop would stop"),
    ],
)
def test_another_split_must_keep_the_loops_course(change, cause):
    objection = course_differs(LOOP, replace(LOOP, **change), "4 × 2")
    assert objection is None if cause is None else cause in objection.cause


def test_growth_is_counted_for_each_update_also_where_some_were_not_timed():
    usual = {"seconds": 1.0, "batch_seconds": 1.0, "batches": 1, "tokens": 1, "retries": 0}
    steps = [events.StepTiming(position=at, allocated_bytes=at * 2**25, **usual) for at in (1, 2, 6, 7)]
    assert steady_growth(steps) == 2**25
