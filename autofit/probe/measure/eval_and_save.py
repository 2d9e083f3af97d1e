"""The parts from which a loop makes its `evaluate` and its `save`, and the checks on what they give."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from .. import events, ranks
from ..config import ROOM_FILE
from ..loops.base import Batch, Loader, TrainingLoop
from ..session import Session
from .feed import Feed

EVAL_BATCHES = 2
_WRAPPER_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_flat_param")


class ShortEvaluation:
    """A context in which any loader gives its worst batch a few times. It works out what the whole set would keep."""

    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self._loaders = 0
        self.micro_batch: int | None = None
        self.is_whole = True  # all of the data was scanned
        self.batches = 0  # that the whole set has on each rank
        self.kept_bytes = 0  # for each of them

    def __enter__(self) -> ShortEvaluation:
        self._loop.session.eval_batches = self._feed
        self._loop.session.emit(events.Phase(phase="eval"))
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.session.eval_batches = None

    def _feed(self, loader: Loader) -> Iterator[Batch]:
        self._loaders += 1
        feed = Feed(self._loop, loader, f"{self._loop.session.config.scan_cache}.eval{self._loaders}")
        self.micro_batch = feed.micro_batch or 1
        self.is_whole &= feed.is_whole
        data_ranks = ranks.data_ranks(self._loop.session)
        self.batches = max(self.batches, math.ceil(len(feed.rows) / self.micro_batch / data_ranks))
        # On several ranks, accelerate's even_batches fills a short batch by repeating samples.
        samples = self.micro_batch if ranks.world_size() > 1 else min(self.micro_batch, len(feed.rows))
        loader.begin()
        for batch in itertools.islice(feed.worst(samples), EVAL_BATCHES):
            self._loop.session.heartbeat.progress += 1
            yield loader.to_device(batch)
        loader.end()

    def weigh_predictions(self, predictions: Iterable[object], **_: object) -> dict[str, float]:
        """Stands in for the job's metrics."""
        self.kept_bytes = max(self.kept_bytes, _bytes(list(predictions)) // EVAL_BATCHES)
        return {}


def _bytes(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(_bytes, value)) if isinstance(value, (list, tuple)) else int(getattr(value, "nbytes", 0))


def evaluate_model(loop: TrainingLoop, loaders: Sequence[Iterable[Batch]]) -> events.Evaluated:
    """In case that the script's own evaluation is not reached: runs the model on its other loaders."""
    if not loaders:
        return events.Evaluated(unchecked="the loop prepares no other data loader, so any evaluation is out of sight")
    model = loop.state().models[0]
    model.eval()
    try:
        with ShortEvaluation(loop) as evaluation, torch.no_grad():
            for batch in itertools.chain.from_iterable(loaders):
                if isinstance(batch, Mapping):
                    model(**batch)
                else:
                    model(batch if isinstance(batch, torch.Tensor) else batch[0])
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        if "memory" in str(error).lower():
            raise
        return events.Evaluated(unchecked="the model could not be called on an evaluation batch as it comes")
    partial = "the model ran on the worst evaluation batch, but the loop's own evaluation code did not"
    return events.Evaluated(micro_batch=evaluation.micro_batch, partial=partial)


def check_gathered(session: Session, state_dict: Mapping[str, object]) -> events.Saved:
    """In case that the script's own saving is not reached."""
    shapes = {name.removeprefix("_orig_mod."): list(getattr(value, "shape", ())) for name, value in state_dict.items()}
    partial = "the weights were gathered, but the loop's own saving code did not run"
    return events.Saved(partial=partial, fault=_fault(session.shapes_to_save, shapes))


class SaveFolder:
    """The folder in scratch to which a loop saves. Every rank must make the same calls."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.path = os.path.join(session.config.scratch, "saved")

    def lack_of_room(self, needed_bytes: int) -> str | None:
        """Why some rank's scratch cannot take this many bytes. Every rank gets the same answer."""
        disk = shutil.disk_usage(self._session.config.scratch)
        free_bytes = disk.free if disk.total else math.inf  # ramfs has no size
        lacks_memory = False
        # autofit keeps this file up to date where scratch is held in memory.
        with contextlib.suppress(FileNotFoundError), open(Path(__file__).parents[1] / ROOM_FILE) as room:
            free_bytes = min(free_bytes, int(room.read()) // 2)  # half is left for the state that is gathered
            lacks_memory = needed_bytes > free_bytes
        negated_free_bytes, any_lacks_memory = ranks.largest(self._session, -free_bytes, lacks_memory)
        if needed_bytes <= -negated_free_bytes:
            return None
        lack = f"it may take {needed_bytes / 2**30:.1f} GiB, and scratch has {-negated_free_bytes / 2**30:.1f} GiB"
        if any_lacks_memory:
            return f"{lack}, as it is held in memory; name a folder on a disk with --scratch"
        return f"{lack}; name a larger folder with --scratch"

    def fault(self) -> str | None:
        """On rank 0, why the model in the folder would not load as the model that trained."""
        ranks.barrier(self._session)
        return _fault(self._session.shapes_to_save, self._saved_shapes()) if self._session.emit.rank == 0 else None

    def clear(self) -> None:
        ranks.barrier(self._session)
        shutil.rmtree(self.path, ignore_errors=True)  # on every rank, since each node has a scratch of its own
        ranks.barrier(self._session)

    def _saved_shapes(self) -> dict[str, list[int]]:
        shapes = {}
        for path in Path(self.path).glob("*"):
            if path.suffix == ".safetensors":
                with open(path, "rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                shapes.update({key: entry["shape"] for key, entry in header.items() if key != "__metadata__"})
            elif path.suffix == ".bin" and path.name.startswith(("pytorch_model", "adapter_model")):
                tensors = torch.load(str(path), map_location="cpu", mmap=True, weights_only=True)
                shapes.update({key: list(tensor.shape) for key, tensor in tensors.items()})
        return shapes


def _fault(expected: dict[str, list[int]], saved: dict[str, list[int]]) -> str | None:
    if not saved:
        return "saving the model wrote no weights"
    for key in saved:
        if any(name in key for name in _WRAPPER_NAMES):
            return f"the saved model has an engine's name in its key {key}"
    for key in expected.keys() & saved.keys():
        if saved[key] != expected[key]:
            return f"{key} was saved with shape {saved[key]}, not {expected[key]}"
    # PEFT and transformers rename and split tensors as they save, so the rest is held to its number of weights.
    lacking = sum(math.prod(shape) for key, shape in expected.items() if key not in saved)
    renamed = sum(math.prod(shape) for key, shape in saved.items() if key not in expected)
    return f"the saved model lacks {lacking - renamed:,} weights" if renamed < lacking else None
