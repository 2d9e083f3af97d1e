"""The flow of a tuning: check the input, reuse a result or measure one, write it out and sum it up."""

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.errors import CannotWriteError, UsageError
from autofit.core.facts import Facts
from autofit.core.result import Result, Status
from autofit.core.topology import Topology
from autofit.engines.sequence import SIZES
from autofit.knobs import SPLIT
from autofit.report.progress import say
from autofit.report.summary import summary
from autofit.store import archive, fingerprint, git_ignore, relatives
from autofit.store.files import FULL
from autofit.store.folder import TRIAL_BYTES
from autofit.tuning import not_tuned, reuse, write_out
from autofit.tuning.context import Context
from autofit.tuning.reuse import Match


def tune(context: Context, trains: bool = False) -> Result:
    """Leaves the folder locked, so that a hand-over can claim its files first.

    If the job `trains`, a vetted result is given also where the folder cannot be written.
    """
    _check_input(context)
    folder = context.folder
    if context.options.no_tune and not reuse.is_requeued_after_start(context):
        not_tuned.check(context, reuse.best_match(context, folder.read_result()))  # without a wait, or a new folder
    unwritable = None
    try:
        folder.lock(on_wait=lambda: say(f"waiting for another autofit that is using {folder}"))
    except CannotWriteError as error:
        unwritable = error
    retunes = context.options.retune and not reuse.has_retuned(context)
    found = reuse.begun_with(context)
    latest = folder.read_result_if_whole() if found or retunes else folder.read_result()
    folder.read_state()  # a damaged one is refused before anything changes
    match = None if found or retunes else reuse.best_match(context, latest, say)
    is_reused = found is not None or reuse.holds(match)
    if unwritable and not (is_reused and trains):
        raise unwritable
    with contextlib.ExitStack() as exits:
        if not (is_reused or retunes):
            not_tuned.check(context, match)
            exits.enter_context(_turn_among_relatives(context))
            match = reuse.best_match(context, latest)  # one of them may have tuned it meanwhile
            is_reused = reuse.holds(match)
        if found is None:
            found = reuse.for_today(context, match) if match and is_reused else _measure(context, match, retunes)
        if not unwritable:
            try:
                found = write_out.publish(context, found, latest, match if is_reused else None)
            except (OSError, CannotWriteError) as error:
                if not (trains and found.status is Status.VETTED):
                    raise
                unwritable = CannotWriteError(_cause(error), "")
    folder.mark_as_used()
    written_to = write_out.destination(context, found, latest)
    text = summary(found, str(written_to))
    say(f"reusing the stored result, {text}" if is_reused else text)
    if written_to is not folder:
        say(f"the result that was vetted before, and its run.sh, stay in {folder}")
    if unwritable:
        say(f"warning: {unwritable}. The job trains with this config, but the files in {folder} are not up to date")
    return found


def _cause(error: Exception) -> str:
    return f"cannot write {error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)


def _turn_among_relatives(context: Context) -> contextlib.AbstractContextManager[None]:
    job = fingerprint.digest([fingerprint.identity(context.fingerprint(())), context.options.steering()])
    return relatives.turn(context.named_folder, job, lambda: say("waiting for another autofit that tunes the same job"))


def _measure(context: Context, match: Match | None, retunes: bool) -> Result:
    from autofit.tuning.measure import measure  # it imports the search

    _check_writable(context.scratch, "name another folder with --scratch.")
    context.folder.check_room(TRIAL_BYTES)
    if not context.folder.ignore_file.exists():
        git_ignore.write(context.folder)
    result = measure(context, match, retunes)
    return replace(result, seal=archive.seal(result))


def _check_input(context: Context) -> None:
    """Refuses what is known to be wrong before any trial."""
    for setting in context.job.settings:
        if setting.is_output_folder:
            _check_writable(Path(os.path.expanduser(setting.value)), f"change {setting.label}.", may_be_full=True)
    options = context.options
    if context.world_size and (options.global_batch or options.pins.keys() & set(SPLIT)):
        stated = Candidate(context.job.opened(Facts()).engine_config.knobs)
        if stated.sequence_ranks > 1 or options.pins.keys() & SIZES:  # then only the search can tell
            return
        topology = Topology(ranks=context.world_size)
        if global_batch := options.global_batch or topology.global_batch(context.job.stated_update() or 0):
            topology.splits(global_batch, options.pins)  # raises if there is none


def _check_writable(folder: Path, hint: str, may_be_full: bool = False) -> None:
    """Checks without creating the folder, or anything that has a name."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        cause = f"cannot write to {folder}: {error.strerror if existing.is_dir() else f'{existing} is a file'}"
        if not (may_be_full and error.errno in FULL):
            raise UsageError(cause, hint) from None
        say(f"warning: {cause}. The job needs room there by the time that it saves")
