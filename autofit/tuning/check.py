"""Refuses wrong input as early as it can be known."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from autofit.core.errors import UsageError
from autofit.core.problem import Problem
from autofit.core.splits import splits
from autofit.core.topology import Topology
from autofit.knobs import SPLIT
from autofit.tuning.context import Context


def before_trials(context: Context) -> None:
    for path in context.job.files:
        if path.is_relative_to(context.folder.path / "config"):
            hint = "give it your own config, or another --out."
            raise UsageError(f"{path} is one of the files that autofit writes", hint)
    for setting in context.job.settings():
        if setting.is_output_folder:
            _writable(Path(os.path.expanduser(setting.value)), f"change {setting.label}.")
    _writable(context.scratch, "name another folder with --scratch.")
    options = context.options
    if context.world_size and (options.global_batch or options.pins.keys() & set(SPLIT)):
        topology = Topology(ranks=context.world_size)
        if global_batch := options.global_batch or topology.global_batch(context.job.stated_update() or 0):
            splits(global_batch, topology, options)  # raises if there is none


def pins(problem: Problem) -> None:
    """Only the first trial shows which knobs the job has no setting for."""
    for knob, values in problem.options.pins.items():
        obstacle = problem.constraints.fixed.get(knob)
        if obstacle and problem.given[knob] not in values:
            raise UsageError(f"cannot set {knob}: {obstacle.cause}", f"{obstacle.next_step}.")


def _writable(folder: Path, hint: str) -> None:
    """Checks without creating the folder, or anything that has a name."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        cause = error.strerror if existing.is_dir() else f"{existing} is a file"
        raise UsageError(f"cannot write to {folder}: {cause}", hint) from None
