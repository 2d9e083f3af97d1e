"""The cost model without a trace, and knobs that it has no formula for. test_plan.py holds it against a traced one."""

import dataclasses
import math

import pytest

from autofit.core.candidate import Candidate
from autofit.core.facts import DataFacts, DeviceFacts, Facts, ModelFacts, OptimizerFacts, ScriptFacts, TrainerFacts
from autofit.core.problem import Problem
from autofit.core.trial import Memory, Outcome, Speed, Verdict
from autofit.core.units import GiB, MiB
from autofit.doctor import examine
from autofit.knobs import KNOBS
from autofit.knobs.base import Cost, Knob, Rule
from autofit.knobs.domains import Numbers
from autofit.predict.prior import Prior
from autofit.search.estimator import Estimator
from autofit.search.policy import PolicySampler
from autofit.search.space import Space
from autofit.search.state import SearchState

WEIGHTS = 100_000
PLAIN = ModelFacts(parameters=WEIGHTS, trainable=WEIGHTS)
LAYERED = dataclasses.replace(PLAIN, hidden=64, layers=2, heads=2, intermediate=128, logits=256)
GIVEN = Candidate(micro_batch=4, accumulation=2)


def problem_of(model, device="cpu", capacity=None, given=GIVEN, **facts):
    device = DeviceFacts(device=device, world_size=1, capacity_bytes=capacity)
    return Problem(given=given, facts=Facts(model=model, device=device, **facts))


@pytest.mark.parametrize("model", [PLAIN, LAYERED, dataclasses.replace(LAYERED, provisional=True), None])
def test_on_the_cpu_a_larger_batch_is_faster_and_checkpointing_slower_and_leaner(model):
    prior = Prior(problem_of(model))
    smaller = GIVEN.replace(micro_batch=2, accumulation=4)
    recomputed = GIVEN.replace(checkpointing="on")

    def activations(candidate):
        return max(held for _, held in prior.moments(candidate))

    assert prior.speed(GIVEN) > 1.03 * max(prior.speed(smaller), prior.speed(recomputed))
    assert activations(GIVEN) > max(activations(smaller), activations(recomputed))
    assert max(state for state, _ in prior.moments(GIVEN)) < 2 * MiB


