"""`autofit show`."""

import argparse
import sys
from pathlib import Path

from autofit.core.errors import Exit


def run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="autofit show", description="Prints a result again.")
    default = "by default, the latest under autofit-runs/"
    parser.add_argument("folder", metavar="DIR", nargs="?", type=Path, help=default)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parsed = parser.parse_args(words)

    from autofit.cli import options
    from autofit.report.summary import summary
    from autofit.store.archive import is_edited
    from autofit.store.folder import RUNS, ResultFolder, as_json

    latest = max(RUNS.glob("*/result.json"), key=lambda path: path.stat().st_mtime, default=RUNS)
    folder = ResultFolder.at(parsed.folder or options.read({}).out or latest)
    result = folder.stored_result()
    if is_edited(result):
        warning = f"{folder.result_file} has been edited; its figures are not for these knobs"
        print(f"autofit: warning: {warning}", file=sys.stderr)
    shown = as_json(result) if parsed.json else f"{summary(result, str(folder))}\n"
    sys.stdout.write(shown)
    return Exit.DONE
