"""Replaces a builtin function or a compiled class by something that still passes for it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
# These bind builtins as they are imported, which a .pth file may have done already.
_EARLY_BINDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"), ("tokenize", ""), ("bz2", ""))


class _StandIn:
    """A plain function would bind as a method in the class attributes of 3.10's pathlib."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._call = original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._original, *args, **kwargs)

    def __reduce__(self) -> str:  # by name, as the builtin is: `datasets` pickles functions to key its cache
        return str(self.__name__)  # type: ignore[attr-defined]

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)

    def __or__(self, other: Any) -> Any:  # in annotations
        return self._original | other

    def __ror__(self, other: Any) -> Any:
        return other | self._original


def replace(owner: Any, name: str, call: Callable[..., Any]) -> None:
    """`call` gets the original as its first argument."""
    original = getattr(owner, name, None)
    if original is None:  # not in this version, or not on this system
        return
    stand_in = _StandIn(original, call)
    if getattr(original, "__module__", None) in ("posix", "_io"):
        stand_in.__module__ = owner.__name__  # where pickle finds this very object
    setattr(owner, name, stand_in)
    for functions in _CAPABILITIES:  # shutil picks its methods by these
        if original in functions:
            functions.add(stand_in)
    for module, inner in _EARLY_BINDERS:
        binder = getattr(sys.modules.get(module), inner, None) if inner else sys.modules.get(module)
        for key in list(getattr(binder, "__dict__", ())):
            if getattr(binder, key, None) is original:
                setattr(binder, key, stand_in)
