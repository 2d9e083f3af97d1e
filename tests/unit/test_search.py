"""The search against seeded, made-up jobs whose true memory and speed differ from the prior."""

import dataclasses
import random
import re

import optuna
import pytest

from autofit.core.candidate import Candidate
from autofit.core.facts import DataFacts, DeviceFacts, Facts, Gradient, LoopFacts, ModelFacts, TrainerFacts
from autofit.core.options import Options
from autofit.core.problem import JobConstraints, Obstacle, Problem
from autofit.core.recovery import LateFailure
from autofit.core.result import LeftOut
from autofit.core.trial import Memory, Outcome, Purpose, Request, Speed, Trial, Verdict
from autofit.core.units import GiB
from autofit.diagnose.failures import may_lack_memory
from autofit.engines import engine_of
from autofit.knobs import KNOBS, layout_of, training_of
from autofit.knobs.base import Cost, Effect, Harm, Knob
from autofit.knobs.domains import Numbers
from autofit.predict.prior import Prior
from autofit.probe.measure import close_calls
from autofit.report import phrases, summary
from autofit.search.estimator import WarmStart
from autofit.search.evidence import lacks_device_memory_too
from autofit.search.regression import BayesianLinearModel
from autofit.search.search import search
from autofit.search.space import Space
from autofit.search.study import values_by_knob
from autofit.tuning.conclusion import conclude

PACKAGES = {"deepspeed": "1", "bitsandbytes": "1"}


class World:
    """Runs requests as the probe would: lightest first, and an out-of-memory error ends the launch."""

    def __init__(self, seed, *, device="cuda", capacity=None, ranks=None, noise=0.0, **options):
        dice = self.dice = random.Random(seed)
        hidden, layers = dice.choice([1024, 2048, 4096]), dice.choice([8, 16, 32])
        count = 12 * hidden**2 * layers
        model = ModelFacts(
            parameters=count,
            trainable=count,
            largest_layer=count // layers,
            hidden=hidden,
            layers=layers,
            intermediate=3 * hidden,
            logits=dice.choice([32_000, 128_000]),
            attentions=("sdpa",),
        )
        length = dice.choice([512, 2048, 8192])
        given = Candidate(
            micro_batch=dice.choice([4, 12, 16]), accumulation=dice.choice([1, 2]), attention="sdpa", cutoff=length
        )
        facts = Facts(
            model=model,
            data=DataFacts(rows=1000, scanned=1000, whole=True, longest=length),
            trainer=TrainerFacts(bf16=True, max_steps=10**6),
            mixed_precision="bf16",
            device=DeviceFacts(device=device, world_size=ranks or dice.choice([1, 2, 8])),
        )
        self.problem = Problem(
            given=given, facts=facts, options=Options(**options), packages=PACKAGES, host_bytes=1024 * GiB
        )
        self._prior = Prior(self.problem)
        self._activations, self._states = dice.uniform(0.7, 1.4), dice.uniform(0.95, 1.1)
        self._best_batch, self._noise = dice.choice([2, 4, 64]), noise
        self.capacity = int(capacity or self.need(given) * dice.choice([0.03, 0.1, 0.3, 0.6, 2]))
        device_facts = dataclasses.replace(facts.device, capacity_bytes=self.capacity)
        self.problem = dataclasses.replace(self.problem, facts=dataclasses.replace(facts, device=device_facts))
        self.trials = []

    def need(self, candidate):
        peak = max(state + held * self._activations for state, held in self._prior.moments(candidate))
        return int(peak * self._states)

    def fits(self, candidate):
        return self.need(candidate) <= 0.95 * self.capacity

    def speed(self, candidate):
        past_the_best = max(candidate.micro_batch / self._best_batch, 1)
        return 100 * self._prior.speed(candidate) / past_the_best**0.2

    def fault(self, candidate):
        return None

    def norm(self, candidate):
        return 1.0

    def loop(self, launched):
        """Short samples fit wherever the weights and gradients do."""
        if launched.samples_per_rank != self.problem.given.samples_per_rank:
            return None
        fits = self.need(launched.replace(cutoff=32)) < self.capacity
        gradient = Gradient(loss=1.0, norm=self.norm(launched), weights=()) if fits else None
        return LoopFacts(rates={"0": 1e-3}, stop=10**6, stop_understood=True, gradient=gradient)

    def run(self, request):
        outcomes = []
        for candidate in request.candidates:
            window = 1 if candidate.accumulation == 1 else request.window
            need = self.need(candidate.replace(accumulation=window))
            base = Outcome(candidate=candidate, verdict=Verdict.FITS, window=window)
            if fault := self.fault(candidate) or (need > self.capacity and {"verdict": Verdict.DEVICE_OOM}):
                outcomes.append(dataclasses.replace(base, **fault))
                break
            memory = Memory(device_bytes=need, allocated_bytes=need, step_bytes=need, capacity_bytes=self.capacity)
            rate = self.speed(candidate) * self.dice.gauss(1, self._noise)
            speed = Speed(samples_per_second=rate, tokens_per_second=None, uncertainty=self._noise)
            over = {"verdict": Verdict.OVER_LIMIT} if memory.exceeds(0.05) else {"speed": speed}
            outcomes.append(dataclasses.replace(base, memory=memory, **over))
        gradient = Gradient(loss=1.0, norm=self.norm(request.launched), weights=()) if outcomes[0].memory else None
        self.trials.append(
            Trial(
                number=len(self.trials) + 1,
                request=request,
                outcomes=() if request.purpose is Purpose.SPLIT_CHECK else tuple(outcomes),
                seconds=1,
                gradient=gradient,
                loop=self.loop(request.launched) if outcomes[0].phase != "load" else None,
            )
        )
        return True

    def tune(self, **how):
        given = self.problem.given
        if not self.trials:
            self.run(Request(purpose=Purpose.AS_GIVEN, candidates=(given,), window=given.accumulation))
        self.answer = search(lambda: (self.problem, self.trials), how.pop("run", self.run), **how)
        return self.answer.confirmed and self.answer.confirmed.request.launched

    def fitting(self, tier):
        return [candidate for candidate in Space(self.problem).candidates(tier) if self.fits(candidate)]


