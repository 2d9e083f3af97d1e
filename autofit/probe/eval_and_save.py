"""Evaluates and saves once, as the job will, to see what that takes and what comes of it."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from . import ranks
from .feed import Feed
from .session import Session

EVAL_BATCHES = 2
_WRAPPER_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_flat_param")


class _Evaluation:
    """Gives an evaluation loader's worst batch in place of its own, and works out what the whole set would keep."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loaders = 0
        self.micro_batch: int | None = None
        self.whole = True
        self.batches = 0  # that the whole set has on each rank
        self.kept_bytes = 0  # for each of them

    def feed(self, loader: Any) -> Iterator[Any]:
        self._loaders += 1
        feed = Feed(self._session, loader, f"{self._session.plan.scan_cache}.eval{self._loaders}")
        self.micro_batch = feed.micro_batch or 1
        self.whole &= feed.whole
        self.batches = max(self.batches, math.ceil(len(feed.rows) / self.micro_batch / ranks.world_size()))
        loader.begin()
        for batch in itertools.islice(feed.worst(min(self.micro_batch, len(feed.rows))), EVAL_BATCHES):
            self._session.heartbeat.progress += 1
            yield feed.to_device(batch)
        loader.end()

    def metrics(self, predictions: Any, **_: Any) -> dict[str, float]:
        self.kept_bytes = max(self.kept_bytes, _bytes(list(predictions)) // EVAL_BATCHES)
        return {}


def _bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(_bytes, value)) if isinstance(value, (list, tuple)) else int(getattr(value, "nbytes", 0))


@contextlib.contextmanager
def short_evaluation(session: Session) -> Iterator[_Evaluation]:
    evaluation = _Evaluation(session)
    session.evaluating = evaluation.feed
    session.emit("phase", phase="eval", setting=0)
    yield evaluation
    session.evaluating = None
    if not session.feeding:
        session.emit("phase", phase="load", setting=0)


def evaluate_and_save(
    session: Session, train_loader: Any, phase: Callable[[str], None], measure: Callable[..., float]
) -> None:
    if session.trainer is None:
        _evaluate_plain(session, train_loader, measure)
    elif session.trainer.eval_dataset is None:
        session.fact("eval", absent=True)
    elif _evaluate_trainer(session, measure) > 1:
        return
    phase("save")
    _save(session)
    measure("save")
    session.model.train()


def _evaluate_trainer(session: Session, measure: Callable[..., float]) -> float:
    trainer, args = session.trainer, session.trainer.args
    with short_evaluation(session) as evaluation:
        # The script's own metric may not bear a set of two batches. What counts is how much is kept for it.
        if trainer.compute_metrics is not None and not args.batch_eval_metrics:
            trainer.compute_metrics = evaluation.metrics
        callbacks = trainer.callback_handler.callbacks
        trainer.callback_handler.callbacks = []  # they act on the metrics: stopping early, uploading, notifying
        trainer.evaluate()
        trainer.callback_handler.callbacks = callbacks
    # Trainer joins each batch's outputs to all before them, so for a moment it holds them twice.
    copies = 2 if getattr(args, "eval_do_concat_batches", True) else 1
    on_device = min(evaluation.batches, args.eval_accumulation_steps or evaluation.batches)
    if session.meter.device.type == "cpu":
        on_device = evaluation.batches
    projected = copies * evaluation.kept_bytes * max(on_device - EVAL_BATCHES, 0)
    session.emit("host_projection", bytes=evaluation.kept_bytes * evaluation.batches)
    partial = None if evaluation.whole else "only part of the evaluation data was scanned"
    session.fact("eval", micro_batch=evaluation.micro_batch, partial=partial)
    return measure("eval", projected)


def _evaluate_plain(session: Session, train_loader: Any, measure: Callable[..., float]) -> None:
    others = [loader for loader in session.loaders if loader is not train_loader]
    if not others:
        session.fact("eval", unchecked="the loop prepares no other data loader, so any evaluation is out of sight")
        return
    model = session.accelerator._models[0]
    model.eval()
    try:
        with short_evaluation(session) as evaluation, torch.no_grad():
            for batch in itertools.chain.from_iterable(others):
                model(**batch) if isinstance(batch, Mapping) else model(batch[0])
    except (TypeError, ValueError, KeyError, IndexError):
        session.evaluating = None
        session.fact("eval", unchecked="the model could not be called on an evaluation batch as it comes")
        return
    partial = "the model ran on the worst evaluation batch, but the loop's own evaluation code did not"
    session.fact("eval", micro_batch=evaluation.micro_batch, partial=partial)
    measure("eval")


