"""`autofit launch`."""

from __future__ import annotations

import os

from autofit.cli.tune import tuned


def run(words: list[str]) -> int:
    finished = tuned("launch", words)

    from autofit.report.progress import say
    from autofit.tuning.handover import become

    result, written = finished.tuned.result, finished.tuned.written
    if written and finished.folder:
        finished.folder.hold_config(written)
        say("starting the training")
        become(written.command, written.environment)
    if finished.tuned.runs_as_given:
        say("starting the job as given, UNVETTED")
        become(finished.command, os.environ)
    return result.status.exit