@pytest.mark.parametrize("seed", range(32))
def test_the_answer_fits_keeps_the_batch_and_is_near_the_best(seed):
    world = World(seed, device="cpu" if seed % 4 == 0 else "cuda")
    winner, tiers = world.tune(), Space(world.problem).tiers
    harmless = world.fitting(tiers[0])
    assert len(world.trials) <= (8 if harmless else 10)
    if harmless:
        assert world.answer.permitted
        assert world.speed(winner) >= 0.85 * max(map(world.speed, harmless))
    else:
        assert (winner is not None) == any(map(world.fitting, tiers))
        assert winner is None or not world.answer.permitted
    if winner:
        assert world.fits(winner)
        assert world.answer.confirmed.request.purpose is Purpose.CONFIRM
        assert winner.micro_batch * winner.accumulation * world.problem.topology.ranks == world.problem.global_batch

    failures = []
    for trial in (trial for trial in world.trials if trial.request.purpose is not Purpose.SPLIT_CHECK):
        assert not any(lacks_device_memory_too(c, failure) for c in trial.request.candidates for failure in failures)
        failures += [outcome for outcome in trial.outcomes if outcome.verdict.lacks_device_memory]


@pytest.mark.parametrize("seed", range(3))
def test_a_search_goes_on_from_any_of_its_trials_to_the_same_end(seed):
    world = World(seed)
    winner, requests = world.tune(), [trial.request for trial in world.trials]
    for kept in (2, len(requests)):
        del world.trials[kept:]
        assert world.tune() == winner
        assert [trial.request for trial in world.trials] == requests


def roomy(**more):
    return World(1, capacity=10_000 * GiB, ranks=2, **more)


def test_the_fastest_wins_not_the_largest():
    world = roomy()
    world.speed = lambda candidate: (
        {2: 100}.get(candidate.micro_batch, 50) / (1 + (layout_of(candidate) != layout_of(world.problem.given)))
    )
    assert world.tune().micro_batch == 2


def test_a_tie_goes_to_the_one_with_more_free_memory():
    world = roomy(device="cpu")
    world.speed = lambda candidate: 100 + 0.01 * candidate.micro_batch if candidate.micro_batch in (2, 8) else 50
    world.need = lambda candidate: candidate.micro_batch * GiB
    assert world.tune().micro_batch == 2
    assert world.answer.ties > 0


def test_a_job_that_fits_is_not_changed_for_a_gain_within_the_noise():
    world = roomy(device="cpu")
    world.speed = lambda candidate: 15.7 if candidate == world.problem.given else 16.5
    world._noise, world.dice.gauss = 0.04, lambda mean, _: mean
    assert world.tune() == world.problem.given
    assert [trial.request.purpose for trial in world.trials].count(Purpose.CONFIRM) == 1


