"""The learning rate and the optimizer's settings: as the loop's updates use them, and as its scheduler will go on."""

from __future__ import annotations

import contextlib
import copy
import time
import warnings
from typing import Any

import torch

PREVIEW_UPDATES = tuple(2**power for power in range(21))
PREVIEW_SECONDS = 0.3


def rate_of(optimizer: Any) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


def settings_of(optimizer: Any) -> dict[str, float]:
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


def _twin(scheduler: Any) -> Any:
    """A copy that drives an optimizer without weights."""
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=0.0)
    stand_in.param_groups = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
    # Not deepcopy of the whole: a schedule's function may be a method of the trainer.
    shared = {id(function): function for function in getattr(scheduler, "lr_lambdas", ())}
    return copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in, **shared})


def preview(scheduler: Any, done: int, steps_per_update: int) -> dict[int, float]:
    """The rates of later updates, by the number of updates before each. `done` have been made."""
    rates: dict[int, float] = {}
    # One that needs a metric cannot go on alone, and OneCycleLR raises at its end.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no optimizer step came before
        twin, deadline = _twin(scheduler), time.monotonic() + PREVIEW_SECONDS
        for update in (update for update in PREVIEW_UPDATES if update >= done):
            steps = (update - done) * steps_per_update
            if hasattr(twin, "lr_lambdas") and steps:  # a function of the step, so it can jump
                twin.last_epoch, steps = twin.last_epoch + steps - 1, 1
            for _ in range(steps):
                twin.step()
                if time.monotonic() > deadline:
                    return rates
            rates[update], done = rate_of(twin.optimizer), update
    return rates
