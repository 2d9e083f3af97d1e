"""Renames that cross the sandbox's mounts or layers."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil

from ..patching import Original, around_builtin


def allow_across_mounts() -> None:
    """EXDEV comes between the sandbox's mounts, and from overlayfs in a user namespace for any folder of the user's."""

    def move(original: Original, src: str, dst: str, **kwargs: int | None) -> None:
        try:
            original(src, dst, **kwargs)
        except OSError as error:
            if error.errno != errno.EXDEV or any(value is not None for value in kwargs.values()):
                raise
            move_by_copying(os.fsdecode(src), os.fsdecode(dst), original)

    around_builtin(os, "rename", move)
    around_builtin(os, "replace", move)


def move_by_copying(source: str, target: str, rename: Original) -> None:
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
