"""Full-size models whose checkpoints take no disk:  python -m tests.emulator.models NAME DIR"""

import argparse
import json
from pathlib import Path

LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
SHAPES = {
    "mistral-7b": {
        "model_type": "mistral",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    },
    "llama-3.2-3b": {
        **LLAMA_3,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
    },
    "llama-3.2-1b": {
        **LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
    },
    "qwen2-72b": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32768,
    },
    "mixtral-8x22b": {
        "model_type": "mixtral",
        "vocab_size": 32000,
        "hidden_size": 6144,
        "intermediate_size": 16384,
        "num_hidden_layers": 56,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "max_position_embeddings": 65536,
    },
    "llama-3.2-90b-vision": {
        "model_type": "mllama",
        "architectures": ["MllamaForConditionalGeneration"],
        "text_config": {
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 100,
            "num_attention_heads": 64,
            "cross_attention_layers": list(range(3, 100, 5)),
        },
        "vision_config": {"image_size": 560},
    },
}
HEADER_BYTES = 4096  # a whole page, so that weights start on one


def write_model(name: str, folder: Path, **overrides: object) -> Path:
    """Writes a config, changed by `overrides`, and bf16 weights that are all zero. There is no tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**{**SHAPES[name], "dtype": "bfloat16", **overrides})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    # One file a tensor, since Linux refuses to map a file that is larger than RAM.
    files = {key: f"{key}.safetensors" for key, _ in model.named_parameters()}
    for key, weight in model.named_parameters():
        _write_hollow_tensor(folder / files[key], key, list(weight.shape), 2 * weight.numel())
    index = {"metadata": {"total_size": 2 * model.num_parameters()}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _write_hollow_tensor(path: Path, key: str, shape: list[int], size: int) -> None:
    entry = {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"format": "pt"}, key: entry}).encode().ljust(HEADER_BYTES - 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(HEADER_BYTES + size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    print(write_model(**vars(parser.parse_args())))
