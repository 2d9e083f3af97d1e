"""The probe's part of the sandbox. Under overlayfs the kernel redirects writes; in the other tiers `redirect` does."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from typing import Any

from . import readiness
from .events import CONFIG_VARIABLE, ProbeConfig, Writer
from .patching import after_import, around
from .stand_in import replace


class Overlay:
    def __init__(self, plan: ProbeConfig, emit: Writer) -> None:
        self._plan, self._emit = plan, emit
        self._outputs = os.path.join(plan.scratch, "outputs")

    def install(self) -> None:
        if self._plan.sandbox.tier == "overlay":
            _move_across_mounts()
        else:
            from . import native, redirect
            from .shadow import Shadow

            shadow = Shadow(self._plan.sandbox)
            redirect.install(shadow)
            native.install(shadow)
        readiness.watch(self._plan, self._emit)
        after_import("accelerate.accelerator", _mark_before_prepare)

    def add(self, output: str) -> str:
        """Gives a place in scratch for an output folder, so that a trial finds no checkpoints and saves on its node."""
        path = os.path.abspath(os.path.expanduser(output))
        if (path + os.sep).startswith(self._outputs + os.sep):
            return path
        self._emit("output", path=path)
        with contextlib.suppress(OSError):
            self._mirror_folders(path)
            self._link_own_files(path)
        return self._outputs + path

    def _mirror_folders(self, path: str) -> None:
        """A script counts on those that exist. One with checkpoints is left out, or it would try to resume."""
        if os.path.isdir(os.path.dirname(path)):
            os.makedirs(self._outputs + os.path.dirname(path), exist_ok=True)
        if not any(name.startswith("checkpoint") for name in os.listdir(path)):
            os.makedirs(self._outputs + path, exist_ok=True)

    def _link_own_files(self, path: str) -> None:
        """What the script has put in the folder so far, it may look for under the new name."""
        started = os.stat(os.environ[CONFIG_VARIABLE]).st_mtime_ns
        for name in os.listdir(path):
            if os.lstat(os.path.join(path, name)).st_mtime_ns > started and not name.startswith("checkpoint"):
                os.makedirs(self._outputs + path, exist_ok=True)
                with contextlib.suppress(FileExistsError):  # another rank was first
                    os.symlink(os.path.join(path, name), os.path.join(self._outputs + path, name))

    def training_begins(self) -> None:
        """Once training has begun, what the job writes is no longer data that it prepares."""
        readiness.mark(last=True)


def _mark_before_prepare(module: Any) -> None:
    @around(module.Accelerator, "prepare")
    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        readiness.mark()  # an engine may exhaust the host here, and then no rank gets to say more
        return original(*args, **kwargs)


def _move_across_mounts() -> None:
    """EXDEV comes between the sandbox's mounts, and from overlayfs in a user namespace for any folder of the user's."""

    def move(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        try:
            original(src, dst, **kwargs)
        except OSError as error:
            if error.errno != errno.EXDEV or any(value is not None for value in kwargs.values()):
                raise
            move_by_copying(os.fsdecode(src), os.fsdecode(dst), original)

    replace(os, "rename", move)
    replace(os, "replace", move)


def move_by_copying(source: str, target: str, rename: Any) -> None:
    """The copy gets its name in one step, since other ranks may be waiting for that name."""
    partial = os.path.join(os.path.dirname(target.rstrip(os.sep)), f".moving-{os.urandom(6).hex()}")
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    try:
        if is_folder:
            shutil.copytree(source, partial, symlinks=True)
        else:
            shutil.copy2(source, partial, follow_symlinks=False)
        rename(partial, target)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    if is_folder:
        shutil.rmtree(source)
    else:
        os.unlink(source)
