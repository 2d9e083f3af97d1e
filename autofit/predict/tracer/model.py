"""A model without weights, and what it is made of."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM", "Classification")
_AUTO = ("CausalLM", "ImageTextToText", "Seq2SeqLM", "MaskedLM", "ImageClassification")
_TOWERS = ("vision", "visual", "audio")


class RefusalError(Exception):
    """The cause, and the next step."""


def read_config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub's, the network's, JSON's and transformers' own
        if "trust_remote_code" in str(error):
            raise RefusalError(f"{name} brings its own code, which plan does not run", "use autofit tune.") from None
        said = str(error).strip().partition("\n")[0][:300]
        cause = (
            f"cannot read the config of {name}: {said}" if os.path.exists(name) else f"found no model {name}: {said}"
        )
        raise RefusalError(cause, "give --model a Hub id that you can reach, a folder or its config.json.") from None


def build(config: Any, attention: str) -> Any:
    config = copy.deepcopy(config)  # it holds the kind of attention
    named = [getattr(transformers, name, None) for name in config.architectures or () if name.endswith(_HEADS)]
    mappings = (getattr(getattr(transformers, f"AutoModelFor{kind}", None), "_model_mapping", {}) for kind in _AUTO)
    kind = next(filter(None, named), None) or next((m[type(config)] for m in mappings if type(config) in m), None)
    if kind is None:
        raise RefusalError(f"transformers has no trainable head for {config.model_type}", "use autofit tune.")
    with torch.device("meta"):
        return kind._from_config(config, attn_implementation=attention if kind._supports_sdpa else "eager").train()


def stacks(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost lists of layers."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and len(child) and next(child.parameters(), None) is not None:
            yield prefix + name, child
        else:
            yield from stacks(child, f"{prefix}{name}.")


def linears(model: Any) -> dict[str, tuple[int, int]]:
    """Inputs and outputs of each, without the head. GPT-2's Conv1D is one with its weight turned."""
    head, found = model.get_output_embeddings(), {}
    for name, module in model.named_modules():
        if module is not head and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"):
            rows, columns = module.weight.shape
            found[name] = (columns, rows) if isinstance(module, nn.Linear) else (rows, columns)
    return found


def adapted(model: Any, targets: list[str]) -> dict[str, tuple[int, int]]:
    every = linears(model)
    found = {n: sizes for n, sizes in every.items() if not targets or any(f".{n}".endswith(f".{t}") for t in targets)}
    if not found:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in every))
        raise RefusalError(f"the model has no layer named {' or '.join(targets)}", f"its linear layers are {known}.")
    return found


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _first(config: Any, *names: str) -> int:
    return next((value for value in (getattr(config, name, None) for name in names) if type(value) is int), 0)


def _tower(config: Any) -> dict[str, int]:
    """A tower that takes pictures of any size is given one of 1,024 patches."""
    vision = getattr(config, "vision_config", None)
    side = _first(vision, "image_size") // (_first(vision, "patch_size") or 14) or 32
    return {
        "tower_tokens": side * side * (_first(vision, "max_num_tiles") or 1) if vision else 0,
        "tower_hidden": _first(vision, "embed_dim", "hidden_size"),
        "tower_layers": _first(vision, "num_hidden_layers", "depth") + _first(vision, "num_global_layers"),
    }


def describe(model: Any, rank: int, targets: list[str]) -> dict[str, Any]:
    config, named = model.config, dict(model.named_parameters())
    text = config.get_text_config()
    layers = [layer for _, stack in stacks(model) for layer in stack]
    sizes, head = linears(model).values(), model.get_output_embeddings()
    experts = {name: weight for name, weight in named.items() if "experts" in name and "shared" not in name}
    used = _first(text, "num_experts_per_tok") / (
        _first(text, "num_local_experts", "num_experts", "n_routed_experts") or 1
    )
    embedded = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Embedding))
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    tower = sum(w.numel() for name, w in named.items() if any(word in name for word in _TOWERS))
    has_text, total = model.main_input_name == "input_ids", _count(model)
    idle = embedded - (head.weight.numel() if tied else 0) + (tower if has_text else 0)
    return {
        "name": type(model).__name__,
        "dtype": str(vars(config).get("dtype") or vars(config).get("torch_dtype") or "").removeprefix("torch."),
        "parameters": total,
        "active": int(total - idle - (1 - (used or 1)) * sum(weight.numel() for weight in experts.values())),
        "adapters": rank * sum(map(sum, adapted(model, targets).values())) if rank else 0,
        "unmatched": [
            name for name in targets if rank and not any(f".{n}".endswith(f".{name}") for n in linears(model))
        ],
        "linear": sum(a * b for a, b in sizes),
        "fused_experts": sum(weight.numel() for weight in experts.values() if weight.dim() == 3),
        "outside_layers": total - sum(map(_count, layers)),
        "head": head.weight.numel() if head is not None else 0,
        "largest_layer": max(map(_count, layers), default=total),
        "largest_linear": max((a * b for a, b in sizes), default=0),
        "largest_tensor": max(weight.numel() for weight in named.values()),
        "layer_classes": sorted({type(layer).__name__ for layer in layers}),
        "layers": _first(text, "num_hidden_layers") or len(layers),
        "hidden": _first(text, "hidden_size"),
        "intermediate": _first(text, "intermediate_size", "n_inner", "d_ff") or 4 * _first(text, "hidden_size"),
        "heads": _first(text, "num_attention_heads"),
        "vocabulary": _first(text, "vocab_size") if head is not None else 0,
        "positions": _first(text, "max_position_embeddings"),
        "window": _first(text, "sliding_window") if getattr(text, "use_sliding_window", True) else 0,
        "has_text": has_text,
        "has_sdpa": bool(model._supports_sdpa),
        "is_quantized": bool(getattr(config, "quantization_config", None)),
        "tower": tower if has_text else 0,
        **_tower(config),
    }
