"""The cap on torch's allocator: the one that the job sets, and whether one in the allocator's variable would hold."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
from pathlib import Path
from types import FrameType

from ..patching import Original, around

_NAMES = (b"PYTORCH_CUDA_ALLOC_CONF", b"PYTORCH_ALLOC_CONF")
_PASSING = ("os", "collections.abc", "_collections_abc")
_PROBE = __name__.partition(".")[0]
_PROVIDED_FOR = ("axolotl", "trl")  # autofit writes out what these would set, and then they leave the variable alone
_is_overwritten = False
fractions: dict[int, float] = {}  # the cap by device, since torch 2.4 has no get_per_process_memory_fraction


def watch() -> None:
    at_start = {name: os.environb.get(name) for name in _NAMES}

    @around("torch", "_C._cuda_setMemoryFraction", optional=True)  # only builds for CUDA have it
    def set_fraction(original: Original, fraction: float, device: int) -> None:
        original(fraction, device)
        fractions[device] = fraction

    # Many scripts begin by setting the variable, which would undo a cap, or be undone by one.
    @around(os, "putenv")
    def putenv(original: Original, name: str | bytes, value: str | bytes) -> None:
        global _is_overwritten
        original(name, value)
        if os.fsencode(name) not in _NAMES:
            return
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        passing = list(itertools.takewhile(_only_passes_on, frames))
        # Libraries put a copy of the whole environment back, which would keep a cap too.
        in_bulk = any(frame.f_code.co_name == "update" for frame in passing)
        if in_bulk and os.fsencode(value) == at_start[os.fsencode(name)]:
            return
        setter = next(map(_module_of, frames[len(passing) :]), "")
        _is_overwritten |= setter.partition(".")[0] not in _PROVIDED_FOR


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _only_passes_on(frame: FrameType) -> bool:
    return _module_of(frame) in _PASSING or _module_of(frame).startswith(f"{_PROBE}.")


def takes_cap() -> bool:
    """An unknown key in the variable is fatal, and torch has no query, but it ships the header."""
    header = Path(str(sys.modules["torch"].__file__)).parent / "include/c10/cuda/CUDAAllocatorConfig.h"
    knows_key = header.is_file() and '"per_process_memory_fraction"' in header.read_text(errors="replace")
    return knows_key and not _is_overwritten
