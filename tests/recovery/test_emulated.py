"""Jobs that fail late on emulated GPUs finish under one launch."""

import pytest
import safetensors.torch
import torch

from tests.recovery.emulated import JOB, TWO_RANKS, WAYS, assert_finished, launch_beside_neighbour, pins
from tests.recovery.project import FLAGS

SHARDINGS = ("none", "zero2", "zero3", "fsdp_full")
QUICK = {("zero3", "eval")}
CASES = [
    pytest.param(sharding, way, marks=[] if (sharding, way) in QUICK else [pytest.mark.slow])
    for sharding in SHARDINGS
    for way in WAYS
]


@pytest.mark.parametrize(("sharding", "way"), CASES)
def test_it_finishes(new_project, record_property, sharding, way):
    project = new_project(gpus=2)
    line = f"launch --recover 3 {pins(sharding)} -- {TWO_RANKS} {JOB} {WAYS[way]}"
    if way == "neighbour":
        launch_beside_neighbour(project, line)
    else:
        project.autofit(line)
    first, *_ = recoveries = assert_finished(project, 70 if way == "sample" else 20)
    record_property("recoveries", recoveries)
    assert (first["verdict"], first["phase"]) == ("device_oom", "eval" if way == "eval" else "step")
    assert bool(first["neighbour_bytes"]) == (way == "neighbour")
    assert project.result()["knobs"] == (first["before"] if way == "neighbour" else recoveries[-1]["after"])
    if way == "eval":
        assert first["after"]["eval_batch"] < 16
    if way == "sample":
        assert [number for update in project.updates() for number in update] == list(range(70 * 32))


@pytest.mark.slow
def test_a_neighbour_that_has_left_again_is_known_by_the_message(new_project):
    project = new_project(gpus=2)
    launch_beside_neighbour(
        project, f"launch --recover 3 {pins('none')} -- {TWO_RANKS} {JOB} --late neighbour", stays=False
    )
    assert assert_finished(project, 20)[0]["neighbour_bytes"] > 2**30


TINY = f"{TWO_RANKS} late.py {FLAGS} --per_device_train_batch_size 4 --max_steps 8 --save_steps 4 --quirk stream"
ZERO = '{{"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": {{"stage": {}}}}}'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "loaded"),
    [("--deepspeed 1.json", "--deepspeed 2.json"), ("--fsdp shard_grad_op", "--fsdp full_shard")],
    ids=["zero", "fsdp"],
)
def test_the_engines_load_across_the_shardings_that_autofit_says(new_project, written, loaded):
    """Without autofit. The model is small enough to hold true values."""
    project = new_project(gpus=2)
    for stage in (1, 2):
        project.write(f"{stage}.json", ZERO.format(stage))
    project.run(f"{TINY} {written}")
    project.run(f"{TINY} {loaded} --output_dir resumed --resume_from_checkpoint output/checkpoint-4")
    whole, resumed = (
        safetensors.torch.load_file(project.path / f"{name}/model.safetensors") for name in ("output", "resumed")
    )
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)
    assert any(weight.any() for weight in whole.values())
