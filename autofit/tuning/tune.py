"""The flow of a tuning: check the input, reuse a result or measure one, write it out and sum it up."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import Facts
from autofit.core.result import Result
from autofit.core.topology import Topology
from autofit.engines.sequence import SIZES
from autofit.knobs import SPLIT
from autofit.report.progress import say
from autofit.report.summary import summary
from autofit.store import archive
from autofit.tuning import reuse, write_out
from autofit.tuning.context import Context


def tune(context: Context) -> Result:
    """Leaves the folder locked, so that a hand-over can claim its files first."""
    _check_input(context)
    folder = context.folder
    folder.lock(on_wait=lambda: say(f"waiting for another autofit that is using {folder}"))
    retunes = context.options.retune and not reuse.has_retuned(context)
    found = reuse.begun_with(context)
    stored = match = None
    if found is None and not retunes:
        stored = folder.read_result()
        match = reuse.best_match(context, stored)
    if match and match.reads and not match.changes:
        found = match.result
        if found is not stored:
            context.archive.keep(stored)
            context.archive.write_reads(match.reads)  # they may be another folder's
    is_reused = found is not None
    if found is None:
        from autofit.tuning.measure import measure  # it imports the search

        context.archive.keep(stored)
        found = measure(context, match, retunes)

    result, rendered = write_out.config_and_script(context, found)
    if found.seal or not is_reused:  # a result that a requeued job began with may have none
        result = replace(result, seal=archive.seal(result))
    folder.write_result(result)
    if result != stored or not folder.report.exists():
        write_out.report(context, result, rendered)
    text = summary(result, str(folder))
    say(f"reusing the stored result, {text}" if is_reused else text)
    return result


def _check_input(context: Context) -> None:
    """Refuses what is known to be wrong before any trial."""
    for path in context.job.files:
        if path.is_relative_to(context.folder.path / "config"):
            hint = "give it your own config, or another --out."
            raise UsageError(f"{path} is one of the files that autofit writes", hint)
    for setting in context.job.settings:
        if setting.is_output_folder:
            _check_writable(Path(os.path.expanduser(setting.value)), f"change {setting.label}.")
    _check_writable(context.scratch, "name another folder with --scratch.")
    options = context.options
    if context.world_size and (options.global_batch or options.pins.keys() & set(SPLIT)):
        stated = Candidate(context.job.opened(Facts()).engine_config.knobs)
        if stated.sequence_ranks > 1 or options.pins.keys() & SIZES:  # then only the search can tell
            return
        topology = Topology(ranks=context.world_size)
        if global_batch := options.global_batch or topology.global_batch(context.job.stated_update() or 0):
            topology.splits(global_batch, options.pins)  # raises if there is none


def _check_writable(folder: Path, hint: str) -> None:
    """Checks without creating the folder, or anything that has a name."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        cause = error.strerror if existing.is_dir() else f"{existing} is a file"
        raise UsageError(f"cannot write to {folder}: {cause}", hint) from None
