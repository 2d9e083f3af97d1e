"""One forward and backward pass. Of layers that are alike only the first runs, and what it keeps counts for all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import kernels
from .ledger import NOTHING, Ledger, pick_sizes, plus
from .model import adapted, linears, stacks

_DTYPES = {16: torch.bfloat16, 32: torch.float32}  # float16 takes the same, and the CPU lacks some of its kernels


def _hidden_of(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


class _Group:
    """Layers of one class and shape."""

    def __init__(self, step: Step, first: Any) -> None:
        self._step, self._forward = step, first.forward
        self._rest: tuple[Any, ...] | None = None  # of its output, beside the hidden states
        self._kept = self._input = self._written = NOTHING
        self._started = NOTHING
        self.skipped = 0

    def run(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        step, ledger = self._step, self._step.ledger
        before, written, ledger.skips_squares = ledger.live, ledger.written, False
        args, kwargs = tuple(map(step.without_mask, args)), {key: step.without_mask(arg) for key, arg in kwargs.items()}
        self._input = ledger.terms(hidden.numel() * hidden.element_size())
        if hidden.requires_grad:
            hidden.register_hook(self._after_backward)
        forward = functools.partial(self._forward, **kwargs)
        if step.way["checkpointing"]:
            forward = functools.partial(
                checkpoint, forward, use_reentrant=step.way["reentrant"], preserve_rng_state=False
            )
        output = forward(hidden.clone(), *args)  # as any later layer, it gets a tensor that nothing else holds
        self._rest = tuple(output[1:]) if isinstance(output, (tuple, list)) else None
        self._kept = plus(plus(ledger.live, before, -1), self._input, -1)
        self._written = plus(ledger.written, written, -1)
        if _hidden_of(output).requires_grad:
            _hidden_of(output).register_hook(self._before_backward)
        return output

    def skip(self, hidden: Any, *_: Any, **__: Any) -> Any:
        self.skipped += 1
        return hidden if self._rest is None else (hidden, *self._rest)

    def _before_backward(self, _: Any) -> None:
        self._step.ledger.phase, self._started = "layer", self._step.ledger.written

    def _after_backward(self, _: Any) -> None:
        self._step.ledger.phase = None
        self._written = plus(self._written, plus(self._step.ledger.written, self._started, -1))

    def totals(self) -> dict[str, tuple[Any, int]]:
        skipped, every = self.skipped, self.skipped + 1
        kept, inputs = (self._kept, every), (self._input, every)
        return {"skipped": (self._kept, skipped), "kept": kept, "inputs": inputs, "written": (self._written, skipped)}


class Step:
    def __init__(self, model: Any, lora: dict[str, Any], way: dict[str, Any]) -> None:
        self._model, self._lora, self.way = model, lora, way
        self._exits = contextlib.ExitStack()
        self._mask: Any = None

    def _put(self, mapping: dict[str, Any], key: str, value: Any) -> None:
        """Until the step is over: the model is traced again in other ways."""
        self._exits.callback(*((mapping.__setitem__, key, mapping[key]) if key in mapping else (mapping.pop, key)))
        mapping[key] = value

    def without_mask(self, argument: Any) -> Any:
        return None if argument is self._mask and self.way["attention"] == "flash" else argument

    def _group_layers(self) -> tuple[list[_Group], set[Any]]:
        """Gives the groups, and the modules that will not run."""
        groups: dict[Any, _Group] = {}
        idle: set[Any] = set()
        for name, stack in stacks(self._model):
            for layer in stack:
                kind = (name, type(layer), *(weight.shape for weight in layer.parameters()))
                if kind in groups:
                    idle.update(layer.modules())
                    self._put(vars(layer), "forward", groups[kind].skip)
                else:
                    groups[kind] = _Group(self, layer)
                    self._put(vars(layer), "forward", groups[kind].run)
        return list(groups.values()), idle

    def _make_weights(self, idle: set[Any]) -> Iterator[Any]:
        way, rank, made = self.way, self._lora["rank"], {}
        narrow, targets = linears(self._model), adapted(self._model, self._lora["targets"]) if rank else {}
        for name, module in self._model.named_modules():
            if module in idle:
                continue
            widened = way["widened"] and name not in narrow and "experts" not in name
            for key, weight in list(module._parameters.items()):
                if weight is not None and id(weight) not in made:
                    fake = torch.empty(weight.shape, dtype=_DTYPES[32 if widened else way["weight_bits"]])
                    made[id(weight)] = nn.Parameter(fake, requires_grad=not rank)
                    yield made[id(weight)]
                self._put(module._parameters, key, made.get(id(weight)))
            for key, buffer in list(module._buffers.items()):
                if buffer is not None:
                    self._put(module._buffers, key, torch.empty(buffer.shape, dtype=buffer.dtype))
                    yield module._buffers[key]
            if way["quantized"] and name in narrow:
                self._put(vars(module), "forward", kernels.as_quantized(module.forward))
            if name in targets:
                adapter = (targets[name], rank, self._lora["dropout"], _DTYPES[way["adapter_bits"]])
                self._put(vars(module), "forward", kernels.with_adapter(module.forward, *adapter))
            if way["fused_norms"] and type(module).__name__.endswith("RMSNorm"):
                self._put(vars(module), "forward", kernels.FusedNorm.apply)

    def _inputs(self, batch: int, length: int, own_mask: bool) -> dict[str, Any]:
        config, has_tokens = self._model.config, self._model.get_output_embeddings() is not None
        labels = torch.zeros((batch, length) if has_tokens else (batch,), dtype=torch.long)
        if self._model.main_input_name != "input_ids":
            side = getattr(config, "image_size", 224)
            return {"pixel_values": torch.empty(batch, 3, side, side, dtype=self._model.dtype), "labels": labels}
        inputs = {"input_ids": torch.zeros(batch, length, dtype=torch.long), "labels": labels}
        if own_mask:  # transformers would have to look at the values of a flat one
            dtype = self._model.dtype if self.way["attention"] == "eager" else torch.bool
            self._mask = inputs["attention_mask"] = torch.empty(batch, 1, length, length, dtype=dtype)
        return inputs

    def _loss(self, inputs: dict[str, Any]) -> Any:
        head = self._model.get_output_embeddings()
        if not self.way["chunked_loss"] or head is None:
            return self._model(**inputs).loss
        self._put(vars(head), "forward", lambda hidden: hidden)
        if not self._model.config.is_encoder_decoder:
            del inputs["labels"]
        return kernels.ChunkedLoss.apply(self._model(**inputs).logits)

    def trace(self, own_mask: bool) -> dict[str, Any]:
        with self._exits:
            batch, length = pick_sizes(size for weight in self._model.parameters() for size in weight.shape)
            groups, idle = self._group_layers()
            weights = list(self._make_weights(idle))
            for weight in weights:
                if weight.requires_grad:  # where gradients stay is the engine's matter
                    weight.register_post_accumulate_grad_hook(lambda owner: setattr(owner, "grad", None))
            if self._lora["rank"] and self.way["checkpointing"] and self._model.main_input_name == "input_ids":
                hook = self._model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.requires_grad_())
                self._exits.callback(hook.remove)
            self.ledger = ledger = Ledger(batch, length, weights)
            with ledger:
                ledger.phase, ledger.skips_squares = "head", self.way["attention"] == "flash"
                with torch.autocast("cpu", torch.bfloat16, enabled=self.way["autocast"]):
                    loss = self._loss(self._inputs(batch, length, own_mask))
                loss.backward()
        totals = {"skipped": NOTHING, "kept": NOTHING, "inputs": NOTHING, "written": ledger.written}
        for group in groups:
            totals = {key: plus(totals[key], *addition) for key, addition in group.totals().items()}
        return {"head": ledger.peaks["head"], "layer": ledger.peaks.get("layer", [NOTHING]), **totals}
