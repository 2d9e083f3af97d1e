"""How true a trial's speed is, and what autofit costs: `make bench`. docs/benchmarks.md has the figures.

The job is examples/train.py on CPU, pinned to one config. Trials and plain runs take turns, since a machine's pace
drifts. Plain runs time their steps with a Trainer callback, and hold no code of autofit's.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
AUTOFIT = str(Path(sys.executable).with_name("autofit"))
PINS = ["--pin", "micro_batch=4", "--pin", "checkpointing=off"]
CONFIG = """\
max_length: 128
packing: {packing}
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
max_steps: {steps}
save_strategy: "no"
report_to: none
disable_tqdm: true
output_dir: output
"""
WARM_UP = 5
DATA_FILES = 10_000
READER = """
import pathlib, runpy
texts = [path.read_text() for path in pathlib.Path("data").rglob("*.txt")]
runpy.run_path("train.py", run_name="__main__")
"""
CLOCKED = """
import json, runpy, sys, time, transformers
ends = []
class Clock(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        ends.append(time.perf_counter())
transformers.trainer.DEFAULT_CALLBACKS.append(Clock)
runpy.run_path("train.py", run_name="__main__")
json.dump(ends, open("ends.json", "w"))
"""
# The probe's work in a timed step is a fixed amount of Python for each batch, far below the noise between launches.
# So one process takes steps in turns, with the probe's timed step around them and with the same batches passed bare.
PAIRED = """
import json, time, transformers
from _autofit_probe.measure import speed
def in_turns(stepper, setting):
    feed = stepper.feed
    batches, seconds = feed.typical(setting.micro_batch, stepper.window, 8)[0], {True: [], False: []}
    session, accelerator = stepper.session, type(stepper.loop.accelerator)
    hooked = accelerator.backward
    for turn in range(4 * PAIRS):
        probed = turn % 4 in (0, 3)
        accelerator.backward = hooked if probed else hooked.__wrapped__
        session.heartbeat.progress += 1
        start = time.perf_counter()
        if probed:
            yield from speed.TimedStep(stepper).run(batches)
        else:
            for _ in range(stepper.window):
                yield feed.loader.to_device(next(batches))
        seconds[probed].append(time.perf_counter() - start)
    print("\\nratios:", json.dumps([a / b for a, b in zip(seconds[True], seconds[False])]))
speed.measure = in_turns
__import__("runpy").run_path("train.py", run_name="__main__")
"""


def run(command: list[str], folder: Path, **env: str) -> str:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **env}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def spread(values: list[float], form: str) -> str:
    return f"{statistics.fmean(values):{form}} ± {statistics.stdev(values):{form.lstrip('+')}} (n={len(values)})"


def trial_against_long_run(folder: Path, packing: bool, repeats: int, steps: int) -> None:
    (folder / "job.yaml").write_text(CONFIG.format(packing=packing, steps=steps))
    trials, runs = [], []
    for _ in range(repeats):
        tune = [AUTOFIT, "tune", "--json", "--retune", *PINS, "--", "python", "train.py", "--config", "job.yaml"]
        trials.append(json.loads(run(tune, folder))["samples_per_second"])
        run([sys.executable, "-c", CLOCKED, "--config", "job.yaml"], folder)
        ends = json.loads((folder / "ends.json").read_text())[WARM_UP:]
        runs.append(16 * (len(ends) - 1) / (ends[-1] - ends[0]))
    errors = [trial / long - 1 for trial, long in zip(trials, runs, strict=True)]
    print(f"{'packed' if packing else 'uneven'} samples: trial {spread(trials, '.1f')} samples/s, ", end="")
    print(f"long run {spread(runs, '.1f')}, trial's error {spread(errors, '+.1%')}", flush=True)


def probe_overhead(folder: Path, pairs: int) -> None:
    (folder / "job.yaml").write_text(CONFIG.format(packing=True, steps=10))
    (folder / "paired.py").write_text(f"PAIRS = {pairs}\n{PAIRED}")
    run([AUTOFIT, "tune", "--out", "paired", *PINS, "--", "python", "paired.py", "--config", "job.yaml"], folder)
    lines = [line for log in folder.glob("paired/trials/*/log.txt") for line in log.read_text().splitlines()]
    extra = [ratio - 1 for line in lines if line.startswith("ratios:") for ratio in json.loads(line[7:])]
    error = statistics.stdev(extra) / len(extra) ** 0.5
    print(f"probe's cost in a timed step: {spread(extra, '+.1%')}, standard error {error:.1%}", flush=True)


def start_up(folder: Path, repeats: int) -> None:
    """Reuse is timed up to the moment that the launcher's interpreter starts, less the same for a direct start."""
    (folder / "job.yaml").write_text(CONFIG.format(packing=True, steps=10))
    (folder / "stop").mkdir()
    stop = "import os, sys, time\nif 'launch' in sys.orig_argv[2:3] and 'accelerate' in sys.orig_argv[1]:\n"
    (folder / "stop/sitecustomize.py").write_text(stop + "    print(time.time(), flush=True); os._exit(0)\n")
    for number in range(DATA_FILES):
        (folder / f"data/{number % 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"data/{number % 100}/{number}.txt").write_text(f"sample {number}")
    (folder / "reader.py").write_text(READER)
    job = ["reader.py", "--config", "job.yaml"]
    run([AUTOFIT, "tune", *PINS, *job], folder)

    def until_launcher(command: list[str]) -> float:
        start = time.time()
        return float(run(command, folder, PYTHONPATH=str(folder / "stop"))) - start

    def whole(command: list[str]) -> float:
        start = time.perf_counter()
        run(command, folder)
        return time.perf_counter() - start

    direct = [str(Path(AUTOFIT).with_name("accelerate")), "launch", *job]
    pairs = [(until_launcher([AUTOFIT, "launch", *PINS, *job]), until_launcher(direct)) for _ in range(repeats)]
    added = [through_autofit - alone for through_autofit, alone in pairs]
    (reads,) = folder.glob("autofit-runs/reader-*/reads/*.json")
    assert len(json.loads(reads.read_text())["files"]) > DATA_FILES
    print(f"with {DATA_FILES:,} data files, reuse adds {spread(added, '.3f')} s, and {min(added):.3f} s at the least")
    print(f"a direct start takes {spread([alone for _, alone in pairs], '.3f')} s")
    print(f"autofit --help takes {spread([whole([AUTOFIT, '--help']) for _ in range(repeats)], '.3f')} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=80, help="of a long run")
    parser.add_argument("--reuse-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(EXAMPLES / "train.py", folder)
        if not options.reuse_only:
            for packing in (True, False):
                trial_against_long_run(folder, packing, options.repeats, options.steps)
            probe_overhead(folder, 6 * options.repeats)
        start_up(folder, 20)


if __name__ == "__main__":
    main()
