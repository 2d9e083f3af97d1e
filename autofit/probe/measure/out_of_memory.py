"""Reports a lack of GPU memory that no traceback would show."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ..events import OutOfMemory
from ..heartbeat import is_compiling
from ..patching import Original, around
from ..session import Session
from . import counters

_NO_PLAN = ("unable to find an engine", "Unable to find a valid cuDNN algorithm")


def watch(session: Session, device: torch.device) -> None:
    has_run_out = False
    refusals_before = 0

    # A script may catch the error and skip the batch, which leaves the other ranks waiting. The allocator's observer
    # would not do: cudaMallocAsync refuses one, and it also hears of the workspaces that cuDNN's convolutions try and
    # do without. Those errors never reach Python.
    @around(torch.cuda, "OutOfMemoryError.__init__")
    def raised(original: Original, *args: Any, **kwargs: Any) -> None:
        nonlocal has_run_out
        original(*args, **kwargs)
        if not is_compiling():  # an autotuner passes over kernels that do not fit
            has_run_out = True
            session.emit(OutOfMemory())

    def step_begins() -> None:
        nonlocal refusals_before
        if has_run_out:  # wait to be stopped, or a later setting would get the blame
            threading.Event().wait()
        refusals_before = counters.read(device.index).refusals

    def failed(error: BaseException) -> None:
        """When no plan's workspace fits, cuDNN's error does not mention memory."""
        if any(words in str(error) for words in _NO_PLAN) and counters.read(device.index).refusals > refusals_before:
            session.emit(OutOfMemory(how="cuDNN found no plan whose workspace fits"))

    session.before_step = step_begins
    session.on_failure = failed
