"""The model's size and shape, read before an engine shards it or a device runs out of room for it."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import sys
from typing import Any

import torch

from .live import loaded
from .session import Session

SAMPLED_WEIGHTS = 48


def _shape(parameter: Any) -> list[int]:
    """The whole shape, also of a ZeRO-3 shard and of weights packed in 4 bits."""
    packed = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return list(packed or getattr(parameter, "ds_shape", parameter.shape))


def _count(parameters: Any) -> int:
    return sum(math.prod(_shape(parameter)) for parameter in parameters)


def _bits(parameters: list[Any]) -> int:
    """The width that most of these floating-point weights have."""
    counts: dict[int, int] = {}
    for parameter in parameters:
        if parameter.is_floating_point() and type(parameter).__name__ != "Params4bit":
            width = 8 * parameter.element_size()
            counts[width] = counts.get(width, 0) + math.prod(_shape(parameter))
    return max(counts, key=counts.__getitem__, default=32)


def _layers(model: Any) -> list[Any]:
    """The repeated blocks that FSDP should wrap: those that the model names, or the items of its largest list."""
    named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    layers = [module for module in model.modules() if type(module).__name__ in named]
    lists = [module for module in model.modules() if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))]
    return layers or list(max(lists, key=lambda blocks: _count(blocks.parameters()), default=[]))


def _dimension(config: Any, *names: str) -> int:
    values = (
        getattr(source, name, None) for source in (getattr(config, "text_config", None), config) for name in names
    )
    return next((value for value in values if isinstance(value, int)), 0)


def _offloads_checkpoints(model: Any) -> bool:
    enable = getattr(model, "activation_checkpointing_enable", None)
    return enable is not None and "offload" in inspect.signature(enable).parameters


def _is_lora(module: Any) -> bool:
    return hasattr(module, "lora_A") and isinstance(vars(module).get("r"), dict)


def describe(model: Any) -> dict[str, Any]:
    parameters = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    layers = [layer for layer in _layers(model) if _count(layer.parameters())]
    linear = {
        id(module.weight): module.weight
        for layer in layers
        for module in layer.modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and not module.weight.requires_grad
    }
    config = getattr(model, "config", None)
    hidden = _dimension(config, "hidden_size", "d_model")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    ranks = {name: max(layer.r.values(), default=0) for name, layer in model.named_modules() if _is_lora(layer)}
    return {
        "name": type(model).__name__,
        "parameters": _count(parameters),
        "trainable": _count(trainable),
        "quantizable": _count(linear.values()),
        "largest_layer": max((_count(layer.parameters()) for layer in layers), default=0),
        "largest_tensor": max((math.prod(_shape(parameter)) for parameter in parameters), default=0),
        "trainable_bits": _bits(trainable),
        "frozen_bits": _bits([parameter for parameter in parameters if not parameter.requires_grad] or trainable),
        "layer_classes": sorted({type(layer).__name__ for layer in layers}),
        "expert_classes": sorted(
            {type(module).__name__ for module in model.modules() if hasattr(module, "experts") and module is not model}
        ),
        "hidden": hidden,
        "layers": _dimension(config, "num_hidden_layers", "num_layers"),
        "heads": _dimension(config, "num_attention_heads"),
        "intermediate": (_dimension(config, "intermediate_size") or 2 * hidden)
        * max(1, _dimension(config, "num_experts_per_tok")),
        "logits": _dimension(config, "vocab_size") if head is not None else 0,
        "adapters": hasattr(model, "peft_config"),
        "lora_rank": max(ranks.values(), default=0),
        "lora_targets": sorted({name.rpartition(".")[2] for name in ranks}),
        "batch_norm": any(
            isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.weight is not None
            for module in model.modules()
        ),
        "placed_by_map": len(set(getattr(model, "hf_device_map", {}).values())) > 0,
        "can_checkpoint": bool(getattr(model, "supports_gradient_checkpointing", True)),
        "can_offload_checkpoints": _offloads_checkpoints(model),
        "attentions": [
            name
            for name, flags in {
                "sdpa": ["_supports_sdpa"],
                "flash": ["_supports_flash_attn", "_supports_flash_attn_2"],
            }.items()
            if any(getattr(model, flag, False) for flag in flags)
        ],
    }


def _sample_weights(trainable: list[Any]) -> list[float]:
    """A few starting values, which tell whether two trials began from the same weights."""
    stride = max(1, len(trainable) // SAMPLED_WEIGHTS)
    # Under ZeRO-3, rank 0's shard begins with the first element.
    tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in trainable[::-1][::stride]]
    plain = (torch.Tensor, torch.nn.Parameter)
    return [float(t.detach()[(0,) * t.dim()]) for t in tensors if type(t) in plain and t.numel() and not t.is_meta]


def adopt(session: Session, model: Any) -> None:
    """Takes this as the model that trains, unless it is frozen, as a reference model is."""
    named = dict(model.named_parameters())
    trainable = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if not trainable:
        return
    session.model = model
    saved = trainable if hasattr(model, "peft_config") else named
    session.shapes = {name: _shape(parameter) for name, parameter in saved.items()}
    if session.emit.rank == 0:
        session.emit("sources", paths=local_sources())
        session.emit("model", provisional=False, **describe(model))
        with contextlib.suppress(Exception):  # any object may be called `config`
            session.emit("config", text=model.config.to_json_string(use_diff=False))
        session.emit("weights", values=_sample_weights(list(trainable.values())))
        session.emit("live", knobs=loaded(model))


def local_sources() -> list[str]:
    """The project's own modules that the job has imported: a change to one is a change to the job."""
    roots = tuple(os.path.join(os.path.abspath(folder), "") for folder in (".", os.path.dirname(sys.argv[0])))
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys))
    paths = {os.path.abspath(file) for file in files if isinstance(file, str) and os.path.isfile(file)}
    foreign = ("site-packages", "dist-packages", "_autofit_probe", "sitecustomize", os.path.dirname(os.__file__))
    return sorted(path for path in paths if path.startswith(roots) and not any(part in path for part in foreign))
