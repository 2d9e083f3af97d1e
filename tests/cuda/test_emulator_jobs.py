"""Whole Trainer jobs on the emulator, against real A100s and against the CPU.

The measured figures are rank 0's `max_memory_allocated` on A100-80GB cards, published under Apache-2.0 by
foundation-model-stack/fms-acceleration (scripts/benchmarks/refs, commit 24bdadb): Mistral-7B in bf16, 4,096 tokens,
gradient checkpointing, flash attention.
"""

import pytest

from tests.emulator.cards import GIB
from tests.emulator.job import measure


@pytest.mark.parametrize(
    ("count", "options", "measured_gib", "tolerance"),
    [
        pytest.param(1, "--micro-batch 4", 67.460, 0.001, id="full", marks=pytest.mark.slow),
        pytest.param(2, "--micro-batch 2 --layout fsdp1", 33.738, 0.001, id="full-fsdp"),
        # These two peak in activations, which depend on the versions of transformers and peft.
        pytest.param(1, "--micro-batch 4 --lora", 24.871, 0.05, id="lora", marks=pytest.mark.slow),
        pytest.param(1, "--micro-batch 4 --lora --nf4 --autocast", 19.250, 0.05, id="qlora"),
    ],
)
def test_peak_memory_is_the_measured_one(
    cards, full_size_model, record_property, count, options, measured_gib, tolerance
):
    model = full_size_model("mistral-7b", sliding_window=None)  # so that SDPA picks its flash kernel
    (result,) = measure(cards(count), model, "--checkpointing", *options.split())
    record_property("allocated_gib", round(result["allocated_gib"], 3))
    record_property("step_seconds", round(result["step_seconds"], 2))
    assert result["allocated_gib"] == pytest.approx(measured_gib, rel=tolerance)


def test_a_tiny_model_learns_as_on_the_cpu(cards, tmp_path):
    import transformers

    transformers.set_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **shape)).save_pretrained(tmp_path)
    machine = cards(1, gib=4)
    (card,) = measure(machine, tmp_path, "--seq-len=64", "--steps=8")
    machine.env["CUDA_VISIBLE_DEVICES"] = ""
    (cpu,) = measure(machine, tmp_path, "--seq-len=64", "--steps=8")
    assert (card["device"], cpu["device"]) == ("cuda", "cpu")
    assert cpu["losses"][-1] < cpu["losses"][0] - 0.2  # or equal losses would show little
    assert card["losses"] == pytest.approx(cpu["losses"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.emulator_only
def test_a_full_size_checkpoint_takes_no_disk_or_ram(cards, full_size_model, tmp_path):
    """ZeRO-3, since it also gathers and clones the weights on the host."""
    model = full_size_model("llama-3.2-3b")
    (result,) = measure(
        cards(2), model, "--layout=zero3", "--autocast", "--seq-len=512", "--steps=1", "--save", tmp_path
    )
    assert result["engine"] == "DeepSpeedEngine"
    assert result["host_gib"] < 1.5
    files = [file.stat() for file in (*tmp_path.rglob("*"), *model.iterdir())]
    assert sum(file.st_size for file in files) > 3.2e9 * 16  # bf16 weights twice; fp32 weights and two moments
    assert sum(file.st_blocks * 512 for file in files) < GIB / 20
