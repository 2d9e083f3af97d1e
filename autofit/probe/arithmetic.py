"""The floating-point operations that training a language model takes, whatever config runs it.

They are counted from the model's structure, since fused kernels hide some from any counter and recomputation adds
others. Only products of matrices count, and in attention only the pairs of tokens that its mask lets meet.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Embedding, Module

from .facts import Record
from .patching import lookup

_KINDS_OF_LAYER = {"full_attention", "sliding_attention"}
# A model with one of these settings attends, or uses its weights, in a way that is not counted here.
_UNUSUAL = (
    *("is_encoder_decoder", "add_cross_attention", "cross_attention_layers", "attention_window", "window_size"),
    *("sliding_window_size", "local_attention", "attention_chunk_size", "index_topk", "relative_attention"),
)
# These have no such setting, and torch's own count of their operations, or their mask, is not the one found here.
_UNUSUAL_TYPES = ("cpmant", "diffllama", "flaubert", "jetmoe", "mra", "trocr", "xlm", "yoso")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "n_expert_per_token")
_ALL_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "n_expert")


class Arithmetic(Record):
    """A model's operations in the forward and the backward pass together."""

    per_token: float
    per_pair: dict[int, float]  # of tokens that meet in attention, by the layers' window; 0 for none
    is_causal: bool

    def of_samples(self, lengths: Sequence[int]) -> float:
        attention = (each * self._pairs(length, window) for window, each in self.per_pair.items() for length in lengths)
        return self.per_token * sum(lengths) + sum(attention)

    def _pairs(self, length: int, window: int) -> int:
        if not self.is_causal:
            return length * length
        reach = min(window or length, length)
        return reach * (reach + 1) // 2 + (length - reach) * reach


class _Matrix(NamedTuple):
    """Weights that tokens are multiplied with."""

    elements: int
    trains: bool
    is_expert: bool  # so only the tokens that are routed to it are

    def operations(self, passes_gradient_on: bool) -> int:
        """For one token. The forward pass, the input's gradient and the weights' gradient each take one product."""
        return 2 * self.elements * (1 + passes_gradient_on + self.trains)


