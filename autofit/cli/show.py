"""`autofit show`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from autofit.core.errors import Exit, UsageError

if TYPE_CHECKING:  # `--help` does not wait for them
    from autofit.core.result import Result
    from autofit.store.folder import ResultFolder


def run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="autofit show", description="Prints a result again, or lists results.")
    default = "a result folder, by default the latest under autofit-runs/; or a folder of them, to list"
    parser.add_argument("folder", metavar="DIR", nargs="?", type=Path, help=default)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print it as JSON")
    form.add_argument("--diff", action="store_true", help="print a patch for your own files, for `git apply`")
    parsed = parser.parse_args(words)

    from autofit.cli import options
    from autofit.report.summary import summary
    from autofit.store import listing, relatives
    from autofit.store.archive import is_edited
    from autofit.store.files import as_json
    from autofit.store.folder import RUNS, ResultFolder

    folder = ResultFolder.at(parsed.folder or options.read({}).out or (RUNS if parsed.diff else _last_used(RUNS)))
    if not folder.result_file.exists() and (paths := relatives.results_in(folder.path)):
        if not parsed.diff:
            rows = [row for path in paths for row in listing.rows(ResultFolder(path))]
            sys.stdout.write(as_json(rows) if parsed.json else listing.table(rows))
            return Exit.DONE
        if len(paths) > 1:
            raise UsageError(f"{folder} holds {len(paths)} results", f"name one; `autofit show {folder}` lists them.")
        folder = ResultFolder(paths[0])
    result = folder.stored_result()
    if is_edited(result):
        warning = f"{folder.result_file} has been edited; its figures are not for these knobs"
        print(f"autofit: warning: {warning}", file=sys.stderr)
    if parsed.diff:
        _print_patch(result, folder)
    elif parsed.json:
        sys.stdout.write(as_json(result))
    else:
        print(summary(result, str(folder)))
        if len(rows := listing.rows(folder)) > 1:
            sys.stdout.write(f"\n{listing.table(rows)}")
    return Exit.DONE


def _last_used(runs: Path) -> Path:
    """A reuse leaves result.json as it is, and touches only the lock."""
    signs = [path for name in ("result.json", ".lock") for path in runs.glob(f"*/{name}")]
    with_result = (path for path in signs if path.with_name("result.json").exists())
    return max(with_result, key=lambda path: path.stat().st_mtime, default=runs / "result.json").parent


def _print_patch(result: Result, folder: ResultFolder) -> None:
    from autofit.report.summary import headline
    from autofit.store import patch

    if result.config is None:
        raise UsageError(f"{folder} has no config to make a patch from ({headline(result)})", "see `autofit show`.")
    if result.edits is None:
        hint = "run `autofit tune` with the job once, and then this command again."
        raise UsageError(f"the result in {folder} is from an earlier release, which kept no edits", hint)
    made = patch.make(result.edits, folder.path)
    costs = [f"This changes the training: {cost}" for cost in result.config.costs]
    # git apply passes over what stands before the first file.
    remarks = "".join(f"# {line}\n" for remark in (*costs, *made.remarks) for line in remark.splitlines())
    sys.stdout.buffer.write((remarks + made.diff).encode(errors="surrogateescape"))
    if not sys.stdout.isatty():  # in a pipe, nobody would read them
        sys.stderr.write(remarks)