@pytest.mark.parametrize(("confirmed", "stays", "speedup"), [(95, True, 1), (120, False, 1.2)])
def test_the_gain_is_the_confirmations_and_not_the_sweeps(confirmed, stays, speedup):
    world = roomy(device="cpu")
    given, run = world.problem.given, world.run

    def with_a_lucky_sweep(request):
        other = 149 if request.purpose is Purpose.SWEEP else confirmed
        world.speed = lambda candidate: 100 if candidate == given else other
        return run(request)

    world.run = with_a_lucky_sweep
    assert (world.tune() == given) is stays
    result = conclude(world.answer, world.problem, world.trials)
    assert (result.speedup, result.samples_per_second) == (pytest.approx(speedup), 100 * speedup)
    assert any("looked faster" in note for note in result.notes) is stays
    assert len(world.trials) == 3 + stays


def test_a_job_that_fits_gets_no_other_engine_whose_gradients_cannot_be_compared():
    world = roomy()
    world.speed = lambda candidate: 200 if candidate.sharding != "none" else 100
    run = world.run

    def from_other_weights(request):
        run(request)
        trial = world.trials[-1]
        weights = (float(len(world.trials)) ** 2 * (request.launched.sharding != "none"),)
        gradient = Gradient(loss=1.0, norm=1.0, weights=weights)
        loop = trial.loop and dataclasses.replace(trial.loop, gradient=gradient)
        world.trials[-1] = dataclasses.replace(trial, gradient=gradient, loop=loop)
        return True

    world.run = from_other_weights
    given = world.problem.given
    for purpose, sharding in ((Purpose.AS_GIVEN, "none"), (Purpose.CONFIRM, "zero2")):
        world.run(Request(purpose=purpose, candidates=(given.replace(sharding=sharding),), window=given.accumulation))
    assert world.tune() == world.problem.given
    assert "could not be compared" in world.answer.left_out[LeftOut("other engines and kernels")]


def test_a_jobs_expandable_segments_are_left_on():
    world = roomy()
    world.problem = dataclasses.replace(world.problem, given=world.problem.given.replace(allocator="expandable"))
    world.tune()
    assert {trial.request.launched.allocator for trial in world.trials} == {"expandable"}
    assert "fragments" in world.answer.left_out[LeftOut("allocator", "default")]


PORT = {"verdict": Verdict.OUTSIDE_FAULT, "phase": "load", "reason": "port 29500: address already in use"}
NEVER_SEEN = {"verdict": Verdict.CRASHED, "phase": "load", "reason": "the licence server is down"}


@pytest.mark.parametrize("fault", [PORT, NEVER_SEEN])
@pytest.mark.parametrize("times", [1, 99])
def test_a_failure_that_no_config_caused_is_tried_once_more_and_then_stops_the_search(fault, times):
    def make():
        world = World(1, device="cpu", capacity=10 * GiB)
        world.need = lambda candidate: 3 * candidate.micro_batch * GiB
        return world

    undisturbed, world = make(), make()
    winner = undisturbed.tune()
    last = undisturbed.answer.confirmed.number - 1
    world.fault = lambda _: last <= len(world.trials) < last + times and fault
    assert world.tune() == (winner if times == 1 else None)
    assert [trial.request for trial in world.trials[last : last + 2]] == [undisturbed.trials[last].request] * 2
    if times > 1:
        assert len(world.trials) == last + 2
        result = conclude(world.answer, world.problem, world.trials)
        assert (result.status, result.reason.endswith(fault["reason"])) == ("unvetted", True)
        world.fault = lambda _: None
        assert world.tune() == winner


@pytest.mark.parametrize("need", [GiB, 2000 * GiB], ids=["fits as given", "too large as given"])
@pytest.mark.parametrize(
    ("pins", "reason"),
    [
        ({"sharding": ("zero2",)}, "no config can have sharding=zero2: ZeRO computes in 16 bits only with mixed"),
        ({"sharding": ("zero2", "zero3")}, "no config can have sharding=zero2,zero3: ZeRO computes in 16 bits"),
        ({"quantization": ("4bit",)}, "no config can have quantization=4bit: quantized weights cannot be trained"),
    ],
)
def test_a_pin_that_a_rule_bars_is_the_reason_and_memory_is_not(pins, reason, need):
    world = World(1, ranks=2, capacity=1000 * GiB, pins=pins)
    facts = world.problem.facts
    model = dataclasses.replace(facts.model, trainable_bits=16, frozen_bits=16)
    facts = dataclasses.replace(facts, model=model, trainer=dataclasses.replace(facts.trainer, bf16=False))
    world.problem = dataclasses.replace(world.problem, facts=facts)
    world.need = lambda _: need
    assert world.tune() is None
    result = conclude(world.answer, world.problem, world.trials)
    assert (result.status, result.advice) == ("nothing_fits", ["mend that, or change the --pin."])
    assert result.reason.startswith(reason)