@pytest.mark.parametrize(
    ("model", "optimizer", "least_bytes_per_weight"),
    [
        (PLAIN, OptimizerFacts(rule="adamw", foreach=True), 16),
        (PLAIN, OptimizerFacts(rule="sgd", foreach=True), 8),
        (PLAIN, OptimizerFacts(rule="sgd", momentum=0.9, foreach=True), 12),
        (dataclasses.replace(PLAIN, trainable=WEIGHTS // 4), OptimizerFacts(rule="adamw"), 4 + 12 / 4),
        (dataclasses.replace(PLAIN, provisional=True), None, 4),
    ],
)
def test_what_has_room_for_its_state_is_conceivable_and_what_has_half_is_not(model, optimizer, least_bytes_per_weight):
    pairs = DataFacts(rows=8, scanned=8, whole=True, longest=16, sequences=2)  # which need no reference model
    least = least_bytes_per_weight * WEIGHTS
    for budget, is_conceivable in ((least, True), (least / 2, False)):
        problem = problem_of(model, capacity=math.ceil(budget / 0.95), own_optimizer=optimizer, data=pairs)
        assert Prior(problem).unsharded_bytes() == least
        assert Estimator(problem, Prior(problem), []).conceivable(GIVEN) is is_conceivable


@pytest.fixture
def layers_knob(monkeypatch):
    too_many = Rule(("layers",), lambda candidate, _: candidate["layers"] > 24, "there are only 24")
    domain = Numbers(least=0, to_try=lambda _: [0, 8, 16, 24, 32], memory=-1)
    monkeypatch.setitem(KNOBS, "layers", Knob(name="layers", domain=domain, rules=(too_many,)))


def test_two_trials_teach_what_a_new_number_does_at_a_third_value(layers_knob):
    model = ModelFacts(parameters=10**9, trainable=10**9, hidden=2048, layers=32, intermediate=8192, logits=32000)
    given = GIVEN.replace(layers=0, cutoff=4096)
    problem = problem_of(model, "cuda", 200 * GiB, given, trainer=TrainerFacts(bf16=True))
    prior = Prior(problem)

    def measured(layers):
        peak = int(max(state + held * (1 - layers / 40) for state, held in prior.moments(given)))
        memory = Memory(device_bytes=peak, allocated_bytes=peak, step_bytes=peak, capacity_bytes=200 * GiB)
        speed = Speed(samples_per_second=10 * (1 - layers / 128), tokens_per_second=None, uncertainty=0.01)
        candidate = given.replace(layers=layers)
        return Outcome(candidate=candidate, verdict=Verdict.FITS, window=2, memory=memory, speed=speed)

    third = measured(16)
    assert prior.moments(third.candidate)[0][1] < prior.moments(given)[0][1]
    taught = Estimator(problem, prior, [measured(0), measured(32)])
    told = Estimator(problem, prior, [measured(0), measured(32), third])
    assert taught.device_bytes(third.candidate) == pytest.approx(told.device_bytes(third.candidate), rel=0.05)
    assert taught.speed(given) > taught.speed(given.replace(layers=8)) > taught.speed(given.replace(layers=24))


def test_what_is_leaner_in_a_new_knob_stays_possible_when_the_jobs_own_state_is_far_too_large(monkeypatch):
    domain = Numbers(to_try=lambda _: [8, 128], memory=1)
    monkeypatch.setitem(KNOBS, "rank", Knob(name="rank", domain=domain, cost=Cost(acts_at_load=True)))
    problem = problem_of(PLAIN, capacity=8 * WEIGHTS, given=GIVEN.replace(rank=64, cutoff=8))
    estimator = Estimator(problem, Prior(problem), [])
    possible = {rank: estimator.possible(problem.given.replace(rank=rank)) for rank in (8, 64, 128)}
    assert possible == {8: True, 64: False, 128: False}


def test_of_two_launches_that_the_estimate_cannot_tell_apart_the_leaner_waits():
    problem = problem_of(LAYERED, "cuda", GiB)
    space = Space(problem)
    state = SearchState(space, [], lambda outcomes: Estimator(problem, Prior(problem), outcomes))
    heavier, leaner = (GIVEN.replace(sharding="zero3", offload=offload) for offload in ("optimizer", "full"))
    pick = PolicySampler(state, space.tiers[0])._pick
    assert pick({heavier: 0.100, leaner: 0.101}) == heavier
    assert pick({heavier: 0.100, leaner: 0.105}) == leaner


def test_doctor_lists_a_new_number_with_its_rules(layers_knob):
    listed = examine._knobs({}, DeviceFacts(device="cuda", world_size=1))
    reasons = {each.value: each.reason for each in listed if each.knob == "layers"}
    assert reasons == {"0": None, "8": None, "16": None, "24": None, "32": "there are only 24"}


def test_a_script_that_calls_deepspeed_has_its_stage_0_for_no_sharding():
    facts = Facts(
        script=ScriptFacts(loop="deepspeed"),
        device=DeviceFacts(device="cuda", world_size=2),
        model=ModelFacts(parameters=10**9, trainable=10**9, hidden=2048, layers=16),
        mixed_precision="bf16",
    )
    prior = Prior(Problem(given=Candidate(), facts=facts))
    # 16-bit weights, and 12 bytes for the master weights and Adam, of which stage 1 keeps half.
    assert (prior.resident_bytes(Candidate()), prior.resident_bytes(Candidate(sharding="zero1"))) == (14e9, 8e9)
    assert prior.speed(Candidate(sharding="zero1")) > prior.speed(Candidate())
