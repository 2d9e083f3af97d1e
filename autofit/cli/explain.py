"""`autofit explain`."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import os
import sys
import zlib
from typing import TYPE_CHECKING

from autofit.cli import arguments, plan
from autofit.core.errors import Exit, UsageError

if TYPE_CHECKING:
    from autofit.diagnose.log import Finding

_USAGE = """%(prog)s LOG [--json] [plan's options] [-- COMMAND...]

LOG is a file, plain or gzipped, or - for stdin. With the job's command or --model, cures are predicted to fit."""


def _log_and_rest(words: list[str]) -> tuple[str, list[str]]:
    index = 0
    while index < len(words) and words[index] != "--" and words[index].startswith("--"):
        index += 1 if "=" in words[index] or words[index] in ("--json", "--help") else 2
    if index < len(words) and words[index] not in ("--", "-h"):
        return words[index], [*words[:index], *words[index + 1 :]]
    return "", words


def _first_failure(name: str) -> Finding | None:
    from autofit.diagnose import log, text

    if not name and sys.stdin.isatty():
        raise UsageError("no log was given", "name a file, or pipe one in.")
    try:
        with open(0 if name in ("", "-") else name, "rb", closefd=name not in ("", "-")) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            return log.first_real(log.findings(text.pieces(stream)))  # type: ignore[arg-type]
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot read {name or 'stdin'}: {cause}", "give the job's log, such as slurm-123.out."
        ) from None


def run(words: list[str]) -> int:
    name, rest = _log_and_rest(words)
    parsed = arguments.parse("explain", rest, plan.OPTIONS, _USAGE)

    from autofit.cli import options
    from autofit.diagnose import figures
    from autofit.hardware import catalog
    from autofit.planning import explain, subject
    from autofit.report.explanation import render
    from autofit.store.folder import as_json

    chosen, wanted, found = options.read(parsed.own), plan.asked(parsed.own), _first_failure(name)
    told = found and figures.read(found.message)
    if told and told.capacity_bytes and not wanted.card:
        wanted = dataclasses.replace(wanted, card=catalog.limited_to(told.capacity_bytes))
    with contextlib.ExitStack() as stack:
        gathered, unread = None, {}
        if found and found.cause.kind.endswith("oom") and (parsed.command or "model" in wanted.workload):
            try:
                job = plan.job_of(parsed, chosen.places)
                gathered = stack.enter_context(subject.gathered(job, wanted, chosen, os.environ))
            except UsageError as error:  # the log still has its answer
                unread = {"prediction": f"nothing is predicted, since {error}; {error.hint}"}
        made = explain.explain(found, gathered)
    made = dataclasses.replace(made, readings=made.readings | unread)
    sys.stdout.write(as_json(made) if "json" in parsed.own else render(made))
    return Exit.DONE
