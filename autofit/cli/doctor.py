"""`autofit doctor`."""

from __future__ import annotations

import argparse
import os
import sys

from autofit.core.errors import Exit


def run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="autofit doctor", description="Says what this machine and environment can do."
    )
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parsed = parser.parse_args(words)

    from autofit.planning.doctor import examine
    from autofit.report.checkup import render
    from autofit.store.folder import as_json

    found = examine(os.environ)
    sys.stdout.write(as_json(found) if parsed.json else render(found))
    return Exit.DONE
