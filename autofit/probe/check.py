"""Watches an early update, to tell whether two configurations train alike."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .session import Session


def describe_optimizer(optimizer: Any) -> dict[str, Any]:
    """The update rule, named alike for torch's, DeepSpeed's and bitsandbytes' versions of it."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    name, groups = type(optimizer).__name__.lower(), [group for group in optimizer.param_groups if group["params"]]
    first = (groups or optimizer.param_groups)[0]
    decay = max(group.get("weight_decay") or 0.0 for group in optimizer.param_groups)
    rule = next((known for known in ("adafactor", "adagrad", "adamax", "lion", "sgd") if known in name), name)
    if name.removeprefix("paged").removeprefix("fused").removeprefix("deepspeedcpu").startswith(("adamw", "adam")):
        modes = (getattr(optimizer, "adam_w_mode", False), first.get("decoupled_weight_decay"), "adamw" in name)
        rule = "adamax" if "adamax" in name else "adamw" if any(modes) or not decay else "adam"
    arguments = getattr(optimizer, "args", None)  # bitsandbytes
    return {
        "rule": rule,
        "state_bits": 8 if "8bit" in name or getattr(arguments, "optim_bits", None) == 8 else None,
        "betas": [float(beta) for beta in first.get("betas", ())],
        "eps": first["eps"] if isinstance(first.get("eps"), float) else None,
        "momentum": first.get("momentum") or 0.0,
        "weight_decay": float(decay),
        "foreach": not first.get("fused") and type(optimizer).__module__.startswith("torch."),
    }


def _random_state(device: Any) -> list[Any]:
    return [torch.get_rng_state()] + ([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    rates = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))
    ]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    try:
        yield
    finally:
        for module, name, value in rates:
            setattr(module, name, value)


class FirstUpdate:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._losses: list[Any] = []
        self._norm: Any = None
        self._clipping = 0.0
        self._stepped: dict[str, Any] = {}
        self._compute_dtype: str | None = None
        self._has_output: Any = None
        self._drew_random_numbers = False
        self._wrapper_steps = session.wrapper_steps
        self.recomputed = False

    @property
    def stepped(self) -> bool:
        """False if fp16 overflow made the update skip."""
        return bool(self._stepped)

    @property
    def optimizer(self) -> dict[str, Any]:
        return dict(self._stepped.get("optimizer", {}))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        session = self._session
        session.after_backward, session.on_clip, session.before_update = self._backward, self._clip, self._update
        products = [module for module in session.model.modules() if getattr(module, "weight", None) is not None]
        products = [module for module in products if type(module).__name__.startswith(("Linear", "Conv"))]
        handles = [module.register_forward_hook(self._product) for module in products]
        handles += [module.register_forward_pre_hook(self._forward) for module in products]
        handles.append(register_optimizer_step_pre_hook(self._step))
        before = _random_state(session.meter.device)
        try:
            with _without_dropout(session.model):
                yield
        finally:  # also when a loop that only peeked at a batch drops the generator
            session.after_backward = session.on_clip = session.before_update = None
            for handle in handles:
                handle.remove()
        self._drew_random_numbers = not all(map(torch.equal, before, _random_state(session.meter.device)))

    def _forward(self, *_: Any) -> None:
        self.recomputed |= self._session.in_backward

    def _product(self, module: Any, inputs: Any, output: Any) -> None:
        # bitsandbytes returns the input's type, whatever it computed in.
        if self._compute_dtype is None and isinstance(output, torch.Tensor):
            dtype = getattr(module, "compute_dtype", None) or output.dtype
            self._compute_dtype = str(dtype).removeprefix("torch.")
        if isinstance(output, torch.Tensor) and not self._losses and not self._session.in_backward:
            self._has_output = output.detach().any()

    def is_blank(self) -> bool:
        """Whether the model's last layer gave nothing but zeros."""
        return self._has_output is not None and not bool(self._has_output)

    def _backward(self, loss: Any, options: dict[str, Any]) -> None:
        session = self._session
        if session.engine is None:
            divisor = session.accelerator.gradient_accumulation_steps
        else:
            divisor = session.engine.gradient_accumulation_steps() if options.get("scale_wrt_gas", True) else 1
        self._losses.append(loss.detach().float().mean() / divisor)

    def _clip(self, max_norm: float, norm: Any) -> None:
        self._norm = norm
        if math.isfinite(max_norm):
            self._clipping = float(max_norm)

    def _update(self) -> None:
        accelerator = self._session.accelerator
        if self._norm is None and accelerator._models:
            with contextlib.suppress(RuntimeError):  # the script has unscaled its gradients itself
                accelerator.clip_grad_norm_(accelerator._models[0].parameters(), math.inf)

    def _step(self, optimizer: Any, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if weights and not self._stepped:
            largest = max(weights, key=lambda weight: weight.numel())
            self._stepped = {"optimizer": describe_optimizer(optimizer), "master_bits": 8 * largest.element_size()}

    def training(self) -> dict[str, Any]:
        engine = self._session.engine
        return {
            **self._stepped,
            "compute_dtype": self._compute_dtype,
            "script_stepped": engine is None or self._session.wrapper_steps > self._wrapper_steps,
            "script_clipping": self._clipping,
            # Under DeepSpeed the script's own clipping does nothing.
            "clipping": self._clipping if engine is None else float(engine.gradient_clipping()),
        }

    def gradient(self) -> dict[str, Any]:
        engine = self._session.engine
        norm = self._norm if engine is None else engine.get_global_grad_norm()
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        return {
            "loss": float(sum(self._losses)),
            "norm": None if norm is None else float(norm),
            "random": self._drew_random_numbers,
        }


def learning_rate(session: Session) -> float | None:
    optimizers = session.accelerator._optimizers
    return float(max(group["lr"] for group in optimizers[0].param_groups)) if optimizers else None
