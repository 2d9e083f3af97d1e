"""What has changed in a job since its training began. With other code, settings or data it would not be the same."""

import fnmatch
import os
from pathlib import Path

from autofit.recovery import checkpoints
from autofit.recovery.record import Record
from autofit.store import fingerprint
from autofit.store.reads import Change, Kind
from autofit.tuning import reuse
from autofit.tuning.context import Context

_CONTENTS = "the contents of "
_LISTING = "the files in "


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _is_own_doing(change: Change, patterns: list[str]) -> bool:
    """A script may read its last checkpoint, or list the folder that holds it."""
    if change.what.startswith(_CONTENTS):
        file = _absolute(change.what.removeprefix(_CONTENTS))
        return any(fnmatch.filter(map(str, (file, *file.parents)), pattern) for pattern in patterns)
    if change.what.startswith(_LISTING):
        folder = _absolute(change.what.removeprefix(_LISTING))
        holders = (holder for pattern in patterns for holder in Path(pattern).parents[:3])
        return folder != Path.cwd() and any(fnmatch.fnmatch(str(folder), str(holder)) for holder in holders)
    return False


def since(record: Record, context: Context) -> str:
    """In words. Empty if nothing has."""
    facts = record.result.facts
    assert facts
    changes = fingerprint.differences(record.fingerprint, context.fingerprint(facts.sources))
    if reads := context.archive.read_reads(record.result.reads):
        changes += context.changes_in(reads)
    patterns = [*record.patterns, *checkpoints.patterns_of(facts)]
    return reuse.describe_changes([c for c in changes if c.kind is not Kind.MACHINE and not _is_own_doing(c, patterns)])
