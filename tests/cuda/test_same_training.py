"""A job that is moved to another engine learns the same, or the move is refused."""

import json

import pytest

from tests.cuda.jobs import TINY, pins
from tests.project import QUIET

pytestmark = pytest.mark.slow
TWO = "torchrun --nproc_per_node 2"
UNCHANGED = {"cutoff": 64, "optimizer": "own"}


def test_ddp_zero_3_and_fsdp_reach_the_same_loss(project_on, tiny_model, record_property):
    project = project_on(2, 8)
    settings = "--max_steps 20 --logging_steps 1 --learning_rate 1e-2 --max_grad_norm 0.5"
    job = f"tiny.py {QUIET} --model_name_or_path {tiny_model} {settings} --per_device_train_batch_size 4 --rows 32"
    losses = {}
    for sharding, size in {"none": 4, "zero3": 2, "fsdp_full": 1}.items():
        project.autofit(f"launch {pins(sharding=sharding, micro_batch=size)} {job}")
        history = json.loads(project.read("output/trainer_state.json"))["log_history"]
        losses[sharding] = [entry["loss"] for entry in history if "loss" in entry]
    record_property("last_losses", {sharding: curve[-1] for sharding, curve in losses.items()})
    assert losses["none"][19] < 0.9 * losses["none"][0]
    assert losses["zero3"] == pytest.approx(losses["none"], rel=1e-3)
    assert losses["fsdp_full"] == pytest.approx(losses["none"], rel=1e-3)


def refusal(project, options, job):
    result = project.autofit(f"tune {options} -- {job}", expect=3).result
    assert result["as_given"]["verdict"] == "fits"
    assert project.outcomes()[-1]["verdict"] == "trains_differently"
    return project.outcomes()[-1]["reason"]


def test_a_plain_loops_own_clipping_goes_into_the_deepspeed_config(project_on):
    options = f"--map micro_batch=--per-gpu {pins(sharding='zero2', micro_batch=8)}"
    project = project_on(2, 8)
    result = project.autofit(f"tune {options} -- {TWO} loop.py --clip 0.25").result
    assert "gradients" in result["checked"]
    assert json.loads(project.read("result/config/deepspeed.json"))["gradient_clipping"] == 0.25


def test_sgd_is_not_moved_to_optimizer_offload(project_on):
    options = pins(sharding="zero2", offload="optimizer", micro_batch=8, **UNCHANGED)
    assert "the job's own is sgd" in refusal(project_on(2, 8), options, f"{TWO} {TINY} --optim sgd")


def test_a_bf16_model_is_not_moved_from_fsdp_to_ddp(project_on):
    job = f"{TWO} {TINY} --dtype bfloat16 --bf16 --fsdp full_shard"
    reason = refusal(project_on(2, 8), pins(micro_batch=8, **UNCHANGED), job)
    assert reason == "the master weights have 16 bits; the job's own have 32"
