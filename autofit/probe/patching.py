"""Changing a library when the job imports it. The probe imports none first, since scripts set variables before."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Original = Callable[..., Any]  # the function that a hook stands in for, which it gets as its first argument
Patch = Callable[[ModuleType], None]

_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
# These modules and classes bind builtins as they are imported, which a .pth file may have done already.
_EARLY_BINDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"), ("tokenize", ""), ("bz2", ""))
_originals: dict[Original, Original] = {}  # by the hook that took their place
_patches: dict[str, list[Patch]] = {}  # by the module that they wait for


class MissingHookError(Exception):
    """A function that the probe must wrap is not in the installed version of its library."""


# These hear of the error first. Raised, it passes through the job's code, which may catch it or seem to be its cause.
missing_hook_listeners: list[Callable[[MissingHookError], None]] = []


class _Finder:
    """An entry of sys.meta_path that adds the patches to whatever loader the others find."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name not in _patches:
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec and spec.loader:
                spec.loader = _Loader(spec.loader, _patches[name])  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, patches: list[Patch]) -> None:
        self._loader = loader
        self._patches = patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in self._patches:
            patch(module)


_finder = _Finder()


def after_import(name: str, patch: Patch) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _patches.setdefault(name, []).append(patch)


def lookup(owner: object, path: str) -> Any:
    """The attribute at a dotted path, or None. An empty path gives the owner."""
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name, None)
    return owner


def require(owner: object, path: str) -> None:
    """A missing function is an error, unless the module is a project's namesake of a library, such as `wandb.py`."""
    root_class = type(owner).__mro__[-2]  # of an object: the library's class, which the job's may extend
    name = getattr(owner, "__name__", f"{root_class.__module__}.{root_class.__name__}")
    is_installed = {"site-packages", "dist-packages"} & set(str(lookup(owner, "__file__")).split("/"))
    is_library = "." in name or name in sys.stdlib_module_names or is_installed
    if is_library and lookup(owner, path) is None:
        library = name.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "as installed")
        error = MissingHookError(f"autofit's probe needs {name}.{path}, which {library} {version} does not have")
        for listener in missing_hook_listeners:
            listener(error)
        raise error


def _replace(owner: Any, path: str, optional: bool, make: Callable[[Original], object]) -> None:
    if isinstance(owner, str):
        after_import(owner, lambda module: _replace(module, path, optional, make))
    elif (original := lookup(owner, path)) is not None:
        parents, _, name = path.rpartition(".")
        setattr(lookup(owner, parents), name, make(original))
    elif not optional:
        require(owner, path)


def around(owner: object, path: str, *, optional: bool = False) -> Callable[[Original], None]:
    """Decorator that puts a hook in the place of the function at a dotted path in a module.

    Given the module's name, it does so when the job imports that module.
    A missing function is a MissingHookError. Mark it `optional` if only some versions have it, and say which.
    """

    def wrap(hook: Original, original: Original) -> Original:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        _originals[patched] = original
        return patched

    return lambda hook: _replace(owner, path, optional, functools.partial(wrap, hook))


def unhooked(function: Original) -> Original:
    """The function as it was before `around`, for the probe's own calls."""
    return _originals.get(function, function)


class _StandIn:
    """Passes for a builtin or a compiled class. A plain function would bind as a method in 3.10's pathlib."""

    def __init__(self, original: Any, hook: Original) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._hook = hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self._original, *args, **kwargs)

    def __reduce__(self) -> str:  # by name, as the builtin is: `datasets` pickles functions to key its cache
        return str(self.__name__)  # type: ignore[attr-defined]

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)

    def __or__(self, other: object) -> Any:  # in annotations
        return self._original | other

    def __ror__(self, other: object) -> Any:
        return other | self._original


def around_builtin(module: ModuleType, path: str, hook: Original, *, optional: bool = False) -> None:
    """As `around`, for a builtin function, a compiled class or a static method."""

    def make(original: Original) -> _StandIn:
        stand_in = _StandIn(original, hook)
        if lookup(original, "__module__") in ("posix", "_io"):
            stand_in.__module__ = module.__name__  # where pickle finds this very object
        for functions in _CAPABILITIES:  # shutil picks its methods by these
            if original in functions:
                functions.add(stand_in)
        for name, inner in _EARLY_BINDERS:
            binder = lookup(sys.modules.get(name), inner)
            for key in list(lookup(binder, "__dict__") or ()):
                if getattr(binder, key, None) is original:
                    setattr(binder, key, stand_in)
        return stand_in

    _replace(module, path, optional, make)
