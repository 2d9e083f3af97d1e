"""Hears of the script's own writes of weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ..patching import Original, around
from ..session import Session


def watch(session: Session) -> None:
    def write(original: Original, *args: Any, **kwargs: Any) -> object:
        saved = args[0] if args else next(iter(kwargs.values()), None)
        is_own = session.has_trained and session.loop is not None and session.loop.runs_to_end
        if not is_own or "Storage" in type(saved).__name__:  # pickling a tensor saves its storage
            return original(*args, **kwargs)
        from ..sandbox import network

        network.cut()  # a periodic save may come before the trial's ending, and an upload after it
        session.saves += 1
        if session.ending is None:
            return original(*args, **kwargs)
        with session.ending.saving(saved):
            return original(*args, **kwargs)

    around("torch", "save")(write)
    around("safetensors.torch", "save_file")(write)


def shard_in(saved: object, shapes: Mapping[str, list[int]], depth: int = 2) -> str | None:
    """The name of a weight that ZeRO-3 has left empty. DeepSpeed's own checkpoints have the weights elsewhere."""
    if not isinstance(saved, Mapping) or "ds_version" in saved or not depth:
        return None
    for key, value in saved.items():
        name = str(key).removeprefix("module.")
        if isinstance(value, sys.modules["torch"].Tensor):
            if name in shapes and 0 not in shapes[name] and not value.numel():
                return name
        elif found := shard_in(value, shapes, depth - 1):
            return found
    return None
