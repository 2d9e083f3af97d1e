"""Watches an early update, to tell whether two configurations train alike."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Iterator, Mapping
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import events, facts
from ..loops.base import TrainingLoop
from ..patching import lookup
from .optimizer import describe, rate_of, settings_of, weights_of

_GENERATING = ("generate", "rollout")
_MIXED = {"bfloat16": "bf16", "float16": "fp16"}


def _random_state(device: torch.device) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return states


def _has_tf32() -> bool:
    """From torch 2.9 there is a newer switch, and once that is used, reading the older one raises."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32)


class UpdateWatch:
    """The loss, gradient, precision and optimizer of one update, which is made without dropout."""

    def __init__(self, loop: TrainingLoop) -> None:
        self.optimizer: facts.OptimizerFacts | None = None  # stays None if fp16 overflow makes the update skip
        self.rate = 0.0  # the highest of any optimizer
        self.settings: dict[str, float] = {}  # of the optimizers
        self.recomputed = False  # a layer ran again in the backward pass
        self._loop = loop
        self._session = loop.session
        self._losses: list[torch.Tensor] = []
        self._norm: torch.Tensor | None = None
        self._script_clipping = 0.0
        self._master_bits: int | None = None
        self._compute_dtype: str | None = None
        self._has_output: torch.Tensor | None = None
        self._drew_random_numbers = False
        self._script_steps_before = loop.session.script_steps

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        session = self._session
        before = _random_state(session.meter.device)
        with contextlib.ExitStack() as undo:  # also when a loop that only peeked at a batch drops the generator
            undo.enter_context(mock.patch.object(session, "watch", self))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
            for module in self._loop.model.modules():
                kind = type(module).__name__
                if kind.startswith(("Linear", "Conv")) and lookup(module, "weight") is not None:
                    undo.enter_context(module.register_forward_pre_hook(self._before_layer))
                    undo.enter_context(module.register_forward_hook(self._after_layer))
                for name, value in list(vars(module).items()):
                    if isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in kind)):
                        undo.enter_context(mock.patch.object(module, name, 0.0))
            yield
        self._drew_random_numbers = not all(map(torch.equal, before, _random_state(session.meter.device)))

    def _before_layer(self, *_: object) -> None:
        session = self._session
        self.recomputed |= session.in_backward
        if not (torch.is_grad_enabled() or session.has_generated or torch.compiler.is_compiling()):
            # A model that is not transformers' has its own function for sampling.
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            session.has_generated = any(name in _GENERATING for name in callers)

    def _after_layer(self, module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
        if not isinstance(output, torch.Tensor):
            return
        if self._compute_dtype is None:
            dtype = lookup(module, "compute_dtype") or output.dtype  # bitsandbytes returns the input's type
            self._compute_dtype = str(dtype).removeprefix("torch.")
        if not self._losses and not self._session.in_backward:
            self._has_output = output.detach().any()

    def after_backward(self, loss: torch.Tensor, options: Mapping[str, object]) -> None:
        engine = self._loop.engine
        divisor = 1
        if engine is None:
            divisor = self._loop.state().accumulation
        elif options.get("scale_wrt_gas", True):
            divisor = engine.gradient_accumulation_steps()
        self._losses.append(loss.detach().float().mean() / divisor)

    def on_clip(self, max_norm: float, norm: torch.Tensor) -> None:
        self._norm = norm
        if math.isfinite(max_norm):
            self._script_clipping = float(max_norm)

    def before_update(self) -> None:
        if self._norm is None:
            with contextlib.suppress(RuntimeError):  # the script has unscaled its gradients itself
                self._loop.measure_gradient()

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.rate = max(self.rate, rate_of(optimizer))
        self.settings.update(settings_of(optimizer))
        weights = weights_of(optimizer)
        if weights and not self.optimizer:
            self.optimizer = describe(optimizer)
            self._master_bits = 8 * max(weights, key=lambda weight: weight.numel()).element_size()

    def is_blank(self) -> bool:
        """Whether the model's last layer gave nothing but zeros."""
        return self._has_output is not None and not bool(self._has_output)

    def clipping(self) -> float:
        """Under DeepSpeed the script's own does nothing."""
        engine = self._loop.engine
        return self._script_clipping if engine is None else float(engine.gradient_clipping())

    def precision(self) -> events.Precision:
        """It is mixed if 32-bit weights compute in 16 bits."""
        is_wide = self._master_bits != 16
        return events.Precision(mixed=_MIXED.get(str(self._compute_dtype), "no") if is_wide else "no")

    def training(self) -> events.Training:
        optimizers = self._loop.state().optimizers
        return events.Training(
            stepped=self.optimizer is not None,
            optimizer=self.optimizer,
            master_bits=self._master_bits,
            compute_dtype=self._compute_dtype,
            has_tf32=_has_tf32(),
            script_stepped=self._loop.engine is None or self._session.script_steps > self._script_steps_before,
            script_clipping=self._script_clipping,
            clipping=self.clipping(),
            learning_rate=rate_of(optimizers[0]) if optimizers else None,
        )

    def gradient(self) -> events.Gradient:
        engine = self._loop.engine
        norm = None if engine is None else engine.get_global_grad_norm()
        if norm is None:  # without ZeRO or clipping, DeepSpeed does not work it out
            norm = self._norm
        if norm is not None:
            norm = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)  # FSDP2 gives a DTensor
        return events.Gradient(loss=float(sum(self._losses)), norm=norm, random=self._drew_random_numbers)
