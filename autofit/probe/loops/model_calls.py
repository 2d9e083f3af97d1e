"""Watches the script's calls of its model, until a loader is fed. If none is, each such call stands for a fetch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from .. import events
from ..measure.own_feed import OwnFeed
from ..same_training.exits import module_calls_under_way
from ..session import Session
from . import thinning
from .thinning import Arguments

if TYPE_CHECKING:
    from .plain import TorchLoop


class ModelCalls:
    """`in_charge` gives the job's loop, or None if that has hooks of its own."""

    def __init__(self, session: Session, in_charge: Callable[[], TorchLoop | None]) -> None:
        self._session = session
        self._in_charge = in_charge
        self._handle: torch.utils.hooks.RemovableHandle | None = None
        self._has_evaluated = False
        self._backward_passes = -1  # as of the last call that counted
        self._generated_before: int | None = None  # the update that last followed a generation

    def watch(self) -> None:
        self.stop()
        self._handle = torch.nn.modules.module.register_module_forward_pre_hook(self._before_any_module)

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()

    def _before_any_module(self, module: Module, args: Arguments) -> Arguments | None:
        if torch.compiler.is_compiling():
            return None
        loop = self._in_charge()
        if loop is None:
            self.stop()
            return None
        if not self._session.optimizers or module_calls_under_way() > 1 or not loop.trains(module):
            return None
        kwargs = sys._getframe(1).f_locals["kwargs"]  # torch gives them to a module's own hooks, not to a global one
        if not torch.is_grad_enabled():
            return self._before_early_evaluation(loop, module, args, kwargs)
        if not loop.is_in_loop():  # a check of shapes, or a count of operations
            return None
        self._begin(loop, module, args or kwargs)
        return self._before_model(module, args, kwargs)[0]

    def _before_early_evaluation(
        self, loop: TorchLoop, module: Module, args: Arguments, kwargs: dict[str, Any]
    ) -> Arguments:
        """Only a confirmation runs it at full size. Any other launch must get as far as the loop."""
        session = self._session
        is_spared = session.config.shrinks_check and not session.config.confirms
        session.heartbeat.progress += 1
        if not self._has_evaluated:
            self._has_evaluated = True
            loop.take_charge()
            if not is_spared:
                session.emit(session.meter.peak("load", 0))
                session.has_evaluated_early = True
            session.emit(events.OwnPhase(phase="loop_check" if is_spared else "eval"))
        return thinning.thin_call(module, args, kwargs) if is_spared else args

    def _begin(self, loop: TorchLoop, module: Module, inputs: object) -> None:
        session = self._session
        self.stop()
        loop.take_charge()
        micro_batch = loop.loader_batch or thinning.count_samples(inputs)
        if not micro_batch:
            session.give_up("it has no DataLoader, and its model is called without a tensor that shows the batch")
        self._loop = loop
        self._feed = OwnFeed(session, inputs, micro_batch)
        loop.feeds_itself = True
        session.emit(events.Phase(phase="scan"))
        loop.begin_trial(self._feed)
        hook = self._before_model
        if "torch._dynamo" in sys.modules:  # the script may have compiled the code that calls its model
            hook = torch.compiler.disable(hook)
        self._handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def _before_model(self, module: Module, args: Arguments, kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        session = self._session
        feed = self._feed
        if not torch.is_grad_enabled() or session.in_backward:
            session.heartbeat.progress += 1
            return args, kwargs
        if session.backward_passes != self._backward_passes:  # or it is a second call for the same batch
            self._backward_passes = session.backward_passes
            self._refuse_generation()
            feed.inputs = args or kwargs
            feed.is_thin = False
            next(session.batches)
            feed.inputs = None
        return thinning.thin_call(module, args, kwargs) if feed.is_thin else args, kwargs

    def _refuse_generation(self) -> None:
        """Before one update it may be for a log. Before two in a row, it makes the training data."""
        session = self._session
        if session.has_generated and not session.ending:
            update = self._loop.count_updates()
            if self._generated_before == update - 1:
                session.give_up("it generates while it trains, which cannot be vetted")
            self._generated_before = update
