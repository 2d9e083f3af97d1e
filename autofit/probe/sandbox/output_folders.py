"""Gives the job folders in scratch to save in, so that a trial finds no checkpoints and saves on its own node."""

from __future__ import annotations

import contextlib
import os

from ..config import CONFIG_VARIABLE, ProbeConfig
from ..events import EventWriter, Output


class OutputFolders:
    def __init__(self, config: ProbeConfig, emit: EventWriter) -> None:
        self._emit = emit
        self._outputs = os.path.join(config.scratch, "outputs")

    def add(self, output: str) -> str:
        """Gives the folder that takes the place of one of the job's."""
        path = os.path.abspath(os.path.expanduser(output))
        if (path + os.sep).startswith(self._outputs + os.sep):
            return path
        self._emit(Output(path=path))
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
