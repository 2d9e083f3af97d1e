"""`autofit clean`."""

import argparse
import sys
from pathlib import Path

from autofit.core.errors import Exit, UsageError


class _InUse(Exception):
    """A tuning has the folder."""


def _refuse_to_wait() -> None:
    raise _InUse


def run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="autofit clean", description="Removes trials, and keeps results.")
    default = "a result folder, or one that holds them (default: autofit-runs)"
    parser.add_argument("folders", metavar="DIR", nargs="*", type=Path, help=default)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    parsed = parser.parse_args(words)

    from autofit.cli import options
    from autofit.core.units import size
    from autofit.report.phrases import counted
    from autofit.store import cleaning, relatives
    from autofit.store.folder import RUNS

    folders = []
    for path in parsed.folders or [options.read({}).out or RUNS]:
        if not (found := relatives.folders_at(path)):
            raise UsageError(f"there is no result folder in {path}", "name one that `autofit tune` printed.")
        folders += found
    for folder in {folder.path: folder for folder in folders}.values():
        try:
            folder.lock(on_wait=_refuse_to_wait)
        except _InUse:
            print(f"autofit: warning: {folder} is being tuned, and is left as it is", file=sys.stderr)
            continue
        paths = cleaning.removable(folder)
        trials = counted(sum(path.parent.name == "trials" for path in paths), "trial")
        freed = size(sum(map(cleaning.bytes_in, paths)))
        if not parsed.dry_run:
            cleaning.remove(folder, paths)
        folder.unlock()
        print(f"{folder}: {'would remove' if parsed.dry_run else 'removed'} {trials}, {freed}")
    return Exit.DONE
