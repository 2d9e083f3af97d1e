"""Hears of the script's own writes of weights."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from ..patching import Original, around
from ..session import Session

_SHARD_WRITERS = ("deepspeed.runtime.checkpoint_engine", "torch.distributed.checkpoint")


def watch(session: Session) -> None:
    def write(original: Original, *args: Any, **kwargs: Any) -> object:
        saved = args[0] if args else next(iter(kwargs.values()), None)
        if target := (args[1] if len(args) > 1 else kwargs.get("f") or kwargs.get("filename")):
            session.reads.note_written(target)
        is_own = session.has_trained and session.loop is not None and session.loop.runs_to_end
        if not is_own or "Storage" in type(saved).__name__:  # pickling a tensor saves its storage
            return original(*args, **kwargs)
        from ..sandbox import network

        # A periodic save may come before the trial's ending, and an upload after it.
        network.cut(session.config.has_other_tasks)
        session.saves += 1
        if session.ending is None:
            return original(*args, **kwargs)
        with session.ending.saving(saved):
            return original(*args, **kwargs)

    around("torch", "save")(write)
    around("safetensors.torch", "save_file")(write)


def _tensors(saved: object, name: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Each with its key."""
    torch = sys.modules["torch"]
    if isinstance(saved, torch.Tensor):
        yield name, saved
    elif isinstance(saved, torch.nn.Module):
        yield from saved.named_parameters()
    elif depth and isinstance(saved, (Mapping, list, tuple)):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(value, str(key), depth - 1)


def _is_engines_checkpoint() -> bool:
    """Its files hold shards, and it knows how to join them."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.startswith(_SHARD_WRITERS) for module in modules)


def has_weights(saved: object, shapes: Mapping[str, list[int]]) -> bool:
    """By their shapes, since scripts rename them."""
    known = set(map(tuple, shapes.values()))
    return _is_engines_checkpoint() or any(tuple(tensor.shape) in known for _, tensor in _tensors(saved))


def empty_weight(saved: object, shapes: Mapping[str, list[int]]) -> str | None:
    """The key of a weight that ZeRO-3 has left empty."""
    if _is_engines_checkpoint() or any(0 in shape for shape in shapes.values()):
        return None
    return next((key for key, tensor in _tensors(saved) if tensor.is_floating_point() and not tensor.numel()), None)
