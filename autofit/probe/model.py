"""The model's size and shape, read before an engine shards it or a device runs out of room for it."""

from __future__ import annotations

import collections
import contextlib
import inspect
import math
import os
import sys
from collections.abc import Iterable

import torch
from torch.nn import Module, Parameter

from . import arithmetic, events
from .knobs import attention, quantization
from .loops.base import TrainingLoop
from .patching import lookup
from .reads import module_files

SAMPLED_WEIGHTS = 48
_ATTENTION_FLAGS = {"sdpa": ["_supports_sdpa"], "flash": ["_supports_flash_attn", "_supports_flash_attn_2"]}


def _shape(parameter: Parameter) -> list[int]:
    """The whole shape, also of a ZeRO-3 shard and of weights packed in 4 bits."""
    packed = lookup(parameter, "quant_state.shape")
    return list(packed or getattr(parameter, "ds_shape", parameter.shape))


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(_shape(parameter)) for parameter in parameters)


def _bits(parameters: list[Parameter]) -> int:
    """The width that most of these floating-point weights have."""
    counts: collections.Counter[int] = collections.Counter()
    for parameter in parameters:
        if parameter.is_floating_point() and type(parameter).__name__ != "Params4bit":
            counts[8 * parameter.element_size()] += math.prod(_shape(parameter))
    return max(counts, key=counts.__getitem__, default=32)


def _layers(model: Module) -> list[Module]:
    """The repeated blocks that FSDP should wrap: those that the model names, or the items of its largest list."""
    named = {name for module in model.modules() for name in lookup(module, "_no_split_modules") or ()}
    layers = [module for module in model.modules() if type(module).__name__ in named]
    lists = [module for module in model.modules() if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))]
    return layers or list(max(lists, key=lambda blocks: _count(blocks.parameters()), default=[]))


def _dimension(config: object, *names: str) -> int:
    values = (lookup(source, name) for source in (lookup(config, "text_config"), config) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _attends_fully(model: Module) -> bool:
    config = lookup(model, "config")
    flags = {vars(module)["is_causal"] for module in model.modules() if "is_causal" in vars(module)}
    if kinds := lookup(config, "layer_types"):
        return flags == {True} and set(kinds) == {"full_attention"}
    return flags == {True} and not lookup(config, "sliding_window")


def describe(model: Module, provisional: bool = False) -> events.Model:
    parameters = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    layers = [layer for layer in _layers(model) if _count(layer.parameters())]
    inner = [module for layer in layers for module in layer.modules()]
    linear = [module for module in inner if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"]
    config = lookup(model, "config")
    hidden = _dimension(config, "hidden_size", "d_model", "n_embd", "dim")
    head = getattr(model, "get_output_embeddings", lambda: lookup(model, "lm_head"))()
    adapted = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
    lora_ranks = {name: module.r for name, module in adapted.items() if isinstance(vars(module).get("r"), dict)}
    experts = [module for module in model.modules() if hasattr(module, "experts") and module is not model]
    enable_checkpointing = lookup(model, "activation_checkpointing_enable") or (lambda: None)
    intermediate = _dimension(config, "intermediate_size") or 2 * hidden
    batch_norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    return events.Model(
        provisional=provisional,
        name=type(model).__name__,
        parameters=_count(parameters),
        trainable=_count(trainable),
        quantizable=_count({module.weight for module in linear if not module.weight.requires_grad}),
        largest_layer=max((_count(layer.parameters()) for layer in layers), default=0),
        largest_tensor=max((math.prod(_shape(parameter)) for parameter in parameters), default=0),
        trainable_bits=_bits(trainable),
        frozen_bits=_bits([parameter for parameter in parameters if not parameter.requires_grad] or trainable),
        layer_classes=tuple(sorted({type(layer).__name__ for layer in layers})),
        expert_classes=tuple(sorted({type(module).__name__ for module in experts})),
        hidden=hidden,
        layers=_dimension(config, "num_hidden_layers", "num_layers", "n_layer", "n_layers"),
        heads=_dimension(config, "num_attention_heads", "n_head", "n_heads"),
        key_heads=_dimension(config, "num_key_value_heads", "num_attention_heads"),
        attends_fully=_attends_fully(model),
        intermediate=intermediate * max(1, _dimension(config, "num_experts_per_tok")),
        logits=_dimension(config, "vocab_size") if head is not None else 0,
        adapters=hasattr(model, "peft_config"),
        lora_rank=max((rank for ranks in lora_ranks.values() for rank in ranks.values()), default=0),
        lora_targets=tuple(sorted({name.rpartition(".")[2] for name in lora_ranks})),
        batch_norm=any(module.weight is not None for module in batch_norms),
        placed_by_map=bool(lookup(model, "hf_device_map")),
        can_checkpoint=bool(getattr(model, "supports_gradient_checkpointing", True)),
        switches_checkpointing=any("gradient_checkpointing" in vars(module) for module in model.modules())
        or hasattr(model, "gradient_checkpointing_enable"),
        can_offload_checkpoints="offload" in inspect.signature(enable_checkpointing).parameters,
        attentions=tuple(name for name, flags in _ATTENTION_FLAGS.items() if any(lookup(model, one) for one in flags)),
    )


def _sample_weights(trainable: list[Parameter]) -> list[float]:
    """A few starting values, which tell whether two trials began from the same weights."""
    stride = max(1, len(trainable) // SAMPLED_WEIGHTS)
    # Under ZeRO-3, rank 0's shard begins with the first element.
    tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in trainable[::-1][::stride]]
    plain = [tensor for tensor in tensors if type(tensor) in (torch.Tensor, Parameter) and not tensor.is_meta]
    return [float(tensor.detach()[(0,) * tensor.dim()]) for tensor in plain if tensor.numel()]


def adopt(loop: TrainingLoop, model: Module) -> None:
    """Takes this as the model that trains, unless it is frozen, as a reference model is."""
    session = loop.session
    named = dict(model.named_parameters())
    trainable = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if not trainable:
        return
    session.model = model
    with contextlib.suppress(Exception):  # any object may be called `config`, and no trial may fail for want of MFU
        session.arithmetic = arithmetic.count(model)
    saved = trainable if hasattr(model, "peft_config") else named
    session.shapes_to_save = {name: _shape(parameter) for name, parameter in saved.items()}
    if session.emit.rank != 0:
        return
    session.emit(events.Sources(paths=_local_sources()))
    session.emit(describe(model))
    with contextlib.suppress(Exception):  # any object may be called `config`
        session.emit(events.ModelConfig(text=model.config.to_json_string(use_diff=False)))
    session.emit(events.Weights(values=_sample_weights(list(trainable.values()))))
    # Loading settles these two, and the job may run out of memory before the others can be read.
    loaded = {"quantization": quantization.read(loop), "attention": attention.read(loop)}
    session.emit(events.KnobsInForce(knobs={name: value for name, value in loaded.items() if value is not None}))


def _local_sources() -> list[str]:
    """The project's own modules that the job has imported: a change to one is a change to the job."""
    roots = tuple(os.path.join(os.path.abspath(folder), "") for folder in (".", os.path.dirname(sys.argv[0])))
    paths = {os.path.abspath(file) for file in module_files() if os.path.isfile(file)}
    foreign = ("site-packages", "dist-packages", "_autofit_probe", "sitecustomize", os.path.dirname(os.__file__))
    return sorted(path for path in paths if path.startswith(roots) and not any(part in path for part in foreign))
