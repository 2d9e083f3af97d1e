"""python -m benchmarks.peers.released [JOB...] [loose|tight]      in the CUDA environment

Tunes each full-size job with today's autofit and with the released one, and trains from both answers.
Each figure is stored in build/peers, and a stored one is not measured again.
"""

from __future__ import annotations

import sys
from functools import partial

from benchmarks.peers import runs, tuners
from benchmarks.peers.jobs import JOBS, LIMITS
from benchmarks.peers.tuners import Case


def _compare(case: Case) -> None:
    case.folder.mkdir(exist_ok=True)
    new = runs.kept(case.job, f"{case.limit}/result-autofit", partial(tuners.autofit, case))
    old = runs.kept(case.job, f"{case.limit}/result-released", partial(tuners.autofit, case, runs.RELEASED))
    changed = {
        knob: f"{value} to {new['knobs'][knob]}" for knob, value in old["knobs"].items() if value != new["knobs"][knob]
    }
    print(f"{case.job.name} {case.limit}: {new['speed'] / old['speed']:.3f} times by the card's clock, with {changed}")
    for version, own in ((runs.RELEASED, old), ("today", new)):
        print(f"  {version:8} {own['launches']} launches, {own['tuning_seconds']:.0f} s", flush=True)


def main() -> None:
    jobs = [job for job in JOBS if job.device == "cuda"]
    for job in [job for job in jobs if job.name in sys.argv] or jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        job.prepare()
        for limit in [limit for limit in LIMITS if limit in sys.argv] or LIMITS:
            _compare(Case(job, limit, []))


if __name__ == "__main__":
    main()
