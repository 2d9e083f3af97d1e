"""Jobs and options that the product's CUDA tests share."""

from tests.project import QUIET

TINY = f"tiny.py {QUIET} --max_steps 2"
# About 90 M weights: large enough for sharding to matter beside the context, small enough to offload here.
SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "vocab_size": 4096,
}
_PLAIN = {"checkpointing": "off", "sharding": "none", "offload": "none", "fused_loss": "off", "allocator": "default"}
_PLAIN |= {"offload_percent": 100, "sequence_split": 1, "padding": "usual"}


def pins(**knobs):
    """Plain values for all that is not named, so that a test pays only for the launches that it is about."""
    return " ".join(f"--pin {knob}={value}" for knob, value in {**_PLAIN, **knobs}.items() if value is not None)


def config(model, **settings):
    """For examples/train.py, on packed text."""
    usual = {"packing": "true", "max_steps": 2, "save_strategy": "'no'", "report_to": "none", "output_dir": "output"}
    return "".join(f"{key}: {value}\n" for key, value in {"model_name_or_path": model, **usual, **settings}.items())
