"""Every config that keeps the global batch, each in a fresh process for a whole epoch."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

from autofit.core.candidate import Candidate
from autofit.core.options import Options
from autofit.core.problem import Problem
from autofit.core.units import GiB
from autofit.job.job import Job as Command
from autofit.job.job import resolve_program
from autofit.search.space import Space
from autofit.store.config_copies import put_on_disk
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches
from benchmarks.peers import runs
from benchmarks.peers.jobs import Job

# Offload is slower than any of these by far, the emulator cannot time Liger, and expandable segments cost it nothing.
# With the levers it would be seven times as large, so autofit can beat it.
PINS = {"checkpointing": ("off", "on"), "offload": ("none",), "fused_loss": ("off",)}
PINS |= {"padding": ("usual",), "sequence_split": (1,), "workers": (0,)}
ROOMY_BYTES = 84 * GiB


def opened(job: Job, env: runs.Env) -> tuple[Command, Launches]:
    pins = PINS | {"allocator": ("default" if job.device == "cpu" else "expandable",)}
    command = Command(resolve_program([*runs.launcher(job), *job.words()], env, False), env, {})
    return command, Launches(Context(command, Options(out=job.folder / "facts", pins=pins)), Budget(None, {}))


def spelled(command: Command, candidate: Candidate, problem: Problem, folder: Path) -> dict[str, Any]:
    """The script's words and variables as autofit writes them, so that both run the very same config."""
    written = command.write(candidate, problem, folder)
    put_on_disk(written)
    variables = {name: value for name, value in written.environment.items() if command.environment.get(name) != value}
    return {"knobs": dict(candidate), "words": runs.script_words(written.command), "variables": variables}


def _configs(job: Job) -> list[dict[str, Any]]:
    with runs.machine(job, 1000 * GiB) as env, contextlib.chdir(job.folder):
        command, launches = opened(job, env)
        launches.run_as_given()
        problem = launches.problem()
        space = Space(problem)
        return [
            spelled(command, candidate, problem, job.folder / "configs" / str(number))
            for number, candidate in enumerate(space.candidates(space.tiers[0]))
        ]


def table(job: Job) -> list[dict[str, Any]]:
    """On cards larger than either limit. A batch larger than one that failed there is not run."""
    configs, rows, failed = runs.kept(job, "configs", lambda: _configs(job)), [], set()
    limit = None if job.device == "cpu" else ROOMY_BYTES
    with runs.machine(job, limit) as env, runs.quick_epochs(job, env) as run:
        for number, config in enumerate(configs):
            knobs, line = config["knobs"], (config["knobs"]["sharding"], config["knobs"]["checkpointing"])
            if line in failed and knobs["accumulation"] > 1:
                continue
            figures = runs.kept(job, f"grid-{number}", lambda: run(config["words"], config["variables"]))  # noqa: B023
            if not figures["survived"] and figures["kind"] == "device_oom":
                failed.add(line)
            rows.append(config | figures)
            print(job.device, job.name, *line, knobs["micro_batch"], figures, file=sys.stderr)
        # This machine's CPU slows down for minutes at a time, so each config gets a second run and keeps its better.
        for row in rows if job.device == "cpu" else ():
            speeds = row["speed"], run(row["words"], row["variables"])["speed"]
            row |= {"speed": max(speeds), "noise": 1 - min(speeds) / max(speeds)}
    return rows
