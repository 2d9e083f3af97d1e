"""autofit finds the fastest training configuration that fits, with short real trials, and trains with it.

The names here are its Python API: docs/python.md. They are loaded on first use, so that `autofit --help` is instant.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autofit.api import plan, read_result, tune
    from autofit.core.errors import UsageError
    from autofit.core.plan import Plan
    from autofit.core.result import Result, Status

__version__ = "0.1.0"
__all__ = ["Plan", "Result", "Status", "UsageError", "plan", "read_result", "tune"]
_HOMES = {"Plan": "core.plan", "Result": "core.result", "Status": "core.result", "UsageError": "core.errors"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'autofit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autofit.{_HOMES.get(name, 'api')}"), name)
