"""Lets a job resume in its own way, on its own data, and reports how its first update begins. It steers nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NoReturn

from . import events
from .loops.accelerate import LOADER_CLASSES
from .patching import Original, after_import, around, lookup
from .sandbox import network
from .session import Session

_COUNTER = re.compile(r"(\w+_)?(step|iter(ation)?|epoch|update)(_num|_idx|_count)?|(completed|done|global)_\w+s")
_LIMIT = re.compile(r"max|total|last|final|every|warmup|accum|per_|save|log|eval")
_LIBRARIES = ("-packages/", "_autofit_probe")


@dataclasses.dataclass
class _Pass:
    """One iteration over a loader."""

    loader: Any
    given: int = 0  # batches, so far


def _optimizer_steps(optimizers: list[Any]) -> int | None:
    """None where no optimizer counts them, as SGD does not. Some keep the count for each group."""
    holders = [holder for one in optimizers for holder in (*one.state.values(), *one.param_groups)]
    return max((int(holder["step"]) for holder in holders if "step" in holder), default=None)


def _counters() -> dict[str, int]:
    """The script's own variables that read like a count of epochs or steps."""
    found: dict[str, int] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not any(part in frame.f_code.co_filename for part in _LIBRARIES):
            scopes = [frame.f_locals, *(value for value in frame.f_locals.values() if type(value) is dict)]
            for name, value in (pair for scope in scopes for pair in scope.items()):
                if type(value) is int and _COUNTER.fullmatch(text := str(name).lower()) and not _LIMIT.search(text):
                    found.setdefault(str(name), value)
    return found


def _skipped(loader: Any) -> int:
    """By accelerate's skip_first_batches, which wraps the sampler, or else has the loader drop them."""
    return int(lookup(loader, "batch_sampler.skip_batches") or lookup(loader, "skip_batches") or 0)


