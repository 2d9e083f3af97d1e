"""Sharding and offload through DeepSpeed's own JSON and Lightning's strategy, on emulated GPUs, with true values."""

import json
import re
import textwrap

import pytest

from tests.cuda.jobs import pins
from tests.loops.kinds import GPUS
from tests.project import GiB

DEEPSPEED = "deepspeed --num_gpus 2 deepspeed_api.py --deepspeed_config deepspeed.json --epochs 1 --tokens 16"
LIGHTNING = "python lightning_cli.py fit --config lightning.yaml --data.tokens 16 --trainer.max_epochs 1"
slow = pytest.mark.slow


@pytest.fixture
def project(new_project):
    return new_project(GPUS, 16 * GiB)


def in_force(project, result):
    knobs = project.trials()[result["confirmed_in_trial"] - 1]["facts"]["knobs"]
    return knobs["sharding"], knobs["offload"]


def edit(project, name, *pairs):
    text = project.read(name)
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    project.write(name, text)


@pytest.mark.parametrize(
    ("sharding", "offload"),
    [("zero2", "optimizer"), pytest.param("zero1", "none", marks=slow), pytest.param("zero3", "full", marks=slow)],
)
def test_the_users_json_gets_the_stage_the_offload_and_the_batch(project, sharding, offload):
    project.write("deepspeed.json", "\ufeff" + project.read("deepspeed.json").replace("\n", "\r\n"))
    result = project.tune(DEEPSPEED, pins(sharding=sharding, offload=offload, micro_batch=4))
    assert in_force(project, result) == (sharding, offload)
    assert {"eval", "save", "gradients"} <= set(result["checked"])
    written = json.loads(project.read("result/config/deepspeed.json").removeprefix("\ufeff"))
    assert (written["train_batch_size"], written["gradient_accumulation_steps"]) == (32, 4)
    assert written["zero_optimization"]["stage"] == int(sharding[-1])
    assert "held-out loss" in project.run("result/run.sh").out


@slow
def test_no_sharding_is_stage_0(project):
    edit(project, "deepspeed.json", ('"stage": 0', '"stage": 2, "offload_optimizer": {"device": "none"}'))
    result = project.tune(DEEPSPEED, pins(micro_batch=16))
    assert (result["as_given"]["candidate"]["sharding"], in_force(project, result)) == ("zero2", ("none", "none"))


@slow
def test_checkpoints_go_to_the_host_through_the_json(project):
    edit(project, "model.py", ("self.recompute(block, x, use_reentrant=False)", "self.recompute(block, x)"))
    setup = """
        net.recompute = deepspeed.checkpointing.checkpoint
        deepspeed.checkpointing.configure(None, deepspeed_config=args.deepspeed_config)
        for epoch in"""
    edit(project, "deepspeed_api.py", ("for epoch in", textwrap.dedent(setup)))
    result = project.tune(DEEPSPEED, pins(checkpointing="offload", micro_batch=16))
    assert (result["as_given"]["candidate"]["checkpointing"], result["knobs"]["checkpointing"]) == ("on", "offload")
    assert json.loads(project.read("result/config/deepspeed.json"))["activation_checkpointing"]["cpu_checkpointing"]


@slow
def test_a_script_that_would_save_empty_weights_does_not_get_zero3(project):
    edit(
        project,
        "deepspeed_api.py",
        ('engine.save_checkpoint("output")', 'torch.save(net.blocks.state_dict(), "net.pt")'),
    )
    result = project.tune(DEEPSPEED, pins(sharding="zero3", micro_batch=16), expect=3)
    assert re.fullmatch(r"the script saved \S+\.weight without its weights", result["left_out"]["sharding=zero3"])