def _number(config: object, *names: str) -> int:
    values = (lookup(config, name) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's name for one


def _trains(module: Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _matrices(path: str, module: Module) -> Iterator[_Matrix]:
    """The module's own. PEFT keeps some that it does not use: what it has copied to train, and idle adapters."""
    if isinstance(module, Embedding) or "original_module" in path or "lora_embedding" in path:
        return
    for name, weight in module.named_parameters(recurse=False):
        shape = getattr(weight, "ds_shape", weight.shape)
        if isinstance(module, torch.nn.Linear) and name == "weight":
            shape = (module.out_features, module.in_features)  # also when it is packed in 4 bits
        is_idle = "lora_" in path and not weight.requires_grad
        if len(shape) > 1 and "bias" not in name and not is_idle:
            yield _Matrix(math.prod(shape), weight.requires_grad, "experts" in path.split(".") or len(shape) > 2)


def _blocks(model: Module, config: object) -> torch.nn.ModuleList | None:
    """The layers of a transformer. None if one does more than attend and multiply, as a recurrent one does."""
    count = _number(config, "num_hidden_layers", "num_layers", "n_layer", "n_layers")
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == count)
    holders = [module for module in model.modules() if lookup(module, "config") is config]
    own = {module for holder in holders[:1] for module in holder.modules()}  # and not a vision tower's
    attending = (blocks for blocks in lists if blocks in own and all(map(_is_attention_layer, blocks)))
    return next(attending, None) if count else None


def _attentions(block: Module) -> list[Module]:
    return [part for part in block.modules() if any(word in type(part).__name__ for word in ("Attention", "Attn"))]


def _is_attention_layer(block: Module) -> bool:
    parts = list(block.modules())
    # GPTQ and its like keep their weights in buffers, and FSDP may have flattened them already.
    is_hidden = any(hasattr(part, "qweight") or hasattr(part, "_flat_param") for part in parts)
    convolves = any(isinstance(part, torch.nn.modules.conv._ConvNd) for part in parts)
    return bool(_attentions(block)) and not is_hidden and not convolves


def _windows(config: Any, blocks: Sequence[Module]) -> list[int] | None:
    window = _number(config, "sliding_window") if lookup(config, "use_sliding_window") is not False else 0
    if kinds := lookup(config, "layer_types"):
        return [window * (kind != "full_attention") for kind in kinds] if set(kinds) <= _KINDS_OF_LAYER else None
    # Before transformers had that list, a model whose layers differ marked each.
    return [window * bool(getattr(block, "is_sliding", True)) for block in blocks]


def _is_causal(model: Module, blocks: Module) -> bool | None:
    flags = {vars(part)["is_causal"] for part in blocks.modules() if "is_causal" in vars(part)}
    if flags:
        return True in flags
    if hasattr(model, "can_generate"):
        return bool(model.can_generate())
    return hasattr(model, "generate") or any("Causal" in type(part).__name__ for part in blocks.modules()) or None


def _attention_width(config: object) -> int:
    """Of all heads' queries and values together."""
    heads = _number(config, "num_attention_heads", "n_head", "n_heads")
    hidden = _number(config, "hidden_size", "d_model", "n_embd", "dim")
    usual = _number(config, "head_dim", "head_size") or hidden // max(heads, 1)
    latent = _number(config, "qk_nope_head_dim") + _number(config, "qk_rope_head_dim")
    return heads * ((latent or usual) + (_number(config, "v_head_dim") or usual))


def _after_blocks(model: Module, blocks: Module, config: object) -> list[_Matrix] | None:
    """What leads to the logits of each token. A classifier's head sees one token of a sample, which is nothing."""
    inside = set(blocks.modules())
    linear = {path: part for path, part in model.named_modules() if _is_linear(part) and part not in inside}
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
        has_tower = config is not model.config
        if head is None or has_tower:
            wanted = set() if head is None else set(head.modules())
            linear = {path: part for path, part in linear.items() if part in wanted}
    elif not linear:  # it multiplies with its embeddings in code that cannot be seen from here
        return None
    return [matrix for path, part in linear.items() if "pooler" not in path for matrix in _matrices(path, part)]


def count(model: Module) -> Arithmetic | None:
    """None for what is no language model, or one whose arithmetic cannot be told."""
    if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
        return None
    # A wrapper, such as Lightning's module, may have no config of its own.
    model = next((part for part in model.modules() if "config" in vars(part)), model)
    config = lookup(model, "config.text_config") or lookup(model, "config")
    blocks = _blocks(model, config)
    if blocks is None or any(lookup(config, name) for name in _UNUSUAL):
        return None
    if lookup(config, "model_type") in _UNUSUAL_TYPES:
        return None
    embeddings = [part for part in model.modules() if isinstance(part, Embedding)]
    windows = _windows(config, blocks)
    is_causal = _is_causal(model, blocks)
    width = _attention_width(config)
    last = _after_blocks(model, blocks, config)
    if not (embeddings and windows and width) or is_causal is None or last is None or (any(windows) and not is_causal):
        return None
    layers = [[matrix for named in block.named_modules() for matrix in _matrices(*named)] for block in blocks]
    active_experts = _number(config, *_ACTIVE_EXPERTS)
    all_experts = _number(config, *_ALL_EXPERTS)
    if any(matrix.is_expert for layer in layers for matrix in layer) and not (active_experts and all_experts):
        return None

    # The backward pass ends at the first weight that trains.
    has_gradient = any(map(_trains, embeddings))
    per_token = 0.0
    per_pair: dict[int, float] = collections.defaultdict(float)
    for block, layer, window in zip(blocks, layers, windows, strict=True):
        attention_has_gradient = has_gradient or any(map(_trains, _attentions(block)))
        per_pair[window] += 2 * width * (3 if attention_has_gradient else 1)
        for matrix in layer:
            per_token += matrix.operations(has_gradient) * (active_experts / all_experts if matrix.is_expert else 1)
            has_gradient |= matrix.trains
        has_gradient |= _trains(block)
    per_token += sum(matrix.operations(has_gradient) for matrix in last)
    return Arithmetic(per_token=per_token, per_pair=dict(per_pair), is_causal=is_causal)
