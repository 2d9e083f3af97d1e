"""Prints the GPUs that torch sees as JSON, and saves a Llama of random weights:  prepare.py FOLDER LEAST_BYTES"""

import json
import sys

import torch
import transformers

# Llama-2-7B's width with 4 of its layers, which makes 1.07 B weights. A narrow, deep model of that size would keep a
# fast GPU waiting for the host, whose pace is far less steady.
SHAPE = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 4, "num_attention_heads": 32}


def describe(index: int) -> dict[str, object]:
    properties = torch.cuda.get_device_properties(index)
    return {
        "name": properties.name,
        "uuid": f"GPU-{getattr(properties, 'uuid', '')}",
        "total_bytes": properties.total_memory,
        # An integrated GPU counts the page cache as used.
        "free_bytes": properties.total_memory if properties.is_integrated else torch.cuda.mem_get_info(index)[0],
        "capability": properties.major,
    }


def main(folder: str, least_bytes: int) -> None:
    gpus = [describe(index) for index in range(min(torch.cuda.device_count(), 2))] if torch.cuda.is_available() else []
    print(json.dumps(gpus), flush=True)
    if gpus and int(str(gpus[0]["free_bytes"])) >= least_bytes:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=32000, use_cache=False, **SHAPE)
        with torch.device("cuda"):  # the host takes a minute to draw them
            transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