def test_a_last_resort_that_crashes_does_not_hide_what_was_too_large():
    world = World(1, device="cpu", capacity=1000 * GiB)
    world.need = lambda _: 2000 * GiB
    own = world.problem.given.cutoff
    world.fault = lambda c: c.cutoff != own and {"verdict": Verdict.CRASHED, "reason": "IndexError"}
    assert world.tune() is None
    assert world.trials[-1].outcomes[-1].verdict is Verdict.CRASHED
    result = conclude(world.answer, world.problem, world.trials)
    assert result.status == "nothing_fits"
    assert result.reason.startswith("the last config that was too large is 1 × ")
    assert "IndexError" not in result.reason


def test_crashes_do_not_show_that_nothing_fits():
    world = World(1, device="cpu", capacity=10 * GiB, pins={"cutoff": (2048,), "optimizer": ("own",)})
    world.need = lambda candidate: 20 * GiB
    world.fault = lambda c: c.micro_batch < 4 and {"verdict": Verdict.CRASHED, "reason": "Signal 11 (SIGSEGV)"}
    assert world.tune() is None
    result = conclude(world.answer, world.problem, world.trials)
    assert result.status == "unvetted"
    assert "may fit, but it failed for another cause: Signal 11" in result.reason


@pytest.mark.parametrize("seed", range(12))
def test_nothing_fits_only_after_the_leanest_config_has_failed(seed):
    """However far out the prediction is: here it knows of next to no activations."""
    world = World(seed, device="cpu", capacity=4000 * GiB)
    unknown = dataclasses.replace(world.problem.facts.model, parameters=10**5, trainable=10**5, hidden=0, layers=0)
    world.problem = dataclasses.replace(world.problem, facts=dataclasses.replace(world.problem.facts, model=unknown))
    world.need = lambda c: 3000 * GiB * c.micro_batch * (2 if c.checkpointing == "off" else 1)
    world.loop = lambda _: LoopFacts(stop_understood=True, gradient=Gradient(loss=1.0, norm=1.0, weights=()))
    winner = world.tune()
    assert (winner.micro_batch, winner.checkpointing, world.answer.permitted) == (1, "on", True)


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        ({"gradient": Gradient(loss=0.0, norm=0.0, weights=())}, "it was zero on the samples"),
        ({"gradient": None}, "it was not finite"),
        ({"stop": None, "stop_understood": False}, "could not be seen when the loop would stop"),
    ],
)
def test_a_split_that_cannot_be_shown_to_train_alike_stays(seen, cause):
    world = roomy(device="cpu")
    world.speed = lambda candidate: 100 / candidate.micro_batch
    loop = world.loop
    world.loop = lambda launched: loop(launched) and dataclasses.replace(loop(launched), **seen)
    assert world.tune().micro_batch == world.problem.given.micro_batch
    assert cause in world.answer.left_out[LeftOut("micro_batch")]


def test_the_summary_keeps_to_what_matters_and_says_why_the_confirmation_took_more():
    world = World(1, ranks=1, capacity=10_000 * GiB)
    run = world.run

    def with_evaluation(request):
        run(request)
        trial = world.trials[-1]
        if request.purpose is Purpose.CONFIRM:
            (outcome,) = trial.outcomes
            memory = dataclasses.replace(outcome.memory, device_bytes=900 * GiB, peak_phase="eval")
            world.trials[-1] = dataclasses.replace(trial, outcomes=(dataclasses.replace(outcome, memory=memory),))
        return True

    world.run = with_evaluation
    world.tune()
    result = conclude(world.answer, world.problem, world.trials)
    assert result.left_out["sharding=fsdp_full"] == "FSDP needs several GPUs"
    assert "left out" not in summary.summary(result, "result")
    assert any("FSDP needs several GPUs" in text for _, text in summary.left_out(result, in_full=True))
    assert re.search("confirmation took 900 GiB and the sweep .*peak comes in evaluation", " ".join(result.notes))


def test_a_cutoff_is_lowered_only_as_far_as_needed():
    world = World(3, device="cpu", capacity=GiB, allowed=("cutoff",))
    world.need = lambda c: int(0.94 * GiB * c.micro_batch * c.cutoff / (0.4 * world.problem.given.cutoff))
    world.problem = dataclasses.replace(world.problem, facts=dataclasses.replace(world.problem.facts, model=None))
    assert world.tune().cutoff == world.problem.given.cutoff * 3 // 8
    assert world.answer.permitted


