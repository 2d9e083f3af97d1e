"""`autofit doctor`."""

import argparse
import os
import sys
from pathlib import Path

from autofit.core.errors import Exit, UsageError

_REPORT = Path("autofit-self-test")


def run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="autofit doctor", description="Says what this machine and environment can do."
    )
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parser.add_argument(
        "--self-test", action="store_true", help="prove autofit on this machine's GPUs; it takes a few minutes"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help=f"for the self-test's report (default: {_REPORT})")
    parsed = parser.parse_args(words)
    if parsed.self_test:
        return _self_test(parsed.out or _REPORT, parsed.json)
    if parsed.out:
        raise UsageError("only the self-test writes a report", "add --self-test, or leave out --out.")

    from autofit.doctor.examine import examine
    from autofit.report.checkup import render
    from autofit.store.files import as_json

    found = examine(os.environ)
    sys.stdout.write(as_json(found) if parsed.json else render(found))
    return Exit.DONE


def _self_test(folder: Path, wants_json: bool) -> int:
    from autofit.report.progress import say
    from autofit.selftest import report
    from autofit.selftest.run import self_test
    from autofit.store.files import as_json

    findings = self_test(folder.expanduser().absolute(), os.environ)
    sys.stdout.write(as_json(findings) if wants_json else report.render(findings))
    say(f"the report is {folder / report.PAGE_NAME}")
    return Exit.DONE if findings.passed else Exit.CHECK_FAILED
