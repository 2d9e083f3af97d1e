"""How the engine divides the model among the ranks. The same objects tell what it offloads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..loops.base import DeepSpeedEngine, TrainingLoop

FSDP1_STRATEGIES = {"FULL_SHARD": "fsdp_full", "SHARD_GRAD_OP": "fsdp_grad", "HYBRID_SHARD": "fsdp_hybrid"}


class Layout(NamedTuple):
    sharding: str = "none"
    offload: str = "none"


def read(loop: TrainingLoop) -> str:
    return layout(loop).sharding


def layout(loop: TrainingLoop) -> Layout:
    if (engine := loop.engine) is not None:
        return of_engine(engine)
    models = loop.state().models
    modules = [module for model in models for module in model.modules()]
    for module in modules:
        if type(module).__name__ == "FullyShardedDataParallel":
            sharding = FSDP1_STRATEGIES.get(module.sharding_strategy.name, "none")
            return of_fsdp(sharding, module.cpu_offload.offload_params)
    return _of_fsdp2(models, modules)


def of_engine(engine: DeepSpeedEngine) -> Layout:
    parts = {"offload_optimizer": engine.zero_offload_optimizer(), "offload_param": engine.zero_offload_param()}
    zero = {name: {"device": getattr(part.device, "value", part.device)} for name, part in parts.items() if part}
    return of_zero({"stage": int(engine.zero_optimization_stage()), **zero})


def of_zero(zero: dict[str, Any]) -> Layout:
    """From the `zero_optimization` of a DeepSpeed config."""

    def offloads(part: str) -> bool:
        return (zero.get(f"offload_{part}") or {}).get("device", "none") not in ("none", None)

    stage = zero.get("stage", 0)
    sharding = f"zero{stage}" if stage else "none"
    if stage == 3 and offloads("param"):
        return Layout(sharding, "full")
    return Layout(sharding, "optimizer" if offloads("optimizer") else "none")


def of_fsdp(sharding: str, offloads: bool) -> Layout:
    return Layout(sharding, "full" if offloads else "none")


def _of_fsdp2(models: Sequence[torch.nn.Module], modules: list[torch.nn.Module]) -> Layout:
    states = [module._get_fsdp_state() for module in modules if hasattr(module, "_get_fsdp_state")]
    groups = [group for state in states for group in _parameter_groups(state)]
    if not groups:
        return Layout()
    offloads = any(type(group.offload_policy).__name__ == "CPUOffloadPolicy" for group in groups)
    if any(getattr(group.mesh_info, "replicate_mesh_size", 1) > 1 for group in groups):
        return of_fsdp("fsdp_hybrid", offloads)
    # accelerate 1.16 leaves the root's resharding to torch, which has it on until the first forward turns it off.
    roots = [model._get_fsdp_state() for model in models if hasattr(model, "_get_fsdp_state")]
    undecided = [root for root in roots if getattr(root, "_auto_reshard_after_forward", False)]
    decided = [group for state in states if state not in undecided for group in _parameter_groups(state)]
    reshards = any(group.post_forward_mesh_info is not None for group in decided or groups)
    return of_fsdp("fsdp_full" if reshards else "fsdp_grad", offloads)


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # at most one before torch 2.12
