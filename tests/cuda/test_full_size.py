"""Jobs of real size, from out of memory to trained."""

import json

import pytest

from tests.cuda.jobs import config


def steps_trained(project):
    return json.loads(project.read("output/trainer_state.json"))["global_step"]


@pytest.mark.parametrize("count", [1, 2])
def test_llama_3b_reports_the_peak_that_nvml_shows(project_on, full_size_model, record_property, count):
    project = project_on(count, 40, speedup=1)  # at this pace the cards pick the winner, and not a busy host
    settings = {"dtype": "bfloat16", "max_length": 2048, "per_device_train_batch_size": 4}
    project.write("job.yaml", config(full_size_model("llama-3.2-3b"), **settings, gradient_accumulation_steps=2))
    # Triton takes no time on the emulator, so Liger would win here by a margin that means nothing.
    options = "--pin fused_loss=off"
    if count > 1:  # the whole space takes minutes more; test_ladder.py searches it
        options += " --pin allocator=default --pin checkpointing=on --pin sharding=fsdp_grad"
    result = project.autofit(f"tune {options} train.py --config job.yaml").result
    assert (result["as_given"]["verdict"], result["global_batch"]) == ("device_oom", 8 * count)
    assert ("save" in result["checked"], result["changes_training"]) == (True, [])

    # Llama-3.2-3B's tied embeddings count once, as its head. A causal token meets half of the 2,048 on average.
    flops_per_token = 6 * 3.2126e9 + 3 * 4 * 3072 * 28 * 1024
    if project.cards.emulated:
        assert result["mfu"] == pytest.approx(result["tokens_per_second"] * flops_per_token / count / 312e12, rel=0.005)
    assert result["projected_gpu_hours"] == pytest.approx(2 * 8 * count / result["samples_per_second"] * count / 3600)
    shown = project.autofit("show result").out
    assert f"(projected: that time on {count} GPU" in shown
    assert all(words in page for page in (shown, project.read("result/report.html")) for words in ("MFU", "data wait"))

    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    assert steps_trained(project) == 2
    record_property("reported_over_nvml", round(result["peak_device_bytes"] / max(peaks.cards), 4))
    assert result["peak_device_bytes"] == pytest.approx(max(peaks.cards), rel=0.03)


@pytest.mark.slow
def test_mistral_7b_out_of_memory_at_micro_batch_32(project_on, full_size_model):
    project = project_on(1, 80, speedup=20)
    settings = {"dtype": "bfloat16", "max_length": 2048, "per_device_train_batch_size": 32}
    project.write("job.yaml", config(full_size_model("mistral-7b"), **settings))
    result = project.autofit("launch train.py --config job.yaml").result
    assert (result["as_given"]["verdict"], result["global_batch"], steps_trained(project)) == ("device_oom", 32, 2)


@pytest.mark.slow
def test_mistral_7b_at_8192_tokens_on_four_48_gib_cards(project_on, full_size_model, record_property):
    project = project_on(4, 48, speedup=20)
    settings = {"dtype": "bfloat16", "bf16": "true", "max_length": 8192, "per_device_train_batch_size": 1}
    project.write("job.yaml", config(full_size_model("mistral-7b"), **settings, gradient_accumulation_steps=2))
    result = project.autofit("launch train.py --config job.yaml").result
    record_property("result", (result["knobs"], result["peak_device_bytes"], result["launches"]))
    assert (result["as_given"]["verdict"], result["as_given"]["candidate"]["sharding"]) == ("device_oom", "none")
    assert (result["changes_training"], result["global_batch"], result["knobs"]["cutoff"]) == ([], 8, 8192)
    assert steps_trained(project) == 2
