"""The knobs that split sequences, save padding or recomputation, and speed up loading: their rules and their files."""

import dataclasses
import json
import random

import pytest
import torch
import yaml

from autofit.core.answer import Foregone
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import DataWait, Flag, Gradient
from autofit.core.result import LeftOut
from autofit.core.trial import Purpose
from autofit.core.units import GiB
from autofit.job import unlaunched
from autofit.knobs import KNOBS
from autofit.predict.prior import Prior
from autofit.probe.measure import batch_form
from autofit.search import foregone
from autofit.search.policy import _is_pointless
from autofit.search.rules import objection
from autofit.search.space import Space
from autofit.store import run_script
from tests.unit.test_search import World

DEFAULTS = {knob.name: knob.default for knob in KNOBS.values() if knob.default is not None}
LONG_TAIL = ((128, 700), (512, 250), (2048, 49), (8192, 1))
# Large enough for the GPU to set the pace, and not the host.
LARGE = {"parameters": 7 * 10**9, "trainable": 7 * 10**9, "hidden": 4096, "layers": 32, "intermediate": 11008}
RING = {"sequence_split": 2, "sharding": "fsdp_full"}


def text_world(seed, ranks=4, trainer=None, model=None, data=None, **options):
    """A job that has every new knob, on long-tailed lengths."""
    world = World(seed, ranks=ranks, **options)
    facts = world.problem.facts
    text = {"is_text": True, "width_multiple": 16, "longest": 8192, "lengths": LONG_TAIL, "orders": ("a", "b")}
    facts = dataclasses.replace(
        facts,
        trainer=dataclasses.replace(facts.trainer, **trainer or {}),
        model=dataclasses.replace(facts.model, **{"attends_fully": True, "heads": 16, "key_heads": 8, **(model or {})}),
        data=dataclasses.replace(facts.data, **text | (data or {})),
    )
    given = world.problem.given.replace(**DEFAULTS, cutoff=8192)
    world.problem = dataclasses.replace(world.problem, facts=facts, given=given)
    world._prior = Prior(world.problem)

    def loop(launched):
        if not launched.has_update_of(given):
            return None
        gradient = Gradient(loss=1.0, norm=1.0, weights=())
        uneven = Gradient(loss=1.0, norm=world.uneven_norm(launched), weights=())
        whole = World.loop(world, given)
        return dataclasses.replace(whole, gradient=gradient, uneven_gradient=uneven, uneven_samples="a")

    world.loop = loop
    world.uneven_norm = lambda launched: 1.0
    return world


@pytest.mark.parametrize("seed", range(6))
def test_in_the_larger_space_the_answer_fits_keeps_the_batch_and_takes_few_launches(seed):
    world = text_world(seed, ranks=(1, 2, 4)[seed % 3], capacity=80 * GiB)
    winner = world.tune()
    problem = world.problem
    assert world.fits(winner) and world.answer.permitted
    assert problem.topology.batch_of(winner) == problem.global_batch
    assert len(world.trials) <= 8


def test_a_ring_comes_before_any_cutoff_and_raises_the_accumulation():
    world = text_world(1, capacity=80 * GiB)
    world.need = lambda c: 200 * GiB * c.micro_batch * c.cutoff // 8192 // c.sequence_ranks
    winner = world.tune()
    assert (winner["sequence_split"], winner.cutoff, world.answer.permitted) == (4, 8192, True)
    assert winner.accumulation == 4 * world.problem.given.samples_per_rank


