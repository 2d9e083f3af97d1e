"""What the hooks have seen of this rank's job, for the program to read."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .events import ProbeConfig, Writer
from .heartbeat import Heartbeat
from .overlay import Overlay
from .reads import Reads


class Session:
    def __init__(self, plan: ProbeConfig) -> None:
        self.plan, self.started = plan, time.monotonic()
        self.emit = Writer(plan.records)
        self.heartbeat = Heartbeat(self.emit, plan.owner_pid)
        self.overlay = Overlay(plan, self.emit)
        self.reads = Reads(plan)

        self.meter: Any = None
        self.accelerator: Any = None
        self.trainer: Any = None
        self.model: Any = None  # the model that trains, as it was before any engine wrapped it
        self.shapes: dict[str, list[int]] = {}  # of the parameters that a save must hold
        self.parsed: list[Any] = []  # what the script's argument parsers gave
        self.step_limits: dict[tuple[int, str], tuple[Any, int]] = {}  # of those, before the probe raised them
        self.schedulers: list[Any] = []
        self.loaders: list[Any] = []
        self.train_loader: Any = None
        self.asked: dict[str, Any] = {}  # the job's TrainingArguments, before the probe changed any

        self.fed_loader: Any = None
        self.batches: Iterator[Any] = iter(())
        self.trained = False  # on the probe's batches
        self.evaluating: Callable[[Any], Any] | None = None  # gives the batches for an evaluation loader
        self.in_backward = False
        self.generated = False  # since the last batch was fetched, so for a loss and not for a log or an evaluation
        self.wrapper_steps = 0
        self.optimizer_steps = 0
        self.before_step: Callable[[], None] | None = None
        self.after_backward: Callable[[Any, dict[str, Any]], None] | None = None
        self.before_update: Callable[[], None] | None = None
        self.on_clip: Callable[[float, Any], None] | None = None

    def fact(self, kind: str, /, **values: Any) -> None:
        """Reports something that is the same on every rank."""
        if self.emit.rank == 0:
            self.emit(kind, **values)

    @property
    def feeding(self) -> bool:
        return self.fed_loader is not None

    @property
    def engine(self) -> Any:
        """The DeepSpeed engine, if there is one."""
        return getattr(getattr(self.accelerator, "deepspeed_engine_wrapped", None), "engine", None)

    def updates(self) -> int:
        """A number that changes with each update, whether or not fp16 overflow made it skip."""
        if self.engine is not None:  # torch's hook fires twice a step under ZeRO-3 and offload
            return int(self.engine.global_steps)
        return self.wrapper_steps + self.optimizer_steps

    def give_up(self, reason: str) -> NoReturn:
        self.emit("unsupported", reason=reason)
        self.leave()

    def leave(self) -> NoReturn:
        """Ends the rank at once: a script saves and uploads on SystemExit and in `finally`."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)
