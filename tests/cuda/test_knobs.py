"""Every knob is really in force when it is set, and a script that is deaf to it is caught."""

import json

import pytest

from tests.cuda.jobs import SMALL, TINY, pins

TWO = f"torchrun --nproc_per_node 2 {TINY} --per_device_train_batch_size 4 --eval_rows 16"


def confirm(project, job, **knobs):
    result = project.autofit(f"tune {pins(**knobs)} -- {job}").result
    in_force = project.trials()[result["confirmed_in_trial"] - 1]["facts"]["knobs"]
    assert knobs.items() <= result["knobs"].items()
    assert {knob: value for knob, value in knobs.items() if knob != "cutoff"}.items() <= in_force.items()
    return result


def test_zero_3_and_fsdp_agree_with_the_jobs_own_gradients_and_save_its_model(project_on, tiny_model):
    project = project_on(2, 8)
    for knobs in ({"sharding": "zero3", "checkpointing": "on"}, {"sharding": "fsdp_full", "allocator": "expandable"}):
        assert confirm(project, f"{TWO} --model_name_or_path {tiny_model}", micro_batch=2, **knobs)["unchecked"] == {}


@pytest.mark.slow
def test_the_other_layouts(project_on, tiny_model):
    project = project_on(2, 8)
    for knobs in (
        {"sharding": "zero1", "attention": "eager"},
        {"sharding": "zero2", "offload": "optimizer", "eval_batch": 2},
        {"sharding": "zero3", "offload": "full"},
        {"sharding": "fsdp_grad", "checkpointing": "offload"},
        {"sharding": "fsdp_full", "offload": "full"},
        {"sharding": "fsdp_hybrid", "checkpointing": "on"},
    ):
        assert (
            confirm(project, f"{TWO} --model_name_or_path {tiny_model}", micro_batch=2, **knobs)["unchecked"] == {}
        ), knobs


@pytest.mark.slow
def test_the_knobs_that_need_their_own_kernels_or_change_the_training(project_on, full_size_model):
    project = project_on(2, 8)
    model = f"--model_name_or_path {full_size_model('llama-3.2-1b', **SMALL)} --dtype bfloat16 --bf16 --lora_rank 8"
    job = f"{TWO} {model} --max_length 1024"
    assert confirm(project, job, micro_batch=4, fused_loss="on", quantization="8bit")["changes_training"] == [
        "quantization"
    ]
    confirm(project, job, micro_batch=4, quantization="4bit", sharding="fsdp_full")
    result = confirm(project, job, micro_batch=4, quantization="4bit", optimizer="8bit", cutoff=768)
    assert result["changes_training"] == ["quantization", "cutoff", "optimizer"]
    assert project.trials()[-1]["facts"]["data"]["longest"] == 768
    assert any(cost.startswith("cutoff 768 truncates") for cost in result["costs"])


@pytest.mark.slow
def test_a_script_that_is_deaf_to_a_knob_is_caught(project_on):
    project = project_on(2, 8)
    # Each is refused for its own knob, so each search ends after one launch.
    own = {"micro_batch": 8, "cutoff": 64, "optimizer": "own", "quantization": "none"}
    for knob, value in {
        "micro_batch": 4,
        "checkpointing": "on",
        "attention": "eager",
        "fused_loss": "on",
        "allocator": "expandable",
        "eval_batch": 2,
        "quantization": "4bit",
        "cutoff": 32,
        "optimizer": "8bit",
    }.items():
        job = f"python {TINY} --lora_rank 4 --eval_rows 16 --quirk deaf"
        project.autofit(f"tune {pins(**{**own, knob: value})} -- {job}", expect=3, CUDA_VISIBLE_DEVICES="0")
        last = project.outcomes()[-1]
        assert (last["verdict"], last["blame"]) == ("not_applied", [knob])
    project.autofit(f"tune --global-batch 16 {pins(**own)} -- {job}", expect=3, CUDA_VISIBLE_DEVICES="0")
    assert project.outcomes()[-1]["reason"] == "accumulation was set to 2, but 1 was in force"

    own["micro_batch"] = 4
    project.autofit(f"tune {pins(**own, sharding='fsdp_full')} -- {TWO} --quirk deaf", expect=3)
    assert project.outcomes()[-1]["reason"] == "sharding was set to fsdp_full, but none was in force"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "script", "knobs"),
    [
        ("accelerate launch --config_file a.yaml -m", "tiny", {"sharding": "zero2"}),
        ("deepspeed --master_addr 127.0.0.1", "tiny.py", {"sharding": "fsdp_grad"}),
        ("python -m torch.distributed.run --nproc_per_node 2", "tiny.py", {"sharding": "zero1"}),
        ("python", "tiny.py", {"sharding": "zero2", "offload": "optimizer"}),
    ],
    ids=["accelerate", "deepspeed", "torch.distributed.run", "python"],
)
def test_each_launcher_is_tuned_and_stays_the_launcher(project_on, launcher, script, knobs):
    ranks = 1 if launcher == "python" else 2
    project = project_on(ranks, 8)
    project.write("a.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2\nmixed_precision: 'no'\n")
    result = confirm(project, f"{launcher} {TINY.replace('tiny.py', script)}", micro_batch=2, **knobs)
    assert result["command"][0].endswith(launcher.split()[0])
    assert json.dumps({"finished": 2, "global_batch": 8 * ranks}) in project.run(["result/run.sh"]).out
