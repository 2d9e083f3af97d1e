"""Which activations are recomputed, and whether those that are kept move to the host."""

import sys

import torch

from ..loops.base import TrainingLoop
from ..patching import lookup


def read(loop: TrainingLoop) -> str:
    modules = switched_on(loop.model)
    classes = {type(module).__name__ for module in loop.model.modules()}
    if any(map(_saves_on_host, modules)) or "OffloadWrapper" in classes or loop.state().offloads_activations:
        return "offload"
    if (every := one_layer_in(loop.model)) > 1:
        return f"every_{every}"
    if any(map(_keeps_some, modules)):
        return "selective"
    return "on" if modules or "CheckpointWrapper" in classes else "off"


def called_by_model() -> str:
    """For a model that was seen to recompute. DeepSpeed's function for that has a switch for the host."""
    deepspeed = sys.modules.get("deepspeed.runtime.activation_checkpointing.checkpointing")
    return "offload" if lookup(deepspeed, "CPU_CHECKPOINT") else "on"


def switched_on(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that use transformers' checkpointing."""
    return [module for module in model.modules() if vars(module).get("gradient_checkpointing") is True]


def layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that transformers counts for `every_n_layers`."""
    kind = lookup(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer") or ()
    return [module for module in model.modules() if isinstance(module, kind)]


def one_layer_in(model: torch.nn.Module) -> int:
    """1 unless the checkpointed layers are every n-th from the first, as `every_n_layers` leaves them."""
    flags = [bool(layer.gradient_checkpointing) for layer in layers(model)]
    every = [*flags, True].index(True, 1) if flags else 1
    return every if flags == [index % every == 0 for index in range(len(flags))] else 1


def _keeps_some(module: torch.nn.Module) -> bool:
    """TRL and Axolotl give torch's checkpoint a policy that keeps attention's output."""
    return "context_fn" in (lookup(module, "_gradient_checkpointing_func.keywords") or ())


def _saves_on_host(module: torch.nn.Module) -> bool:
    """As transformers' own checkpointing function may, and the one that LLaMA-Factory has from Unsloth does."""
    function = lookup(module, "_gradient_checkpointing_func")
    names_used = lookup(function, "func.__code__.co_names") or ()
    return "save_on_cpu" in names_used or str(lookup(function, "__self__.__name__")).startswith("Unsloth")
