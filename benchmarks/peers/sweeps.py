"""python -m benchmarks.peers.sweeps [JOB...] [loose|tight]      in the CUDA environment

Tunes each full-size job, and trains without autofit from every config that its sweeps timed. Then it holds the answer
against that of the released version. Each figure is stored in build/peers, and a stored one is not measured again.
"""

from __future__ import annotations

import statistics
import sys
from functools import partial
from typing import Any

from autofit.core.trial import Purpose
from autofit.store.folder import ResultFolder
from benchmarks.peers import grid, runs, tuners
from benchmarks.peers.jobs import JOBS, LIMITS
from benchmarks.peers.tuners import Case


def _swept_and_fresh(case: Case) -> list[dict[str, Any]]:
    """Both by the wall's clock, on cards that are paced alike."""
    job = case.job
    trials = ResultFolder(case.folder / "autofit/result").read_trials(1)
    swept = [o for trial in trials if trial.request.purpose is Purpose.SWEEP for o in trial.outcomes]
    rows = []
    with runs.machine(job, case.limit_bytes, paced=True) as env, runs.quick_epochs(job, env) as run:
        for outcome in swept:
            if not (outcome.speed and outcome.memory):
                continue
            config = grid.spelled(job, env, trials, outcome.candidate, case.folder / "fresh")
            own = {"speed": outcome.speed.samples_per_second, "allocated": outcome.memory.step_bytes}
            rows.append({"knobs": config["knobs"], "swept": own, "fresh": run(config["words"], config["variables"])})
    return rows


def _compare(case: Case) -> None:
    job = case.job
    case.folder.mkdir(exist_ok=True)
    today = runs.kept(job, f"{case.limit}/result-autofit", partial(tuners.autofit, case))
    rows = runs.kept(job, f"{case.limit}/fresh", partial(_swept_and_fresh, case))
    released = runs.kept(job, f"{case.limit}/result-released", partial(tuners.autofit, case, runs.RELEASED))
    gain = today["speed"] / released["speed"]
    cost = f"{today['launches']} launches in {today['tuning_seconds']:.0f} s"
    print(f"{job.name} {case.limit}: {gain:.3f} times {runs.RELEASED}'s speed by the card's clock; {cost}")
    finished = [row for row in rows if row["fresh"]["survived"]]
    speeds = [abs(row["swept"]["speed"] / row["fresh"]["wall_speed"] - 1) for row in finished]
    memories = [abs(row["swept"]["allocated"] / row["fresh"]["allocated"] - 1) for row in finished]
    if finished:
        speed = f"{statistics.median(speeds):.1%} off at the median and {max(speeds):.1%} at worst"
        print(f"  {len(finished)} of {len(rows)} swept configs: speed {speed}; memory {max(memories):.1%} at worst")
    sys.stdout.flush()


def main() -> None:
    jobs = [job for job in JOBS if job.device == "cuda"]
    for job in [job for job in jobs if job.name in sys.argv] or jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        job.prepare()
        for limit in [limit for limit in LIMITS if limit in sys.argv] or LIMITS:
            _compare(Case(job, limit, []))


if __name__ == "__main__":
    main()