def test_an_engine_that_always_crashes_is_given_up_and_the_rest_is_kept():
    world = World(1, ranks=8, pins={"sharding": ("zero1", "zero2", "zero3", "fsdp_full")}, capacity=10_000 * GiB)
    world.fault = lambda c: (
        engine_of(c).name == "deepspeed" and {"verdict": Verdict.CRASHED, "phase": "load", "reason": "no nvcc"}
    )
    assert world.tune().sharding == "fsdp_full"
    assert sum(engine_of(trial.request.launched).name == "deepspeed" for trial in world.trials) <= 3


@pytest.mark.parametrize(
    ("reason", "sharding"),
    [("FIND was unable to find an engine to execute this computation", "zero2"), ("no nvcc", "fsdp_full")],
)
def test_a_crash_that_may_be_for_memory_does_not_condemn_a_layout(reason, sharding):
    world = roomy(pins={"sharding": ("zero2", "fsdp_full")})
    world.speed = lambda candidate: 200 if candidate.sharding == "zero2" else 1

    def fails_twice(candidate):
        is_early = sum(trial.request.launched.sharding == "zero2" for trial in world.trials) < 2
        crash = {"verdict": Verdict.CRASHED, "reason": reason, "may_lack_memory": may_lack_memory(reason)}
        return candidate.sharding == "zero2" and is_early and crash

    world.fault = fails_twice
    assert world.tune().sharding == sharding


def test_a_layout_whose_gradients_differ_is_rejected():
    world = roomy(pins={"sharding": ("zero2", "fsdp_full")})
    world.norm = lambda candidate: 0.34 if candidate.sharding == "zero2" else 1.0
    world.speed = lambda candidate: 200 if candidate.sharding == "zero2" else 1
    assert world.tune().sharding == "fsdp_full"
    assert "gradient norm was 0.34 against 1" in world.answer.left_out[LeftOut("sharding", "zero2")]


def test_the_eval_batch_is_lowered_when_evaluation_does_not_fit():
    world = roomy(device="cpu")
    world.problem = dataclasses.replace(world.problem, given=world.problem.given.replace(eval_batch=8))
    too_large = {"verdict": Verdict.DEVICE_OOM, "phase": "eval"}
    run = world.run

    def with_evaluation(request):
        evaluates = request.purpose in (Purpose.AS_GIVEN, Purpose.CONFIRM)
        world.fault = lambda candidate: evaluates and candidate.eval_batch > 1 and too_large
        return run(request)

    world.run = with_evaluation
    assert world.tune().eval_batch == 1


def test_checkpoints_keep_the_split_and_the_layout():
    world = roomy()
    world.problem = dataclasses.replace(world.problem, resumed=world.problem.given)
    world.speed = lambda candidate: 100 / candidate.micro_batch
    assert world.tune().micro_batch == world.problem.given.micro_batch
    assert "checkpoints" in world.answer.left_out[LeftOut("micro_batch")]


def test_when_time_is_short_it_confirms_what_it_has_and_when_it_is_up_it_claims_nothing():
    world = roomy()
    assert world.tune(hurried=lambda: True) == world.problem.given
    assert len(world.trials) == 2
    world = roomy()
    assert world.tune(run=lambda request: False) is None
    assert world.answer.unfinished


@pytest.mark.parametrize("peer", ["grid", "TPE"])
def test_another_sampler_runs_through_the_same_search_in_silence(peer, capfd, recwarn):
    world = roomy(device="cpu")
    world.speed = lambda candidate: 100 / candidate.micro_batch
    space = Space(world.problem)
    grid = optuna.samplers.GridSampler(values_by_knob(space.candidates(space.tiers[0])), seed=0)
    sampler = grid if peer == "grid" else optuna.samplers.TPESampler(seed=0)
    optuna.logging._reset_library_root_logger()  # its handler holds the stderr of the time when it was made
    assert world.tune(make_sampler=lambda *_: sampler).micro_batch == 1
    assert "on" in {o.candidate.checkpointing for trial in world.trials for o in trial.outcomes}
    assert (capfd.readouterr(), list(recwarn), optuna.logging.get_verbosity()) == (("", ""), [], optuna.logging.INFO)


# No prediction knows of these.
KEPT_LAYERS = Knob(name="kept_layers", domain=Numbers(least=0, to_try=lambda _: (0, 4, 8), memory=1))
THREADS = Knob(name="threads", domain=Numbers(least=0, to_try=lambda _: (0, 2, 8)), cost=Cost(speed_doubt=0.2))
LORA_RANK = Knob(
    name="lora_rank",
    domain=Numbers(to_try=lambda _: (8, 128, 32, 16), memory=1),
    effect=Effect.TRAINING,
    harm=Harm(rank=15, describe=lambda *_: "smaller adapters"),
)


