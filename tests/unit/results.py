"""Results for jobs on a desk, stored as a tuning stores them. tests/cuda/test_team.py has real trials."""

import dataclasses
import shlex
import subprocess
from pathlib import Path

from autofit.core.options import Options
from autofit.core.result import Proposal, Result, Status, now
from autofit.core.trial import Outcome, Verdict
from autofit.store import archive, fingerprint, places
from autofit.store.reads import Reads
from autofit.tuning import write_out
from autofit.tuning.context import Context
from autofit.tuning.tune import tune
from tests.unit.frameworks import COMMANDS, learned

JOB = "python t.py --config x.yaml"
CONFIG = (
    "per_device_train_batch_size: 8  # too many\ngradient_accumulation_steps: 1\nlearning_rate: 1e-4\nmax_length: 64\n"
)
SPLIT = {"micro_batch": 2, "accumulation": 4}


def store(desk, line=JOB, knobs=SPLIT, options=None, status=Status.VETTED, changes_training=(), **fields):
    context = Context(desk.job(line), Options(**options or {}))
    job = context.job
    desk.write(job, out="../unused", **(learned(COMMANDS[line]) if line in COMMANDS else {}))
    facts, given = desk.problem.facts, desk.problem.given
    reads = Reads(python=str(Path(job.python).parent), configs=places.configs_of(job), stated=job.stated(facts))
    config = {"knobs": dict(given.replace(**knobs)), "changes_training": list(changes_training)}
    if status is Status.NOTHING_FITS:
        config = {"proposals": [Proposal(**config)] if changes_training else []}
    result = Result(
        **{} if status is Status.JOB_FAILED else config,
        **{"samples_per_second": 12.5, "tuned_at": now(), **fields},
        status=status,
        as_given=Outcome(candidate=given, verdict=Verdict.DEVICE_OOM),
        facts=facts,
        global_batch=16,
        world_size=2,
        fingerprint=context.fingerprint(()),
        steering=context.options.steering(),
        reads=reads.name,
        schedule=fingerprint.schedule(job, facts),
    )
    folder = context.folder
    folder.lock(on_wait=print)
    context.archive.write_reads(reads)
    write_out.publish(context, dataclasses.replace(result, seal=archive.seal(result)), folder.read_result(), None)
    folder.unlock()
    return folder


def reused(desk, line=JOB, **options):
    """Raises NotTunedError where it would take a trial."""
    context = Context(desk.job(line), Options(no_tune=True, **options))
    try:
        return tune(context)
    finally:
        context.folder.unlock()


def git(line, **more):
    words = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *shlex.split(line)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, **more).stdout.decode()
