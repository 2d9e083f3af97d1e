"""The knobs that are really in force, read back from the live objects as training begins.

Each file here has its knob's name and a function `read(loop)`, which gives the value, or None if it cannot be read.
The split, the padding, the optimizer and the evaluation's batch are seen in the batches and updates, so they have none.
The splits of a sequence are reported with the engine's plan.
"""

from __future__ import annotations

import contextlib
import importlib
import pkgutil

from ..events import KnobValue
from ..loops.base import NoLoaderError, TrainingLoop


def in_force(loop: TrainingLoop) -> dict[str, KnobValue]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    values = {}
    for name in names:
        with contextlib.suppress(NoLoaderError):
            values[name] = importlib.import_module(f"{__name__}.{name}").read(loop)
    return {name: value for name, value in values.items() if value is not None}
