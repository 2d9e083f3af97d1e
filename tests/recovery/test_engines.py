"""Where the batch cannot shrink, a recovery changes the offload or the sharding, and the checkpoint must still load."""

import json

import pytest
import safetensors.torch
import torch

from tests.project import MiB
from tests.recovery.emulated import JOB, TWO_RANKS, assert_finished
from tests.recovery.project import FLAGS

pytestmark = pytest.mark.slow

LEANEST = (
    "--pin micro_batch=1 --pin checkpointing=on --pin allocator=expandable --pin fused_loss=off --pin attention=sdpa"
)
GROWS = f"{JOB} --late growth --at 0.8 --max_steps 10 --per_device_train_batch_size 1 --gradient_checkpointing"
TINY = f"{TWO_RANKS} late.py {FLAGS} --per_device_train_batch_size 4 --max_steps 8 --save_steps 4 --quirk stream"


def zero(stage, **more):
    sizes = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    return sizes | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6, **more}}


def tune_and_outgrow(project, line):
    """Its last update takes 10 MiB more than the tuned config leaves."""
    tuned = project.autofit(f"tune {line}").result
    memory = project.trials()[tuned["confirmed_in_trial"] - 1]["outcomes"][0]["memory"]
    spare_mib = (memory["capacity_bytes"] - memory["context_bytes"] - memory["step_bytes"]) / MiB
    project.write("late.json", json.dumps({"growth_mib": 2 * (spare_mib + 10)}))


@pytest.mark.parametrize(
    ("stage", "knob", "values", "pin"),
    [(2, "offload", ("none", "optimizer"), "sharding=zero2"), (1, "sharding", ("zero1", "zero2"), "offload=none")],
    ids=["offload", "sharding"],
)
def test_it_finishes(new_project, stage, knob, values, pin):
    project = new_project(gpus=2, gib=2)
    project.write("zero.json", json.dumps(zero(stage)))
    job = f"{TWO_RANKS} {GROWS} --hidden 512 --tokens 768 --gradient_accumulation_steps 2 --deepspeed zero.json"
    line = f"{LEANEST} --pin {pin} --pin {knob}={','.join(values)} -- {job}"
    tune_and_outgrow(project, line)
    project.autofit(f"launch --recover 3 {line}")
    (recovery,) = assert_finished(project, 10, samples=4)
    assert (recovery["before"][knob], recovery["after"][knob]) == values


def test_an_offload_that_cannot_load_the_checkpoint_is_given_up(new_project):
    """accelerate's shorthand cannot keep the script's optimizer."""
    project = new_project(gpus=2)
    launcher = "accelerate launch --num_processes 2 --use_deepspeed --zero_stage 2"
    line = f"{LEANEST} --pin sharding=zero2 --pin offload=none,optimizer -- {launcher} {GROWS} --hidden 768"
    tune_and_outgrow(project, line)
    assert "it fails: KeyError: 'bias_correction'" in project.autofit(f"launch --recover 1 {line}", expect=1).err
    first, second = project.result()["recoveries"]
    assert (first["restarted"], first["checkpoint"], first["after"]) == (True, "output/checkpoint-5", None)
    assert (second["restarted"], second["lost_updates"]) == (False, 4)


@pytest.mark.parametrize(
    ("written", "loaded"),
    [
        ("--deepspeed 1.json", "--deepspeed 2.json"),
        ("--deepspeed 2.json", "--deepspeed offload.json"),
        ("--fsdp shard_grad_op", "--fsdp full_shard"),
    ],
    ids=["zero", "offload", "fsdp"],
)
def test_the_engines_load_across_what_autofit_says(new_project, written, loaded):
    """Without autofit. The model is small enough to hold true values."""
    project = new_project(gpus=2)
    offloaded = zero(2, offload_optimizer={"device": "cpu"}) | {"zero_force_ds_cpu_optimizer": False}
    for name, config in {1: zero(1), 2: zero(2), "offload": offloaded}.items():
        project.write(f"{name}.json", json.dumps(config))
    project.run(f"{TINY} {written}")
    project.run(f"{TINY} {loaded} --output_dir resumed --resume_from_checkpoint output/checkpoint-4")
    whole, resumed = (
        safetensors.torch.load_file(project.path / f"{name}/model.safetensors") for name in ("output", "resumed")
    )
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)
    assert any(weight.any() for weight in whole.values())