@pytest.fixture
def world_with(monkeypatch):
    def make(knob, own, seed, **options):
        monkeypatch.setitem(KNOBS, knob.name, knob)
        layout_of.cache_clear()
        world = World(seed, device="cpu", capacity=10_000 * GiB, **options)
        world.problem = dataclasses.replace(world.problem, given=world.problem.given.replace(**{knob.name: own}))
        return world

    yield make
    layout_of.cache_clear()


@pytest.mark.parametrize("seed", range(6))
def test_a_new_number_is_lowered_to_fit_before_the_training_is_changed(world_with, seed):
    world = world_with(KEPT_LAYERS, 8, seed)
    most, need = (0, 4)[seed % 2], world.need
    world.need = lambda c: need(c) + world.capacity * (c["kept_layers"] > most)
    assert world.tune()["kept_layers"] <= most and world.answer.permitted
    assert len(world.trials) <= 8


@pytest.mark.parametrize("seed", range(6))
def test_a_new_number_is_searched_for_speed(world_with, seed):
    own, best = random.Random(seed).sample((0, 2, 8), 2)
    world = world_with(THREADS, own, seed)
    speed = world.speed
    world.speed = lambda c: speed(c) * (1.3 if c["threads"] == best else 1)
    assert world.tune()["threads"] == best


def test_a_number_stays_if_the_job_lacks_or_fixes_it_and_one_that_is_ignored_costs_only_that_value(world_with):
    assert world_with(THREADS, None, 1).tune()["threads"] is None
    world = world_with(THREADS, 0, 1)
    world.speed = lambda c: 100 + 20 * c["threads"]
    world.fault = lambda c: c["threads"] == 8 and {"verdict": Verdict.NOT_APPLIED, "blame": ("threads",), "reason": "4"}
    assert (world.tune()["threads"], world.answer.left_out[LeftOut("threads", "8")]) == (2, "4")
    constraints = JobConstraints(fixed={"threads": Obstacle("it is in code", "free it")})
    world.problem = dataclasses.replace(world.problem, constraints=constraints)
    assert (world.tune()["threads"], world.answer.left_out[LeftOut("threads")]) == (0, "it is in code; free it")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"allowed": ("lora_rank",)}, {"pins": {"lora_rank": (8, 16, 32)}}])
def test_a_new_number_that_changes_the_training_is_lowered_only_to_fit_and_with_leave(world_with, seed, options):
    world = world_with(LORA_RANK, 64, seed, **options)
    world.speed = lambda c: 1000 / c["lora_rank"]
    assert world.tune()["lora_rank"] == (32 if "pins" in options else 64) and world.answer.permitted

    world = world_with(LORA_RANK, 64, seed, **options)
    most, need = (8, 16, 32)[seed], world.need
    world.need = lambda c: need(c) + world.capacity * (c["lora_rank"] > most)
    assert training_of(world.tune()) == training_of(world.problem.given.replace(lora_rank=most))
    assert world.answer.permitted is bool(options)


