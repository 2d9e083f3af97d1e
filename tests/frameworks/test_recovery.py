"""Each framework, and the oldest Trainer, resumes through its own setting after running out of memory."""

import json

import pytest

from tests.cuda.jobs import pins
from tests.frameworks.jobs import COMMANDS, saved_weights, write_job
from tests.project import JOBS
from tests.recovery import emulated
from tests.recovery.project import limited_cpu
from tests.recovery.test_cpu import GROWS, TRAINER, TWO_SIZES, assert_same_training, start_at_16

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", COMMANDS)
def test_a_framework(project_in, framework):
    project = project_in(framework, gib=6, inputs="mistral --longest 4096 --small")
    project.env["PYTHONPATH"] = str(JOBS / "growing")
    packs = {"packing": True} if framework != "axolotl" else {"pad_to_sequence_len": True}
    size = 4
    if framework == "trl":  # when it resumes, its second rank takes a context on the first GPU too
        size = packs["per_device_train_batch_size"] = 16
    write_job(project, framework, max_steps=5, save_steps=2, save_strategy="steps", **packs)
    knobs = pins(checkpointing="on", allocator="expandable", micro_batch=f"{size},1", eval_batch=1)
    line = f"{knobs} -- {COMMANDS[framework]}"
    tuned = project.autofit(f"tune {line}").result
    assert tuned["knobs"]["micro_batch"] == size
    tensors = project.trials()[tuned["confirmed_in_trial"] - 1]["outcomes"][0]["memory"]
    project.write(
        "ballast.txt", str(tensors["capacity_bytes"] - tensors["context_bytes"] - int(0.7 * tensors["step_bytes"]))
    )

    project.autofit(f"launch --recover 3 {line}")
    (recovery,) = project.result()["recoveries"]
    assert (recovery["checkpoint"], recovery["update"], recovery["after"]["micro_batch"]) == (
        "output/checkpoint-2",
        2,
        1,
    )
    assert (recovery["neighbour_bytes"], recovery["lost_updates"]) == (0, 1)
    state = json.loads(project.read("output/checkpoint-4/trainer_state.json"))
    assert (state["train_batch_size"], state["max_steps"]) == (1, 5)
    assert any("lora_A" in name for name in saved_weights(project))


@pytest.mark.parametrize(
    ("sharding", "way"),
    [("none", "sample"), ("zero2", "growth"), ("zero3", "eval"), ("fsdp_full", "growth"), ("fsdp_full", "eval")],
)
def test_transformers_4_on_gpus(project_in, sharding, way):
    project = project_in("oldest-zero" if sharding.startswith("zero") else "oldest-cuda", gib=4)
    project.env["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # without it, it cannot resume on this torch
    project.launch(
        f"{emulated.TWO_RANKS} {emulated.JOB} {emulated.WAYS[way]}", f"--recover 3 {emulated.pins(sharding)}"
    )
    emulated.assert_finished(project, 70 if way == "sample" else 20)


def test_transformers_4_does_not_take_the_old_micro_batch_from_the_checkpoint(project_in, tmp_path):
    project = project_in("oldest", gib=None)
    limit = limited_cpu(tmp_path)
    project.env |= {name: limit[name] for name in ("LD_PRELOAD", "LD_LIBRARY_PATH", "TENSOR_LIMIT_BYTES")}
    start_at_16(project, f"{TRAINER} {GROWS} --rows 320 --use_cpu", TWO_SIZES)
    alone = type(project)(tmp_path / "alone/project", project.env)
    alone.run(f"{TRAINER} --rows 320 --use_cpu")
    assert_same_training(project, alone, "output/model.safetensors")