class Resumption:
    """The hooks of such a trial, in one process."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: events.Resumed | None = None  # from the first backward pass on
        self._pass: _Pass | None = None  # that gave the latest batch
        self._wrapped_loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._shuffle_epoch: int | None = None
        self._trainer: Any = None
        self._lightning: Any = None
        self._has_started = False
        self._has_opened = False

    def install(self) -> None:
        after_import("torch", self._hook_torch)
        self._hook_accelerate()
        self._hook_trainers()
        sys.addaudithook(self._audit)

        def save(original: Original, *args: Any, **kwargs: Any) -> object:
            if not (args and "Storage" in type(args[0]).__name__):  # pickling a tensor saves its storage
                network.cut(self._session.config.has_other_tasks)  # an upload may follow
            return original(*args, **kwargs)

        around("torch", "save")(save)
        around("safetensors.torch", "save_file")(save)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not self._has_opened and isinstance(arguments[0], (str, os.PathLike)):
            path = os.path.realpath(arguments[0])
            self._has_opened = (path + os.sep).startswith(self._session.config.resumes + os.sep)

    def _hook_torch(self, torch: ModuleType) -> None:
        @around(torch.utils.data, "DataLoader.__iter__")
        def iterate(original: Original, loader: Any) -> object:
            iterator = original(loader)
            if loader not in self._wrapped_loaders:
                self._passes[iterator] = _Pass(loader)
            return iterator

        @around(torch.utils.data, "dataloader._BaseDataLoaderIter.__next__")
        def fetch(original: Original, iterator: Any) -> object:
            self._start_rank()
            batch = original(iterator)
            self._session.heartbeat.progress += 1  # skipping hours of a stream takes minutes
            if own := self._passes.get(iterator):
                self._count(own)
            return batch

        @around(torch.autograd, "backward")
        def backward(original: Original, *args: Any, **kwargs: Any) -> object:
            self._seen = self._seen or self._look()
            self._session.heartbeat.progress += 1
            return original(*args, **kwargs)

        def stepped(*_: object) -> None:
            if self._seen and self._trainer is None:
                self._finish(self._seen)

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)

    def _count(self, own: _Pass) -> None:
        own.given += 1
        self._pass = own

    def _hook_accelerate(self) -> None:
        def iterate(original: Original, loader: Any) -> Iterator[object]:
            self._wrapped_loaders.add(loader.base_dataloader)  # which is read one batch ahead
            own = _Pass(loader)
            for batch in original(loader):
                self._count(own)
                yield batch

        for name in LOADER_CLASSES:
            around("accelerate.data_loader", f"{name}.__iter__")(iterate)

        @around("accelerate.data_loader", "SeedableRandomSampler.__iter__")
        def shuffle(original: Original, sampler: Any) -> object:
            self._shuffle_epoch = sampler.epoch
            return original(sampler)

    def _hook_trainers(self) -> None:
        @around("transformers.training_args", "TrainingArguments.__post_init__")
        def post_init(original: Original, args: Any) -> None:
            args.report_to = []
            args.push_to_hub = args.eval_on_start = False
            original(args)

        @around("transformers.trainer", "Trainer.train")
        def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            self._trainer = trainer
            original(trainer, *args, **kwargs)
            self._finish(dataclasses.replace(self._look(), is_over=True))

        @around("transformers.trainer_callback", "CallbackHandler.on_step_end")
        def end_step(_: Original, handler: Any, args: Any, state: Any, control: Any) -> None:
            assert self._seen
            self._finish(dataclasses.replace(self._seen, epoch_after=state.epoch))

        def fit(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            self._lightning = trainer
            original(trainer, *args, **kwargs)
            self._finish(dataclasses.replace(self._look(), is_over=True))

        for package in ("lightning.pytorch", "pytorch_lightning"):
            around(f"{package}.trainer.trainer", "Trainer.fit")(fit)

    def _start_rank(self) -> None:
        torch = sys.modules["torch"]
        if self._has_started:
            return
        self._has_started = True
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._session.emit.rank = torch.distributed.get_rank() if joined else 0
        self._session.heartbeat.start()
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        self._session.emit(events.Device(device=device, world_size=torch.distributed.get_world_size() if joined else 1))

    def _optimizers(self) -> list[Any]:
        return [optimizer for ref in self._session.optimizers if (optimizer := ref()) is not None]

    def _look(self) -> events.Resumed:
        self._start_rank()
        steps = (lookup(scheduler, "last_epoch") for scheduler in self._session.schedulers)
        seen = events.Resumed(
            optimizer_steps=_optimizer_steps(self._optimizers()),
            had_state=any(any(one.state.values()) for one in self._optimizers()),
            schedule_steps=max((count for count in steps if count is not None), default=None),
            has_opened=self._has_opened,
            shuffle_epoch=self._shuffle_epoch,
        )
        return dataclasses.replace(seen, **self._place(), **self._of_loop())

    def _place(self) -> Mapping[str, Any]:
        if self._pass is None:
            return {}
        loader = self._pass.loader
        length = None
        with contextlib.suppress(TypeError):  # a stream
            length = len(loader) + int(lookup(loader, "batch_sampler.skip_batches") or 0)
        # Trainer fetches all batches of an update first. Other loops may fetch and drop the ones that they have had.
        return {"batch": _skipped(loader) + (0 if self._trainer else self._pass.given - 1), "epoch_batches": length}

    def _of_loop(self) -> Mapping[str, Any]:
        if trainer := self._trainer:
            return {
                "update": trainer.state.global_step,
                "last_update": trainer.state.max_steps,
                "micro_batch": trainer._train_batch_size // max(trainer.args.n_gpu, 1),
            }
        if self._lightning:
            return {"update": self._lightning.global_step}
        return {"counters": _counters()}

    def _finish(self, seen: events.Resumed) -> NoReturn:
        session = self._session
        session.emit(dataclasses.replace(seen, has_state=any(any(one.state.values()) for one in self._optimizers())))
        session.emit(events.Done(host_bytes=session.heartbeat.peak_host_bytes()))
        while True:  # until the trial is stopped: the other ranks may still be in a collective with this one
            threading.Event().wait()