def _save(session: Session) -> None:
    trainer, folder = session.trainer, os.path.join(session.plan.scratch, "saved")
    if trainer is None:
        state = session.accelerator.get_state_dict(session.accelerator._models[0]) or {}
        shapes = {name.removeprefix("_orig_mod."): list(getattr(value, "shape", ())) for name, value in state.items()}
        partial = "the weights were gathered, but the loop's own saving code did not run"
        session.fact("save", partial=partial, fault=_fault(session.shapes, shapes))
        return
    checkpoints = session.asked["save_strategy"] != "no"
    weights = sum(math.prod(shape) for shape in session.shapes.values())
    # Four bytes for each weight and for each of two optimizer moments, and FSDP's second copy of the weights.
    unchecked = _lack_of_room(session, weights * (16 if checkpoints and not session.asked["save_only_model"] else 4))
    if unchecked and _lack_of_room(session, weights * 4):
        session.fact("save", unchecked=unchecked)
        return
    if checkpoints and not unchecked:
        trainer.args.output_dir = folder
        trainer._save_checkpoint(trainer.model_wrapped, None)
        _clear(session, folder)
    trainer.save_model(folder)
    ranks.barrier(session)
    if session.emit.rank == 0:
        skipped = unchecked and f"the model was saved, but no checkpoint: {unchecked}"
        session.emit("save", partial=skipped, fault=_fault(session.shapes, _saved_shapes(folder)))
    _clear(session, folder)


def _lack_of_room(session: Session, needed: int) -> str | None:
    """Why some rank's scratch cannot take this many bytes. Every rank gets the same answer."""
    disk = shutil.disk_usage(session.plan.scratch)
    free, is_memory = disk.free if disk.total else math.inf, False  # ramfs has no size
    # autofit keeps this file up to date where scratch is held in memory. Half is left for the state that is gathered.
    with contextlib.suppress(FileNotFoundError), open(os.path.join(os.path.dirname(__file__), "scratch_room")) as room:
        free, is_memory = min(free, int(room.read()) // 2), True
    negated_free, in_memory = ranks.largest(session, -free, is_memory and needed > free)
    if needed <= -negated_free:
        return None
    lack = f"it may take {needed / 2**30:.1f} GiB, and scratch has {-negated_free / 2**30:.1f} GiB"
    if in_memory:
        return f"{lack}, as it is held in memory; name a folder on a disk with --scratch"
    return f"{lack}; name a larger folder with --scratch"


def _clear(session: Session, folder: str) -> None:
    ranks.barrier(session)
    shutil.rmtree(folder, ignore_errors=True)  # on every rank, since each node has a scratch of its own
    ranks.barrier(session)


def _saved_shapes(folder: str) -> dict[str, list[int]]:
    shapes = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else []:
        path = os.path.join(folder, name)
        if name.endswith(".safetensors"):
            with open(path, "rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            shapes.update({key: entry["shape"] for key, entry in header.items() if key != "__metadata__"})
        elif name.endswith(".bin") and name.startswith(("pytorch_model", "adapter_model")):
            tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            shapes.update({key: list(tensor.shape) for key, tensor in tensors.items()})
    return shapes


def _fault(expected: dict[str, list[int]], saved: dict[str, list[int]]) -> str | None:
    """Why the saved model would not load as the model that trained."""
    if not saved:
        return "saving the model wrote no weights"
    if wrapped := next((key for key in saved if any(name in key for name in _WRAPPER_NAMES)), None):
        return f"the saved model has an engine's name in its key {wrapped}"
    for key in expected.keys() & saved.keys():
        if saved[key] != expected[key]:
            return f"{key} was saved with shape {saved[key]}, not {expected[key]}"
    # PEFT and transformers rename and split tensors as they save, so the rest is held to its number of weights.
    lacking = sum(math.prod(shape) for key, shape in expected.items() if key not in saved)
    renamed = sum(math.prod(shape) for key, shape in saved.items() if key not in expected)
    return f"the saved model lacks {lacking - renamed:,} weights" if renamed < lacking else None