def test_a_config_in_code_is_fixed_and_its_freeing_line_works(project):
    config = "config=" + project.read("deepspeed.json").replace("true", "True")
    edit(project, "deepspeed_api.py", ("training_data=", f"{config}, training_data="))
    command = DEEPSPEED.replace("--deepspeed_config deepspeed.json", "")
    fixed = {one["knob"]: one for one in project.tune(command, "--pin checkpointing=off")["fixed_in_code"]}
    assert fixed.keys() == {"micro_batch", "accumulation", "sharding", "offload"}
    line = project.read("deepspeed_api.py").splitlines()[int(fixed["sharding"]["where"].partition(":")[2]) - 1]
    assert "deepspeed.initialize(" in line
    freed = 'config=os.environ.get("DEEPSPEED_CONFIG")'
    assert freed in fixed["sharding"]["change"]
    edit(project, "deepspeed_api.py", (config, freed), ("import argparse", "import argparse, os"))
    project.env["DEEPSPEED_CONFIG"] = "deepspeed.json"
    result = project.tune(command, pins(sharding="zero2", micro_batch=8))
    assert in_force(project, result) == ("zero2", "none")
    assert result["env"]["DEEPSPEED_CONFIG"] == "result/config/deepspeed.json"


@pytest.mark.parametrize(
    ("sharding", "offload", "strategy"),
    [
        ("fsdp_full", "none", "fsdp"),
        pytest.param("fsdp_full", "full", "fsdp_cpu_offload", marks=slow),
        pytest.param("zero2", "none", "deepspeed_stage_2", marks=slow),
        pytest.param("zero3", "none", "deepspeed_stage_3", marks=slow),
    ],
)
def test_lightning_gets_its_strategy_by_name(project, sharding, offload, strategy):
    micro_batch = 16 if "zero" in sharding else 4
    result = project.tune(LIGHTNING, pins(sharding=sharding, offload=offload, micro_batch=micro_batch))
    assert in_force(project, result) == (sharding, offload)
    assert {"eval", "save", "gradients"} <= set(result["checked"])
    assert f"--trainer.strategy {strategy}" in " ".join(result["command"])
    assert f"batch_size: {micro_batch}" in project.read("result/config/lightning.yaml")
    assert any("Lightning's checkpoint is" in note for note in result["notes"])
    project.run("result/run.sh")
    assert list(project.path.glob("output/lightning_logs/*/checkpoints/*step=32.ckpt"))


@slow
def test_fabric_gets_fsdp(project):
    result = project.tune("python fabric.py --tokens 16 --epochs 1", pins(sharding="fsdp_full", micro_batch=4))
    assert in_force(project, result) == ("fsdp_full", "none")
    assert {"eval", "save", "gradients"} <= set(result["checked"])


@slow
def test_what_lightning_would_refuse_is_left_out_without_a_launch(project):
    result = project.tune(f"{LIGHTNING} --trainer.gradient_clip_val 1", "--pin sharding=fsdp_full", expect=3)
    assert (result["launches"], result["facts"]["training"]["clipping"]) == (1, 1)
    assert "Lightning's FSDP cannot clip by norm" in result["reason"]


@slow
def test_lightning_under_deepspeed_divides_twice_and_so_gets_no_accumulation(project):
    accumulating = "--data.batch_size 4 --trainer.accumulate_grad_batches 4"
    barred = project.tune(f"{LIGHTNING} {accumulating}", pins(sharding="zero2", micro_batch=4), expect=3)
    assert barred["launches"] == 1
    own_norm = project.trials()[-1]["gradient"]["norm"]
    project.tune(f"{LIGHTNING} {accumulating} --trainer.strategy deepspeed_stage_2", "--pin sharding=none", expect=3)
    assert project.trials()[-1]["gradient"]["norm"] == pytest.approx(own_norm / 4, rel=1e-3)


@pytest.mark.parametrize(
    "command", ["torchrun --standalone --nproc-per-node 2 plain_torch.py --tokens 16", "python fabric.py --tokens 16"]
)
@slow
def test_the_other_examples_are_vetted_and_train(project, command):
    assert {"eval", "save"} <= set(project.tune(command)["checked"])
    assert "epoch 1: held-out loss" in project.run("result/run.sh").out
