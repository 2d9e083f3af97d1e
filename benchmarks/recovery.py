"""What `--recover` costs, on emulated GPUs:  python -m benchmarks.recovery [cost] [resume]"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.emulator.cards import emulated_cards
from tests.project import MiB, wait_until
from tests.recovery import emulated
from tests.recovery.project import LateProject

PACE = 0.05  # of an A100: slow enough for the GPU to set the speed, and not this host
PAIRS = 3
CASES = (("none", "growth"), ("zero2", "sample"), ("zero3", "eval"), ("fsdp_full", "growth"), ("none", "eval"))


def _steps(project: LateProject) -> list[tuple[float, float]]:
    """For each micro-batch: when its process began, and when it did."""
    return [(row[0], row[3]) for row in map(json.loads, project.read("samples-0.jsonl").splitlines())]


def _train(project: LateProject, line: str) -> tuple[float, float, int]:
    """Seconds for an update, and the supervisor's share of a core and its bytes, with its two helpers."""
    log = project.path / "samples-0.jsonl"
    log.unlink(missing_ok=True)
    with project.start(line) as process:
        wait_until(log.exists, 120)
        top = psutil.Process(process.pid)
        own = [top, *top.children()] if "--recover" in line else []
        before = sum(sum(one.cpu_times()[:2]) for one in own)
        time.sleep(15)
        share = (sum(sum(one.cpu_times()[:2]) for one in own) - before) / 15
        resident_bytes = sum(one.memory_info().rss for one in own)
        process.communicate()
    times = [at for _, at in _steps(project)][5:]
    return (times[-1] - times[0]) / (len(times) - 1), share, resident_bytes


def cost(folder: Path) -> None:
    with emulated_cards(1, 4, speedup=PACE) as cards:
        project = LateProject(folder / "cost/project", cards.env)
        job = f"{emulated.pins('none')} --pin micro_batch=16 --pin checkpointing=off -- python {emulated.JOB}"
        job += " --max_steps 80 --logging_steps 1 --save_strategy no"
        project.autofit(f"tune {job}")
        runs = [[_train(project, f"launch {option} {job}") for option in ("", "--recover 3")] for _ in range(PAIRS)]
    ratios = [supervised[0] / direct[0] - 1 for direct, supervised in runs]
    print(
        f"an update takes {runs[0][0][0]:.3f} s, and {statistics.fmean(ratios):+.2%} ± {statistics.stdev(ratios):.2%}"
    )
    print(f"the supervisor takes {statistics.fmean(run[1][1] for run in runs):.2%} of a core", end=" ")
    print(f"and {max(run[1][2] for run in runs) / MiB:.1f} MiB")


def resume(folder: Path) -> None:
    """A load lasts from the command to the first batch. The pause lasts from the last batch before the crash."""
    spare = []
    for sharding, way in CASES:
        with emulated_cards(2, 4) as cards:
            project = LateProject(folder / f"{sharding}-{way}/project", cards.env)
            job = f"{emulated.pins(sharding)} -- {emulated.TWO_RANKS} {emulated.JOB} {emulated.WAYS[way]}"
            project.autofit(f"tune {job}")
            began = time.time()
            project.autofit(f"launch --recover 3 {job}")
        steps = _steps(project)
        load = steps[0][1] - began
        second = next(index for index, step in enumerate(steps) if step[0] != steps[0][0])
        pause = steps[second][1] - steps[second - 1][1]
        spare.append(pause - 3 * load)
        trials = project.result()["recoveries"][0]["launches"]
        print(
            f"{sharding}, {way}: a load takes {load:.0f} s, and the pause {pause:.0f} s with {trials} trials",
            flush=True,
        )
    print(f"beyond three loads: {statistics.median(spare):+.0f} s at the median, {max(spare):+.0f} s at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        for part in sys.argv[1:] or ("cost", "resume"):
            {"cost": cost, "resume": resume}[part](Path(home))
