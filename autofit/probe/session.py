"""What the hooks have seen of the job in this process, and the calls by which a training loop tells of more."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NoReturn

from . import events
from .config import ProbeConfig
from .heartbeat import Heartbeat
from .parsers import ParsedArguments
from .reads import Reads
from .sandbox.output_folders import OutputFolders
from .sandbox.prepared_data import PreparedData

if TYPE_CHECKING:
    import torch

    from .arithmetic import Arithmetic
    from .ending.ending import Ending
    from .loops.base import Batch, Loader, TrainingLoop
    from .measure.meters import Meter
    from .same_training.update_watch import UpdateWatch


class Session:
    """The probe's state in one process, which may be a rank, a launcher or a helper."""

    meter: Meter  # once `is_rank`

    def __init__(self, config: ProbeConfig) -> None:
        self.config = config
        self.started = time.monotonic()
        self.emit = events.EventWriter(config.records)
        self.heartbeat = Heartbeat(self.emit, config.owner_pid)
        self.output_folders = OutputFolders(config, self.emit)
        self.prepared_data = PreparedData(config, self.emit)
        self.reads = Reads(config)
        self.arguments = ParsedArguments()

        self.is_rank = False
        self.ring_ranks = 1  # that are given the same samples, and each keep a part of every sequence
        self.ulysses_ranks = 1  # that are given their own, and go through each other's together
        self.loop: TrainingLoop | None = None  # the one that the job uses
        self.model: torch.nn.Module | None = None  # the model that trains, as it was before any engine wrapped it
        self.arithmetic: Arithmetic | None = None  # that model's, if it can be told
        self.shapes_to_save: dict[str, list[int]] = {}  # by parameter
        self.schedulers: list[torch.optim.lr_scheduler.LRScheduler] = []

        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self.is_feeding = False  # a trial has begun to drive the loop
        self.fed_loader: Loader | None = None  # the loader in whose place the probe gives the batches
        self.batches: Iterator[Batch] = iter(())
        self.eval_batches: Callable[[Loader], Iterator[Batch]] | None = None  # during an evaluation
        self.has_trained = False  # on the probe's batches
        self.in_backward = False
        self.has_generated = False  # since the last batch was fetched, so for a loss and not for a log or an evaluation
        self.has_evaluated_early = False  # at full size, before its first update
        self.saves = 0  # that the script has made of its own accord
        self.backward_passes = 0
        self.script_steps = 0  # updates that the loop has asked for
        self.optimizer_steps = 0  # calls of a torch optimizer's step

        # What the measurements listen to.
        self.before_step: Callable[[], None] | None = None
        self.after_backward: Callable[[], None] | None = None
        self.watch: UpdateWatch | None = None
        self.ending: Ending | None = None
        self.on_failure: Callable[[BaseException], None] | None = None

    def emit_once(self, event: events.ProbeEvent) -> None:
        """Reports something that is the same on every rank."""
        if self.emit.rank == 0:
            self.emit(event)

    def start_rank(self, device: torch.device, rank: int, world_size: int) -> None:
        """A loop calls this as soon as it knows its device. Calling it again does no harm."""
        from .measure import meters

        if self.is_rank and self.meter.device.type == device.type:
            return
        self.emit.rank = rank  # under srun, the script may have set RANK itself
        if self.is_rank:
            self.meter.close()  # TrainingArguments(use_cpu=True) has replaced an earlier device
        else:
            self.heartbeat.start()
            atexit.register(self._close_meter, os.getpid())
        self.meter = meters.for_device(self, device)
        self.is_rank = True
        self.emit(self.meter.describe(world_size))

    def _close_meter(self, pid: int) -> None:
        if self.is_rank and os.getpid() == pid:
            self.meter.close()  # an interpreter that exits with torch's profiler on dies of SIGSEGV

    @contextlib.contextmanager
    def backward(self, loss: torch.Tensor, options: Mapping[str, object]) -> Iterator[None]:
        """A loop makes each backward pass within this. `options` are the keyword arguments of that pass."""
        if self.has_generated and self.is_feeding and not self.ending:
            self.give_up("it generates while it trains, which cannot be vetted")
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward = False
        self.backward_passes += 1
        self.has_trained = self.is_feeding
        self.heartbeat.progress += 1
        if self.after_backward:
            self.after_backward()
        if self.watch:
            self.watch.after_backward(loss, options)

    def clipped(self, max_norm: float, norm: torch.Tensor) -> torch.Tensor:
        if self.watch:
            self.watch.on_clip(max_norm, norm)
        return norm

    def update_begins(self) -> None:
        """A loop calls this when the gradients of an update are complete, before its optimizer steps."""
        if self.watch:
            self.watch.before_update()
        self.script_steps += 1

    def give_up(self, reason: str) -> NoReturn:
        emit = events.EventWriter(self.config.records)  # the session's own is silent in a forked data worker
        emit.rank = self.emit.rank
        emit(events.Unsupported(reason=reason))
        self.leave()

    def leave(self) -> NoReturn:
        """Ends the process at once: a script saves and uploads on SystemExit and in `finally`."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)
