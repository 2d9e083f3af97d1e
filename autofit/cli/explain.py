"""`autofit explain`."""

import contextlib
import dataclasses
import itertools
import os
import sys

from autofit.cli import arguments, plan
from autofit.core.errors import Exit, UsageError

_USAGE = """%(prog)s LOG... [--json] [plan's options] [-- COMMAND...]

LOG is a file, plain or gzipped, or - for stdin. With the job's command or --model, cures are predicted to fit."""
_MOST_HEADS = 2  # a job's stdout and stderr; the other nodes' logs repeat them


def _logs_and_rest(words: list[str]) -> tuple[list[str], list[str]]:
    names = []
    rest = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            rest += [word, *remaining]
        elif word == "-" or not word.startswith("-"):
            names.append(word)
        elif "=" in word or word in ("--json", "--help", "-h", "--trust-remote-code"):
            rest.append(word)
        else:
            rest += [word, *itertools.islice(remaining, 1)]  # with its value
    return names, rest


def run(words: list[str]) -> int:
    names, rest = _logs_and_rest(words)
    parsed = arguments.parse("explain", rest, plan.OPTIONS, _USAGE)

    from autofit.cli import options
    from autofit.diagnose import log
    from autofit.explain import explain, figures
    from autofit.hardware import catalog
    from autofit.planning import plan_input
    from autofit.report.explanation import render
    from autofit.secrets.hiding import Secrets
    from autofit.store.files import as_json

    chosen = options.read(parsed.own)
    wanted = plan.asked(parsed.own)
    if not names and sys.stdin.isatty():
        raise UsageError("no log was given", "name a file, or pipe one in.")
    logs = [log.read_file(name) for name in names or ["-"]]
    found = log.first_real([found for findings, _ in logs for found in findings])
    head = "\n".join(beginning for _, beginning in logs[:_MOST_HEADS])
    if found:
        wanted = dataclasses.replace(wanted, gpus_in_log=explain.job_in(found, head).gpus)
    if found and not wanted.card and (oom := figures.read(found.message)) and oom.capacity_bytes:
        wanted = dataclasses.replace(wanted, card=catalog.limited_to(oom.capacity_bytes))
    has_job = parsed.command or "model" in wanted.workload
    predicts = found and has_job and (found.cause.is_about_memory or found.cause.kind == "too_tight")
    secrets = Secrets(rest, os.environ)
    with contextlib.ExitStack() as stack:
        gathered = None
        unread = {}
        try:
            job = plan.job_of(
                parsed, chosen.places, wanted.versions
            )  # whatever the failure, since the log may quote its secrets
            secrets = job.secrets if job else secrets
            if predicts:
                gathered = stack.enter_context(plan_input.gathered(job, wanted, chosen, os.environ))
        except UsageError as error:  # the log still has its answer
            if predicts:
                unread = {"prediction": f"nothing is predicted, since {error}; {error.hint}"}
        if found:  # before the line is shortened, which could cut a secret in two
            found = dataclasses.replace(found, line=secrets.hide(found.line))
        made = explain.explain(found, gathered, head)
    made = secrets.hide_within(dataclasses.replace(made, readings=made.readings | unread))
    sys.stdout.write(as_json(made) if "json" in parsed.own else render(made))
    return Exit.DONE
