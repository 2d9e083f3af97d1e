"""What the emulator cannot vouch for."""

import importlib.util
import json

import pytest

from tests.cuda.jobs import SMALL, config, pins
from tests.project import GiB

pytestmark = pytest.mark.gpu_only
JOB = "train.py --config job.yaml"


def test_the_default_headroom_carries_a_whole_epoch_of_uneven_samples(project_on, full_size_model, record_property):
    project = project_on(1, 16)
    settings = {"packing": "false", "max_steps": -1, "num_train_epochs": 1, "max_length": 2048, "eval_share": 0.02}
    model = full_size_model("llama-3.2-1b")
    project.write("job.yaml", config(model, dtype="bfloat16", per_device_train_batch_size=32, **settings))
    result = project.autofit(f"tune {JOB}").result
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    record_property("reported_gib", round(result["peak_device_bytes"] / GiB, 2))
    record_property("nvml_gib", round(peaks.cards[0] / GiB, 2))
    assert json.loads(project.read("output/trainer_state.json"))["epoch"] == 1


def test_the_winner_is_the_fastest_in_long_runs_too(project_on, full_size_model, record_property):
    project = project_on(1, 16)
    settings = {"dtype": "bfloat16", "max_length": 256, "per_device_train_batch_size": 16, "max_steps": 60}
    project.write("job.yaml", config(full_size_model("llama-3.2-1b", **SMALL), **settings))
    winner = project.autofit(f"tune {pins(micro_batch='1,4,16')} {JOB}").result["knobs"]["micro_batch"]
    speeds = {}
    for size in (1, 4, 16):
        project.run(f"python {JOB} --per_device_train_batch_size {size} --gradient_accumulation_steps {16 // size}")
        speeds[size] = json.loads(project.read("output/trainer_state.json"))["log_history"][-1][
            "train_samples_per_second"
        ]
    record_property("samples_per_second", speeds)
    assert speeds[winner] >= 0.9 * max(speeds.values())


@pytest.mark.skipif(importlib.util.find_spec("flash_attn") is None, reason="flash-attn is not installed")
def test_flash_attention_is_put_in_force(project_on, full_size_model):
    project = project_on(1, 16)
    project.write("job.yaml", config(full_size_model("llama-3.2-1b", **SMALL), dtype="bfloat16", max_length=1024))
    project.autofit(f"tune {pins(attention='flash', micro_batch=8)} {JOB}")
    assert project.trials()[-1]["facts"]["knobs"]["attention"] == "flash"