def test_a_ring_is_tried_for_speed_only_with_less_than_a_sample_for_each_gpu():
    whole = Candidate(micro_batch=2, accumulation=4, sequence_split=1)
    small, large = (whole.replace(**RING, micro_batch=size, accumulation=16 // size) for size in (1, 8))
    assert (_is_pointless(small, [whole]), _is_pointless(large, [whole])) == (False, True)
    assert not _is_pointless(large, [small])


@pytest.mark.parametrize("gib", [52, 60])
def test_a_ring_that_is_slower_than_predicted_does_not_win_unopposed(gib):
    world = text_world(1, ranks=4, capacity=gib * GiB, model=LARGE, data={"lengths": ((8192, 1000),)})
    predicted = world.speed
    world.speed = lambda c: predicted(c) / (1.5 if c.sequence_ranks > 1 else 1)
    assert world.tune()["sequence_split"] == 1


def test_padding_that_changes_the_gradient_only_on_uneven_samples_is_given_up():
    world = text_world(1, ranks=1, capacity=800 * GiB)
    assert world.tune()["padding"] != "usual"
    world = text_world(1, ranks=1, capacity=800 * GiB)
    world.uneven_norm = lambda launched: 1.0 if launched["padding"] == "usual" else 1.2
    winner = world.tune()
    assert winner["padding"] == "usual"
    assert "on the same samples" in world.answer.left_out[LeftOut("padding", "none")]
    assert Purpose.CONFIRM in {t.request.purpose for t in world.trials if t.request.launched["padding"] != "usual"}


@pytest.mark.parametrize(
    ("job", "knobs", "reason"),
    [
        ({}, RING, None),
        ({}, {"sequence_split": 2}, "needs FSDP2"),
        ({}, RING | {"sequence_split": 3}, "divide the number of GPUs"),
        ({}, RING | {"padding": "none"}, "the usual padding"),
        ({"model": {"attends_fully": False}}, RING, "sliding window"),
        ({"data": {"needs_mask": True}}, RING, "left-padded"),
        ({"data": {"sequences": 2}}, RING, "one sequence of text"),
        ({"data": {"width_multiple": 2}}, RING, "twice the split"),
        ({"data": {"has_positions": True}}, {"ulysses_split": 4, "sharding": "zero2"}, None),
        ({}, {"ulysses_split": 4, "sharding": "zero2"}, "position_ids"),
        ({}, {"padding": "rebalanced"}, None),
        ({"trainer": {"data_seed": 1}}, {"padding": "rebalanced"}, "seed 42"),
        ({"trainer": {"dataloader_drop_last": True}}, {"padding": "rebalanced"}, "drops no batch"),
        ({"trainer": {"sums_tokens": False}}, {"padding": "rebalanced"}, "mean over the tokens"),
        ({"data": {"lengths": ((8000, 5), (8192, 5))}}, {"padding": "none"}, "equally long"),
        ({}, {"sharding": "zero3", "offload": "optimizer", "offload_percent": 25}, None),
        ({}, {"sharding": "zero2", "offload": "optimizer", "offload_percent": 25}, "only ZeRO-3"),
    ],
)
def test_what_is_left_out_and_why(job, knobs, reason):
    problem = text_world(1, **job).problem
    found = objection(problem.given.replace(**knobs), problem)
    assert found is None if reason is None else reason in found


def test_choosing_one_knob_after_the_other_finds_what_all_combinations_would():
    problem = text_world(2).problem
    space = Space(problem)
    layouts = set(space.layouts(problem.given))
    values = {name: KNOBS[name].values_to_search(problem) for name in space._free if problem.given[name] is not None}
    dice = random.Random(0)
    drawn = [dice.choice(list(layouts)).replace(**{name: dice.choice(values[name])}) for name in [*values] * 100]
    assert 0.2 < sum(layout in layouts for layout in drawn) / len(drawn) < 0.8
    assert all((layout in layouts) == (objection(layout, problem) is None) for layout in drawn)


@pytest.mark.parametrize(
    ("wait", "host_gib", "workers"),
    [
        (None, 1024, [0]),
        ({}, 1024, [0, 6]),
        ({"cores": 16}, 1024, [0, 4]),
        ({}, 4 * 16, [0, 2]),
        ({"is_repeatable": False}, 1024, [0]),
    ],
)
def test_workers_are_raised_after_a_wait_within_the_cores_and_the_memory(wait, host_gib, workers):
    problem = text_world(1).problem
    seen = {"share": 0.79, "workers": 0, "is_repeatable": True, "cores": 64, "rank_bytes": 4 * GiB}
    facts = dataclasses.replace(problem.facts, data_wait=None if wait is None else DataWait(**seen | wait))
    problem = dataclasses.replace(problem, facts=facts, host_bytes=host_gib * GiB)
    assert sorted({layout["workers"] for layout in Space(problem).layouts(problem.given)}) == workers


def test_each_lever_is_predicted_to_do_what_it_is_for():
    problem = text_world(1, model=LARGE).problem
    prior = Prior(problem)
    own = problem.given.replace(micro_batch=4, accumulation=4, attention="flash", sharding="zero3")

    def peak(**changes):
        return max(map(sum, prior.moments(own.replace(**changes))))

    for knobs in (
        [{"checkpointing": value} for value in ("off", "every_4", "every_2", "selective", "on")],
        [{"offload": "optimizer", "offload_percent": percent} for percent in (25, 75, 100)],
        [{"sharding": "fsdp_full", "sequence_split": size, "accumulation": 4 * size} for size in (2, 4)],
    ):
        peaks = [peak(**changes) for changes in knobs]
        speeds = [prior.speed(own.replace(**changes)) for changes in knobs]
        assert peaks == sorted(set(peaks), reverse=True) and speeds == sorted(set(speeds), reverse=True)
    assert peak(padding="none") < peak()
    assert prior.speed(own.replace(padding="none")) > prior.speed(own.replace(padding="rebalanced")) > prior.speed(own)


def test_packing_grouping_and_tf32_are_advised_only_where_they_would_gain():
    def advised(world, **knobs):
        problem = world.problem
        device = dataclasses.replace(problem.facts.device, capability=8)
        facts = dataclasses.replace(problem.facts, device=device, **knobs)
        problem = dataclasses.replace(problem, facts=facts)
        return set(foregone.gains(problem.given, problem, Prior(problem)))

    assert advised(text_world(1, model=LARGE)) == {Foregone.PACKING, Foregone.GROUPING}
    even = {"lengths": ((8192, 1000),)}
    assert advised(text_world(1, model=LARGE, data=even)) == set()
    assert advised(text_world(1, model=LARGE, data=even, trainer={"bf16": False}), mixed_precision="no") == {
        Foregone.TF32
    }


@pytest.mark.parametrize(
    ("mask", "positions", "labels", "needs_mask"),
    [
        ([1, 1, 1, 0], None, [5, 5, 5, -100], False),
        ([0, 1, 1, 1], None, [-100, 5, 5, 5], True),
        ([1, 1, 2, 2], None, [5, 5, 5, 5], True),
        ([1, 1, 1, 0], [0, 1, 2, 0], [5, 5, 5, -100], False),
        (None, [0, 1, 0, 1], [5, 5, -100, 5], True),
    ],
)
def test_a_batch_needs_its_mask_if_a_target_follows_padding_or_another_sample(mask, positions, labels, needs_mask):
    rows = {"input_ids": [5] * 4, "labels": labels, "attention_mask": mask, "position_ids": positions}
    batch = {key: torch.tensor([row]) for key, row in rows.items() if row}
    assert batch_form.needs_mask(batch) is needs_mask


def flags(*names):
    return tuple(Flag(names=(f"--{name}",), dest=name) for name in names)


def test_a_ring_is_written_to_accelerates_yaml_or_to_variables_and_can_be_taken_out_again(desk):
    desk.file("a.yaml", "distributed_type: MULTI_GPU\nnum_processes: 8\n")
    taken = flags("gradient_accumulation_steps", "pad_to_multiple_of", "accelerator_config")
    ring = {"ranks": 8, "flags": taken, "sharding": "fsdp_full", "sequence_split": 4, "accumulation": 4}
    written = desk.write(desk.job("accelerate launch --config_file a.yaml t.py --pad_to_multiple_of 12"), **ring)
    sizes = {"parallelism_config_cp_size": 4, "parallelism_config_dp_shard_size": 2}
    assert yaml.safe_load(written.files["a.yaml"])["parallelism_config"] == sizes
    words = dict(zip(written.command, written.command[1:], strict=False))
    assert (words["--pad_to_multiple_of"], words["--gradient_accumulation_steps"]) == ("24", "4")
    assert json.loads(words["--accelerator_config"]) == {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    by_variables = desk.write(desk.job("torchrun --nproc_per_node 8 t.py"), **ring, out="other")
    for again in map(desk.reread, (written, by_variables)):
        assert unlaunched.read(again).given["sequence_split"] == 4
        own = {"sharding": "fsdp_full", "sequence_split": 4}
        plain = desk.write(again, own=own, ranks=8, sequence_split=1, out="plain")
        assert "parallelism" not in str([plain.files, plain.environment]).lower()


def test_run_sh_keeps_a_ring_that_the_job_has_in_its_variables(desk):
    ring = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": "4"}
    desk.env |= ring
    written = desk.write(desk.job("torchrun --nproc_per_node 4 t.py"), own={"sequence_split": 4}, ranks=4)
    assert ring.items() <= run_script.variables(written, desk.env).items()


def test_other_padding_leaves_the_jobs_own_sampler_alone(desk):
    taken = flags("padding_free", "train_sampling_strategy")
    job = desk.job("python t.py --train_sampling_strategy group_by_length")
    assert desk.write(job, flags=taken, padding="none").command[2:4] == ["--train_sampling_strategy", "group_by_length"]
    job = desk.job("python t.py --padding_free false --train_sampling_strategy batch_rebalance")
    assert Candidate(job.stated())["padding"] == "rebalanced"
    written = desk.write(job, flags=taken, padding="none")
    assert written.command[2:6] == ["--padding_free", "true", "--train_sampling_strategy", "random"]


def test_a_part_of_the_optimizer_is_offloaded_in_sub_groups_that_are_small_enough(desk):
    desk.file("ds.json", json.dumps({"zero_optimization": {"stage": 3}}))
    job = desk.job("torchrun --nproc_per_node 2 t.py --deepspeed ds.json")
    written = desk.write(job, own={"sharding": "zero3"}, offload="optimizer", offload_percent=25)
    zero = json.loads(written.files["ds.json"])["zero_optimization"]
    assert (zero["offload_optimizer"]["ratio"], zero["sub_group_size"]) == (0.25, 10**8 // 2 // 32)
    assert unlaunched.read(desk.reread(written)).given["offload_percent"] == 25


def job_with_ratio(desk, ratio):
    offload = {"device": "cpu", "ratio": ratio}
    desk.file("ds.json", json.dumps({"zero_optimization": {"stage": 3, "offload_optimizer": offload}}))
    return desk.job("torchrun --nproc_per_node 2 t.py --deepspeed ds.json")


def test_a_ratio_in_quotes_is_read_as_deepspeed_reads_it(desk):
    assert unlaunched.read(job_with_ratio(desk, "0.25")).given["offload_percent"] == 25


@pytest.mark.parametrize("ratio", [float("nan"), float("inf"), 25, -0.5, "half", [0.5]])
def test_a_ratio_that_deepspeed_refuses_is_named(desk, ratio):
    with pytest.raises(UsageError, match=r"ds\.json, line 1: offload_optimizer's ratio cannot be"):
        job_with_ratio(desk, ratio)


@pytest.mark.parametrize("size", ["0", "-2", "2.5", "four"])
def test_a_split_that_accelerate_refuses_is_named(desk, size):
    block = f"parallelism_config:\n  parallelism_config_cp_size: {size}\n"
    desk.file("a.yaml", f"distributed_type: FSDP\nnum_processes: 8\n{block}")
    with pytest.raises(UsageError, match=r"a\.yaml, line 4: cp_size cannot be"):
        desk.job("accelerate launch --config_file a.yaml t.py")


def test_partial_checkpointing_is_read_without_a_launch(desk):
    desk.file("x.yaml", "gradient_checkpointing: true\ngradient_checkpointing_kwargs:\n  every_n_layers: 4\n")
    assert unlaunched.read(desk.job("python t.py --config x.yaml")).given.checkpointing == "every_4"
