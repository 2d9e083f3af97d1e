"""python -m benchmarks.peers [WORD...]      in the CUDA environment

Words narrow it to devices (cpu, cuda), jobs, limits (loose, tight) or tuners. `report` only prints what is stored.
"""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from benchmarks.peers import grid, runs, tuners
from benchmarks.peers.jobs import GLOBAL_BATCH, JOBS, LIMITS
from benchmarks.peers.tuners import TUNERS, Case

PAIRS = 4
_COMPARED = ("micro_batch", "checkpointing", "sharding", "offload", "padding", "sequence_split", "workers")


def _wanted(names: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(names))
    return [name for name in names if name in sys.argv] or names


def _stored(case: Case, name: str) -> dict[str, Any] | None:
    path = case.folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(one[knob] == other[knob] for knob in _COMPARED)


def _run(case: Case) -> None:
    case.folder.mkdir(exist_ok=True)
    for name in _wanted(TUNERS):
        if case.job.device == "cpu" and name in tuners.NEED_CARDS:
            continue
        runs.kept(case.job, f"{case.limit}/result-{name}", partial(TUNERS[name], case))
    ours, best = _stored(case, "result-autofit"), _stored(case, "result-grid")
    # The emulator's clock gives the same figure every time.
    if (
        case.job.device == "cpu"
        and ours
        and best
        and ours["survived"]
        and not _is_same(ours["knobs"], best["config"]["knobs"])
    ):
        runs.kept(case.job, f"{case.limit}/rematch", partial(tuners.rematch, case, ours, best["config"], PAIRS))


def _behind(case: Case, name: str, own: dict[str, Any], best: dict[str, Any]) -> tuple[float, float]:
    """And the deviation between repeats."""
    if name in ("autofit", "tpe", "grid") and _is_same(
        own.get("knobs") or best["config"]["knobs"], best["config"]["knobs"]
    ):
        return 0.0, 0.0
    if name == "autofit" and (again := _stored(case, "rematch")):
        return 1 - again["ratio"], again["deviation"]
    return 1 - own["speed"] / (best["config"] if name == "tpe" else best)["speed"], 0.0


def _sweeps_against_fresh(case: Case) -> Iterator[tuple[float, float]]:
    """Against the tuning's own other launches, since the CPU's speed drifts. `sweeps` has the emulator's figures."""
    trials = [json.loads(path.read_text()) for path in case.folder.glob("autofit/result/trials/*/trial.json")]
    timed = [(trial["request"]["purpose"], o) for trial in trials for o in trial["outcomes"] if o["speed"]]
    for own in (outcome for purpose, outcome in timed if purpose == "sweep"):
        for fresh in (outcome for purpose, outcome in timed if purpose != "sweep"):
            if _is_same(fresh["candidate"], own["candidate"]):
                memory = own["memory"]["step_bytes"] / fresh["memory"]["step_bytes"]
                yield memory - 1, own["speed"]["samples_per_second"] / fresh["speed"]["samples_per_second"] - 1


def _spread(values: list[float]) -> str:
    return f"median {statistics.median(values):.1%}, worst {max(values):.1%}" if values else "none"


def _report(cases: list[Case]) -> None:
    for name in TUNERS:
        done = [
            (case, own) for case in cases if (own := _stored(case, f"result-{name}")) and _stored(case, "result-grid")
        ]
        behind = []
        for case, own in done:
            share = None
            if own["survived"] and own.get("speed"):
                share = _behind(case, name, own, _stored(case, "result-grid") or {})
                behind.append(share[0])
            told = f"{share[0]:6.1%} ± {share[1]:.1%} behind" if share else own.get("kind", "no answer")
            cost = f"{own['launches']:2} launches, {own['tuning_seconds']:4.0f} s"
            print(f"  {case.job.name:12}{case.limit:6}{name:21}{cost}, batch {own.get('global_batch')}, {told}")
        if done:
            launches, seconds = ([own[key] for _, own in done] for key in ("launches", "tuning_seconds"))
            kept = sum(own.get("global_batch") == GLOBAL_BATCH for _, own in done)
            survived = sum(own["survived"] for _, own in done)
            print(f"{name}: {survived} of {len(done)} survive, {kept} keep the batch; behind: {_spread(behind)};")
            middle = statistics.median
            print(f"  launches: median {middle(launches)}, most {max(launches)}; median {middle(seconds):.0f} s")
    if noise := [row["noise"] for case in cases for row in case.table if "noise" in row]:
        print(f"between two runs of one config: {_spread(noise)}")
    if pairs := [pair for case in cases if case.job.device == "cpu" for pair in _sweeps_against_fresh(case)]:
        memory, speed = (_spread([abs(pair[at]) for pair in pairs]) for at in (0, 1))
        print(f"sweep against fresh launch ({len(pairs)}): memory {memory}; speed {speed}")


def main() -> None:
    for device in _wanted(job.device for job in JOBS):
        cases = []
        for job in (job for job in JOBS if job.device == device and job.name in _wanted(job.name for job in JOBS)):
            if "report" in sys.argv and not (job.folder / "grid.json").exists():
                continue
            job.folder.mkdir(parents=True, exist_ok=True)
            job.prepare()
            table = runs.kept(job, "grid", partial(grid.table, job))
            for limit in _wanted(LIMITS):
                cases.append(Case(job, limit, table))
                if "report" not in sys.argv:
                    _run(cases[-1])
        print(f"== {'emulated' if device == 'cuda' else 'CPU'}")
        _report(cases)


if __name__ == "__main__":
    main()