def test_checkpoints_keep_a_cutoff_that_was_lowered():
    world = roomy(device="cpu", allowed=("cutoff",))
    resumed = world.problem.given.replace(cutoff=world.problem.given.cutoff // 2)
    world.problem = dataclasses.replace(world.problem, resumed=resumed)
    assert world.tune().cutoff == resumed.cutoff


def test_no_launch_is_repeated_when_even_the_jobs_own_layout_is_refused():
    world = World(2, device="cpu")
    refusal = {"verdict": Verdict.TRAINS_DIFFERENTLY, "phase": "load", "blame": ("engine",)}
    world.fault = lambda candidate: candidate != world.problem.given and refusal
    world.tune()
    assert len({trial.request for trial in world.trials}) == len(world.trials)
    assert not world.answer.unfinished


def test_a_pinned_eval_batch_that_the_script_ignores_ends_the_search():
    world = roomy(device="cpu", pins={"eval_batch": (2,)})
    ignored = {"verdict": Verdict.NOT_APPLIED, "phase": "load", "blame": ("eval_batch",)}
    world.fault = lambda candidate: candidate.eval_batch == 2 and ignored
    assert world.tune() is None
    assert len(world.trials) == 2


def test_a_job_gets_no_other_sharding_before_its_own_has_been_tried():
    roomy = World(22, ranks=2)
    given = roomy.problem.given
    lean = given.replace(micro_batch=1, accumulation=given.samples_per_rank, checkpointing="on")
    world = World(22, ranks=2, capacity=int(roomy.need(lean) / 0.95 / 0.97))
    predicted = world.speed
    world.speed = lambda c: predicted(c) * (1.15 if c.sharding == "none" else 1)  # a slow link between the GPUs
    assert world.tune().sharding == "none"


def test_a_batch_that_fits_without_checkpointing_gets_none_even_if_the_clock_cannot_tell():
    world = World(1, device="cpu", capacity=10**6 * GiB, ranks=1)
    given = world.problem.given
    plain = given.replace(micro_batch=given.micro_batch // 2, accumulation=2 * given.accumulation)
    partial = plain.replace(checkpointing="every_2")
    world.speed = lambda candidate: 100 if candidate in (plain, partial) else 50
    world.run(Request(purpose=Purpose.AS_GIVEN, candidates=(given,), window=given.accumulation))
    world.run(Request(purpose=Purpose.SWEEP, candidates=(partial, plain), window=plain.accumulation))
    assert world.tune() == plain


def test_a_loss_that_depends_on_the_split_still_gets_the_other_knobs():
    world = World(1, device="cpu", capacity=10 * GiB)
    given = world.problem.given
    world.need = lambda c: (20 if (c.micro_batch, c.checkpointing) == (given.micro_batch, "off") else 1) * GiB
    world.norm = lambda candidate: float(candidate.micro_batch)
    assert world.tune() == given.replace(checkpointing=f"every_{min(world.problem.model.layers // 2, 8)}")
    assert "--allow micro_batch" in world.answer.left_out[LeftOut("micro_batch")]


def test_where_only_another_split_fits_and_the_loss_depends_on_it_that_is_the_reason_given():
    world = World(1, device="cpu", capacity=10 * GiB)
    world.need = lambda c: (20 if c.micro_batch == world.problem.given.micro_batch else 1) * GiB
    world.norm = lambda candidate: float(candidate.micro_batch)
    assert world.tune() is None
    result = conclude(world.answer, world.problem, world.trials)
    assert result.status == "nothing_fits" and "depends on the split" in result.reason
    assert result.advice[0].startswith("--allow micro_batch")

    world.problem = dataclasses.replace(world.problem, options=Options(allowed=("micro_batch",)))
    assert world.tune().micro_batch < world.problem.given.micro_batch
    result = conclude(world.answer, world.problem, world.trials)
    assert result.changes_training == ["micro_batch"] and "depend on the micro-batch" in result.unchecked["gradients"]


def test_a_speed_from_one_step_is_not_shown_as_exact():
    shown = [
        phrases.speed(Speed(samples_per_second=2, tokens_per_second=None, uncertainty=own)) for own in (0.0, 0.031)
    ]
    assert shown == ["2 samples/s (one step)", "2 samples/s ± 3.1%"]


@pytest.mark.parametrize(
    ("lengths", "room", "pins", "allocator", "warned"),
    [
        (((8, 1), (512, 1)), 1.1, {}, "expandable", False),
        (((8, 1), (512, 1)), 1.1, {"allocator": ("default",)}, "default", True),
        (((8, 1), (512, 1)), 2.0, {}, "default", False),
        (((512, 2),), 1.1, {}, "default", False),
    ],
)
def test_uneven_batches_near_the_limit_get_expandable_segments(lengths, room, pins, allocator, warned):
    roomy = World(3, ranks=1)
    given = roomy.problem.given
    pins = {"micro_batch": (given.micro_batch,), "checkpointing": ("off",), **pins}
    world = World(3, ranks=1, capacity=room * roomy.need(given), pins=pins)
    facts = world.problem.facts
    facts = dataclasses.replace(facts, data=dataclasses.replace(facts.data, lengths=lengths))
    world.problem = dataclasses.replace(world.problem, facts=facts)
    assert (world.tune().allocator, world.answer.may_fragment, len(world.trials)) == (allocator, warned, 2)


def short_job(steps, **options):
    """Its first sweep leaves other layouts that may well be faster."""
    world = World(5, ranks=8, capacity=10_000 * GiB, pins={"sharding": ("zero1", "zero2", "fsdp_grad")}, **options)
    facts = dataclasses.replace(world.problem.facts, trainer=TrainerFacts(bf16=True, max_steps=steps))
    world.problem = dataclasses.replace(world.problem, facts=facts)
    world.speed = lambda candidate: 1000 * (1 + (engine_of(candidate).name == "fsdp"))
    world.tune()
    return len(world.trials), world.answer.not_worth_more


def test_a_short_job_gets_fewer_launches_unless_a_time_budget_asks_for_more():
    (few, stopped), (more, also_stopped) = short_job(2), short_job(10**6)
    assert few < more <= 8 and stopped and not also_stopped
    assert short_job(2, time_budget_seconds=600) == (more, False)


def test_an_earlier_result_leads_to_a_layout_that_the_prediction_would_not_try_first():
    def world():
        made = roomy()
        made.speed = lambda c: made._prior.speed(c) * (4 if c.sharding == "zero3" else 1)
        return made

    earlier = world()
    for sharding in ("none", "zero3"):
        candidate = earlier.problem.given.replace(sharding=sharding)
        earlier.run(Request(purpose=Purpose.CONFIRM, candidates=(candidate,), window=candidate.accumulation))
    cold, warm = world(), world()
    cold.tune()
    warm.tune(warm_starts=lambda _: [WarmStart(tuple(trial.outcomes[0] for trial in earlier.trials))])
    assert (cold.trials[1].request.launched.sharding, warm.trials[1].request.launched.sharding) != ("zero3", "zero3")
    assert warm.trials[1].request.launched.sharding == warm.answer.confirmed.request.launched.sharding == "zero3"


@pytest.mark.parametrize("error", [0.4, 2.5])
@pytest.mark.parametrize("seed", range(4))
def test_a_wrong_prediction_never_costs_the_answer(seed, error):
    world = World(seed)
    world._activations *= error
    leanest = min(map(world.need, Space(world.problem).candidates(Space(world.problem).tiers[0])))
    tight = World(seed, capacity=1.08 * leanest)
    tight._activations *= error
    assert tight.fits(tight.tune()) and tight.answer.permitted


def test_a_belief_learns_a_line_and_a_bound():
    belief = BayesianLinearModel()
    for size in (1, 2):
        belief.learn({"base": 10, "slope": 10 * size}, 3 + 2 * size, 0.01)
    mean, deviation = belief.at({"base": 10, "slope": 80})
    assert (mean, deviation) == (pytest.approx(19, abs=0.01), pytest.approx(0.092, abs=0.005))
    belief.learn({"other": 1}, 0, 1e-6, side=1)
    assert belief.at({"other": 1}) == pytest.approx((0.7979, 0.6028), abs=1e-3)  # the half-normal distribution


@pytest.mark.parametrize(
    ("seconds", "undecided"),
    [
        ({0: [1.0, 1.0], 1: [1.5, 1.5]}, []),
        ({0: [1.0, 1.3, 0.8], 1: [1.1, 0.9, 1.2], 2: [3.0, 3.1, 2.9]}, [0, 1]),
        ({0: [1.0, 1.01, 0.99] * 4, 1: [1.0, 1.005, 0.995] * 4}, []),
        ({0: [1.0] * 5 + [9.0], 1: [1.2] * 6}, []),
        ({0: [1.0], 1: []}, []),
        ({0: [1.0], 1: [1.04]}, [0, 1]),
        ({0: [1.0], 1: [1.04], 2: [2.0, 2.01, 1.99] * 2}, []),  # the third has shown that the machine is quiet
        ({0: [1.0], 1: [1.04], 2: [2.0, 2.2, 1.8] * 2}, [0, 1]),
    ],
)
def test_timing_goes_on_until_the_leader_is_clear_or_the_gap_does_not_matter(seconds, undecided):
    assert close_calls.undecided(seconds) == undecided


@pytest.mark.parametrize("seed", [10, 22, 34, 46])
def test_a_model_of_unknown_shape_gets_its_proposal_without_crawling(seed):
    world = World(seed)
    unknown = dataclasses.replace(world.problem.facts.model, hidden=0, layers=0)
    world.problem = dataclasses.replace(world.problem, facts=dataclasses.replace(world.problem.facts, model=unknown))
    assert (world.tune() is not None) == any(map(world.fitting, Space(world.problem).tiers))
    assert len(world.trials) <= 14


@pytest.mark.parametrize("seed", range(25))
def test_after_a_late_failure_the_winner_survives_40_percent_more(seed):
    """The failure is a sample whose activations just overfill the GPU."""
    world = World(seed, ranks=2, pins={"sharding": ("zero2",), "offload": ("none",), "cutoff": (512,)})
    world.capacity = world.need(world.problem.given.replace(sharding="zero2", cutoff=512)) * 2
    device = dataclasses.replace(world.problem.facts.device, capacity_bytes=world.capacity)
    world.problem = dataclasses.replace(world.problem, facts=dataclasses.replace(world.problem.facts, device=device))
    failed = world.tune()
    failure = LateFailure(candidate=failed, verdict=Verdict.DEVICE_OOM)
    world.problem = dataclasses.replace(world.problem, late_failures=(failure,))
    winner = world.tune()
    assert (winner.samples_per_rank, training_of(winner)) == (failed.samples_per_rank, training_of(failed))
    assert winner.allocator == "expandable"

    while world.need(failed) <= world.capacity:
        world._activations *= 1.02
    world._activations *= 1.4
    assert world.need(winner) <= world.capacity
