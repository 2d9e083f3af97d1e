"""What MFU is made of: a model's operations, held against torch's own counter, a GPU's peak, and the timed steps."""

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from autofit.hardware import peaks
from autofit.probe import arithmetic, events
from autofit.probe.measure.batch_form import sample_lengths
from autofit.run.trial.events import TrialEvents

LENGTH = 24
SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 160}
LLAMA = {**SHAPE, "intermediate_size": 48, "num_key_value_heads": 2}


def built(kind, auto=transformers.AutoModelForCausalLM, **settings):
    """With the kernels that the counter can see into."""
    config = transformers.AutoConfig.for_model(kind, **settings)
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager")


def lora(**settings):
    return peft.get_peft_model(built("llama", **LLAMA), peft.LoraConfig(r=4, **settings))


def only_last_layer():
    model = built("llama", **LLAMA).requires_grad_(False)
    model.model.layers[-1].mlp.down_proj.requires_grad_(True)
    return model


def with_tower():
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = {"model_type": "llama", **LLAMA}
    return built("llava", transformers.AutoModelForImageTextToText, text_config=text, vision_config=tower)


# Each with the error that it may have. Within the first layer that trains, some gradients are counted and not needed.
MODELS = {
    "grouped heads of their own width": (lambda: built("llama", **LLAMA, head_dim=16), 0.001),
    "tied embeddings and learned positions": (lambda: built("gpt2", **SHAPE), 0.001),
    "2 of 8 experts": (lambda: built("mixtral", **LLAMA, num_local_experts=8, num_experts_per_tok=2), 0.001),
    "an encoder": (lambda: built("bert", transformers.AutoModelForMaskedLM, **SHAPE, intermediate_size=48), 0.001),
    "a vision tower that gets no picture": (with_tower, 0.001),
    "LoRA": (lambda: lora(target_modules="all-linear"), 0.03),
    "LoRA and a copy of the head": (lambda: lora(target_modules=["q_proj"], modules_to_save=["lm_head"]), 0.04),
    "only the last layer": (only_last_layer, 0.001),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_operations_are_those_that_torch_counts(name):
    build, error = MODELS[name]
    model = build()
    counted = arithmetic.count(model)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.randint(3, 160, (2, LENGTH))).logits.sum().backward()
    # Eager attention multiplies every pair, and masks afterwards.
    unmasked = arithmetic.Arithmetic(**vars(counted) | {"is_causal": False})
    assert unmasked.of_samples([LENGTH, LENGTH]) == pytest.approx(counter.get_total_flops(), rel=error)
    assert counted.is_causal is (name != "an encoder")


@pytest.mark.parametrize(("kind", "window"), [("llama", None), ("mistral", 5), ("gemma2", 7)])
def test_attention_counts_the_pairs_that_the_models_mask_lets_meet(kind, window):
    model = built(kind, **LLAMA, head_dim=8, sliding_window=window)
    weights = model(input_ids=torch.randint(3, 160, (1, LENGTH)), output_attentions=True).attentions
    pairs = sum(int(layer.count_nonzero()) for layer in weights)  # of all heads
    counted = arithmetic.count(model)
    # Two products of two operations for each of a head's 8 channels, once forwards and twice backwards.
    assert counted.of_samples([LENGTH]) - LENGTH * counted.per_token == pairs * 2 * 2 * 8 * 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(4, 2)),
        lambda: built("mamba", **SHAPE),
        lambda: built("t5", transformers.AutoModelForSeq2SeqLM, **SHAPE, d_ff=48, d_kv=8),
        lambda: built("vit", transformers.AutoModelForImageClassification, **SHAPE, intermediate_size=48),
    ],
    ids=["convolutions", "recurrent", "encoder and decoder", "pictures"],
)
def test_other_models_are_not_guessed_at(build):
    assert arithmetic.count(build()) is None


@pytest.mark.parametrize(
    ("more", "lengths"),
    [
        ({}, [4, 4]),
        ({"attention_mask": [[1, 1, 1, 0], [0, 0, 1, 1]]}, [3, 2]),
        ({"attention_mask": [[1, 2, 2, 0], [1, 1, 1, 1]]}, [1, 2, 4]),
        ({"position_ids": [[0, 1, 2, 0], [0, 1, 0, 1]]}, [3, 1, 2, 2]),
        ({"position_ids": [[0, 0, 1, 2], [0, 1, 2, 3]]}, [1, 3, 4]),
        ({"position_ids": [[0, 1, 0, 0], [0, 1, 2, 3]], "attention_mask": [[1, 1, 0, 0], [1, 1, 1, 1]]}, [2, 4]),
        ({"pixel_values": [0.5]}, None),
        ({"attention_mask": [[[[1] * 4] * 4]] * 2}, None),
    ],
)
def test_a_batchs_samples_are_measured_without_padding_and_apart_from_their_pack(more, lengths):
    batch = {"input_ids": [[5] * 4] * 2, **more}
    assert sample_lengths({key: torch.tensor(value) for key, value in batch.items()}) == lengths


@pytest.mark.parametrize(
    ("name", "dtype", "has_tf32", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", "bfloat16", False, 312),
        ("NVIDIA A100 80GB PCIe", "float32", True, 156),
        ("NVIDIA A100-PCIE-40GB", "float32", False, 19.5),
        ("NVIDIA H100 80GB HBM3", "bfloat16", True, 989),
        ("NVIDIA H100 PCIe", "float16", False, 756),
        ("NVIDIA GH200 144G HBM3e", "bfloat16", False, 989),
        ("NVIDIA RTX 6000 Ada Generation", "bfloat16", False, 364),
        ("AMD Instinct MI300X", "bfloat16", False, 1307),
        ("NVIDIA A10G", "bfloat16", False, 70),
        ("Tesla V100-SXM2-16GB", "float32", True, 15.7),
        ("Tesla T4", "bfloat16", False, None),
        ("NVIDIA A100-SXM4-80GB", "float64", False, None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "bfloat16", False, None),
        ("NVIDIA A10-4Q", "bfloat16", False, None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bfloat16", False, None),
        ("NVIDIA GeForce RTX 3090 Ti", "bfloat16", False, None),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "bfloat16", False, None),
        ("NVIDIA GB10", "bfloat16", False, None),
        ("", "float32", False, None),
    ],
)
def test_only_a_whole_gpu_of_the_catalog_has_a_peak(name, dtype, has_tf32, teraflops):
    assert peaks.teraflops(name, dtype, has_tf32) == teraflops


def timed(*ranks):
    """The speed of a confirmation, from each rank's updates as (seconds, starved seconds)."""
    seen = TrialEvents()
    usual = {"batch_seconds": 0.0, "batches": 2, "tokens": 80, "retries": 0, "allocated_bytes": 0, "flops": 1e9}
    for rank, updates in enumerate(ranks):
        steps = [events.StepTiming(seconds=seconds, starved_seconds=starved, **usual) for seconds, starved in updates]
        device = events.Device(device="cuda", world_size=len(ranks), rank=rank, pid=rank)
        seen.add([device, events.Timing(setting=0, micro_batch=4, steps=steps, rank=rank)])
    return seen.speed(0, None)


def test_the_ranks_add_up_their_operations_and_all_wait_for_the_one_that_has_no_batch():
    speed = timed([(2.0, 1.0), (2.0, 0.0)], [(2.0, 0.25), (2.0, 0.5)])
    assert (speed.flops_per_second, speed.data_wait_share) == (1e9, 1.5 / 4)
    assert timed([(2.0, None)]).data_wait_share is None
