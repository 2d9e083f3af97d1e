"""The optimizer's rule, settings and learning rate: as the updates use them, and as the scheduler will go on."""

from __future__ import annotations

import contextlib
import copy
import time
import warnings

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..facts import OptimizerFacts
from ..patching import lookup

PREVIEW_UPDATES = tuple(2**power for power in range(21))
PREVIEW_SECONDS = 0.3


def describe(optimizer: Optimizer) -> OptimizerFacts:
    """The update rule, named alike for torch's, DeepSpeed's and bitsandbytes' versions of it."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    name = type(optimizer).__name__.lower()
    groups = optimizer.param_groups
    first = next((group for group in groups if group["params"]), groups[0])
    decay = max(group.get("weight_decay") or 0.0 for group in groups)
    rule = next((known for known in ("adafactor", "adagrad", "adamax", "lion", "sgd") if known in name), name)
    is_adam = name.removeprefix("paged").removeprefix("fused").removeprefix("deepspeedcpu").startswith("adam")
    if is_adam and "adamax" not in name:
        is_decoupled = "adamw" in name or lookup(optimizer, "adam_w_mode") or first.get("decoupled_weight_decay")
        rule = "adamw" if is_decoupled or not decay else "adam"
    is_8bit = "8bit" in name or lookup(optimizer, "args.optim_bits") == 8  # bitsandbytes
    return OptimizerFacts(
        rule=rule,
        state_bits=8 if is_8bit else None,
        betas=tuple(map(float, first.get("betas", ()))),
        eps=first["eps"] if isinstance(first.get("eps"), float) else None,
        momentum=first.get("momentum") or 0.0,
        weight_decay=float(decay),
        foreach=not first.get("fused") and type(optimizer).__module__.startswith("torch."),
    )


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def rate_of(optimizer: Optimizer) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


def settings_of(optimizer: Optimizer) -> dict[str, float]:
    """Scripts scale each of these by their batch size."""
    groups = optimizer.param_groups
    found = {"weight decay": max(float(group.get("weight_decay") or 0) for group in groups)}
    bases = [float(group["initial_lr"]) for group in groups if group.get("initial_lr")]
    if bases:
        found |= {"base learning rate": max(bases), "lowest group's learning rate": min(bases)}
    for name in ("momentum", "eps"):
        if isinstance(groups[0].get(name), float):
            found[name] = groups[0][name]
    return found | {f"1 - beta{at}": 1 - float(beta) for at, beta in enumerate(groups[0].get("betas", ()), 1)}


def _twin(scheduler: LRScheduler) -> LRScheduler:
    """A copy that drives an optimizer without weights."""
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=0.0)
    stand_in.param_groups = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
    # Not deepcopy of the whole: a schedule's function may be a method of the trainer.
    shared = {id(function): function for function in getattr(scheduler, "lr_lambdas", ())}
    return copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in, **shared})


def preview(scheduler: LRScheduler, done: int, steps_per_update: int) -> dict[int, float]:
    """The rates of later updates, by the number of updates before each. `done` have been made."""
    rates: dict[int, float] = {}
    # One that needs a metric cannot go on alone, and OneCycleLR raises at its end.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no optimizer step came before
        twin = _twin(scheduler)
        deadline = time.monotonic() + PREVIEW_SECONDS
        for update in (update for update in PREVIEW_UPDATES if update >= done):
            steps = (update - done) * steps_per_update
            if hasattr(twin, "lr_lambdas") and steps:  # a function of the step, so it can jump
                twin.last_epoch += steps - 1
                steps = 1
            for _ in range(steps):
                twin.step()
                if time.monotonic() > deadline:
                    return rates
            rates[update] = rate_of(twin.optimizer)
            done = update
    return rates
