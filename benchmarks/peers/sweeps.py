"""python -m benchmarks.peers.sweeps [JOB...]      in the CUDA environment

Sweeps each full-size job over every micro-batch, and then trains from each of those configs without autofit.
Each figure is stored in build/peers, and a stored one is not measured again.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
from functools import partial
from typing import Any

from autofit.core.trial import Purpose, Request
from autofit.search.sweeps import SWEEP_WINDOW
from benchmarks.peers import grid, runs
from benchmarks.peers.jobs import GLOBAL_BATCH, JOBS, Job

# From the lightest, since a lack of memory ends a sweep.
SETTINGS = ((1, "on"), (2, "on"), (1, "off"), (4, "on"), (2, "off"), (8, "on"))


def _swept_and_fresh(job: Job) -> list[dict[str, Any]]:
    """Both by the wall's clock, on cards that are paced alike."""
    with runs.machine(job, grid.ROOMY_BYTES, paced=True) as env, contextlib.chdir(job.folder):
        command, launches = grid.opened(job, env)
        launches.run_as_given()
        problem = launches.problem()
        candidates = tuple(
            problem.given.replace(
                micro_batch=size,
                accumulation=GLOBAL_BATCH // job.ranks // size,
                checkpointing=checkpointing,
                allocator="expandable",
            )
            for size, checkpointing in SETTINGS
        )
        launches.run(Request(purpose=Purpose.SWEEP, candidates=candidates, window=SWEEP_WINDOW), problem)
        rows = []
        with runs.quick_epochs(job, env) as run:
            for outcome in launches.trials[-1].outcomes:
                if outcome.speed and outcome.memory:
                    config = grid.spelled(command, outcome.candidate, problem, job.folder / "fresh")
                    swept = {"speed": outcome.speed.samples_per_second, "allocated": outcome.memory.step_bytes}
                    rows.append({**config, "swept": swept, "fresh": run(config["words"], config["variables"])})
    return rows


def _report(job: Job, rows: list[dict[str, Any]]) -> None:
    speeds = []
    memories = []
    for row in rows:
        swept, fresh = row["swept"], row["fresh"]
        speeds.append(swept["speed"] / fresh["wall_speed"] - 1)
        memories.append(swept["allocated"] / fresh["allocated"] - 1)
        config = f"micro-batch {row['knobs']['micro_batch']}, checkpointing {row['knobs']['checkpointing']}"
        print(f"  {config:34} speed {speeds[-1]:+6.1%}, memory {memories[-1]:+6.1%}")
    speed = f"{statistics.median(map(abs, speeds)):.1%} off at the median and {max(map(abs, speeds)):.1%} at worst"
    print(f"{job.name}: speed {speed}; memory {max(map(abs, memories)):.1%} at worst", flush=True)


def main() -> None:
    jobs = [job for job in JOBS if job.device == "cuda"]
    for job in [job for job in jobs if job.name in sys.argv] or jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        job.prepare()
        _report(job, runs.kept(job, "sweep", partial(_swept_and_fresh, job)))


if __name__ == "__main__":
    main()
