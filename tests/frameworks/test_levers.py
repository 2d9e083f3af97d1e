"""The savings of padding, recomputation and memory that each framework spells for itself, with true values."""

import pytest

from tests.cuda.jobs import pins
from tests.frameworks.jobs import COMMANDS, saved_weights, write_job

TINY = """
import transformers
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
config = transformers.LlamaConfig(vocab_size=320, num_key_value_heads=2, pad_token_id=2, eos_token_id=1, **shape)
transformers.set_seed(0)
transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("model")
"""
RING = {"sequence_split": 2, "sharding": "fsdp_full"}
FLASH = {"attention": "flash"}
# The environment, the framework, and the knobs. Axolotl's environment has TRL 1.9.
CASES = {
    "trl flattened": ("trl", "trl", {"padding": "none", "checkpointing": "selective", "micro_batch": 2}),
    "trl flash": ("trl", "trl", {"padding": "none", "checkpointing": "every_2", **FLASH}),
    "trl rebalanced": ("trl", "trl", {"padding": "rebalanced", "micro_batch": 2}),
    "trl ring": ("trl", "trl", RING),
    "trl ulysses": ("trl", "trl", {"ulysses_split": 2, "sharding": "zero2"}),
    "trl chunked": ("axolotl", "trl", {"fused_loss": "chunked"}),
    "axolotl flattened": ("axolotl", "axolotl", {"padding": "none", "checkpointing": "selective", **FLASH}),
    "axolotl chunked": (
        "axolotl",
        "axolotl",
        {"fused_loss": "chunked", "checkpointing": "every_2", "fused_optimizer": "on"},
    ),
    "axolotl ring": ("axolotl", "axolotl", RING | FLASH),
}
REWEIGHTING = {"trl ulysses": ["ulysses_split"], "axolotl ring": ["sequence_split"]}
OWN = {"trl chunked": {"loss_type": "nll"}, "axolotl chunked": {"optimizer": "adamw_torch"}}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_comes_into_force_and_gives_the_jobs_own_gradient(project_in, case):
    stack, framework, knobs = CASES[case]
    project = project_in(stack, inputs="mistral --longest 512 --small", flash="attention" in knobs)
    project.run(["python", "-c", TINY])
    # Axolotl compiles its chunked loss and ring-flash-attn its sums, and the emulator runs no such kernel.
    project.env |= {"TORCHDYNAMO_DISABLE": "1", "PYTORCH_JIT": "0"}
    project.env["NOGPU_REAL_MIB"] = "1"  # for the logits of a batch that Axolotl has padded to 64
    write_job(project, framework, **OWN.get(case, {}))
    knobs = {"micro_batch": 4, "checkpointing": "on", **knobs}
    result = project.autofit(f"tune {pins(**knobs)} -- {COMMANDS[framework]}").result
    assert knobs.items() <= project.trials()[result["confirmed_in_trial"] - 1]["facts"]["knobs"].items()
    assert result["global_batch"] == 8
    assert result["changes_training"] == REWEIGHTING.get(case, [])
    if case not in REWEIGHTING:
        assert "gradients" in result["checked"]
    project.run(["result/run.sh"])
    assert any("lora_A" in name for name in saved_weights(project))
