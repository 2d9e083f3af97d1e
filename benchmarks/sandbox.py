"""What each tier of the sandbox adds to a launch and to a step. docs/sandbox.md has the figures.

A script runs under the guardian and the sandbox's part of the probe, and takes turns with the same script alone.
A launch is the time from preparing the sandbox to having cleared it away, for a script that only imports torch and
accelerate. A step trains a small model on a batch whose samples are in memory, or each in a file of its own.
Each figure is the least of its samples, since other load on the machine only adds.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autofit.hardware.host import HostMemory
from autofit.hardware.node import Node
from autofit.job.job import Job
from autofit.probe.config import ProbeConfig
from autofit.run.request import LaunchRequest
from autofit.run.sandbox import tiers
from autofit.run.sandbox.policy import SandboxPolicy
from autofit.run.trial import LOG, RECORDS
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.launch import TrialLaunch
from autofit.run.trial.observe import Observation

FILES, BATCH = 512, 32
LOADS = "import torch, accelerate"
# The update is written out, since the probe ends a job that steps an optimizer without accelerate's loader.
STEPS = f"""
import time, torch
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1024))
def from_file(index):
    with open(f"data/train/{{index % {FILES}}}", "rb") as file:
        return file.read()
for sample in (lambda index: bytes(4096), from_file):
    fetches, steps = [], []
    for step in range(30):
        started = time.perf_counter()
        rows = [sample(step * {BATCH} + index) for index in range({BATCH})]
        fetches.append(time.perf_counter() - started)
        model(torch.frombuffer(bytearray().join(rows), dtype=torch.float32).view({BATCH}, -1)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-9 * weight.grad
        steps.append(time.perf_counter() - started)
    print("seconds", min(steps[10:]), min(fetches[10:]))
"""


def run(tier: str, script: str, root: Path) -> tuple[float, float, str]:
    """Seconds for the test of the tier and for the launch, and the script's output."""
    command, environment = [sys.executable, script], {**os.environ, "OMP_NUM_THREADS": "1", tiers.VARIABLE: tier}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # Or whether glibc gives freed tensors back to the kernel, which is chance, would decide the time of a step.
    environment.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))
    if tier == "none":
        started = time.perf_counter()
        output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
        return 0.0, time.perf_counter() - started, output
    job = Job(command, environment, {})
    nodes = [Node.here(environment)]
    folder = Path(tempfile.mkdtemp(dir=root))
    config = ProbeConfig(
        records=str(folder / RECORDS), scratch=str(root / "scratch"), scan_cache="", owner_pid=os.getpid()
    )
    testing = time.perf_counter()
    policy = SandboxPolicy(job, nodes, root, root / "result")
    started = time.perf_counter()
    config = policy.enclose(config)
    seen = TrialEvents()
    launch = TrialLaunch(LaunchRequest(job=job.as_given(), probe=config), HostMemory(environment), job.secrets)
    while launch.status is None:
        seen.add(launch.poll())
    launch.close()
    policy.review(config, Observation(seen=seen, seconds=0))
    policy.close()
    return started - testing, time.perf_counter() - started, (folder / LOG).read_text()


def steps_of(output: str) -> list[float]:
    """A step and its fetch, from memory and then from files."""
    return [float(word) for line in output.splitlines() if line.startswith("seconds") for word in line.split()[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the least of this many (default: 5)")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "project/data/train").mkdir(parents=True)
        os.chdir(root / "project")
        for index in range(FILES):
            Path(f"data/train/{index}").write_bytes(bytes(4096))
        Path("loads.py").write_text(LOADS)
        Path("steps.py").write_text(STEPS)
        working = [t for t in tiers.TIERS if tiers.choose({tiers.VARIABLE: t}, temporary, [os.getcwd()]).tier == t]
        run("none", "loads.py", root)  # compiles what has no bytecode yet
        samples: dict[str, list[list[float]]] = {tier: [] for tier in ("none", *working)}
        for _ in range(rounds):
            for tier, rows in samples.items():
                rows.append([*run(tier, "loads.py", root)[:2], *steps_of(run(tier, "steps.py", root)[2])])
    least = {tier: list(map(min, zip(*rows, strict=True))) for tier, rows in samples.items()}
    _, own_launch, own_step, _, own_file_step, own_fetch = least.pop("none")
    print(f"alone: launch {own_launch:.2f} s, step {own_step * 1e3:.1f} ms, with files {own_file_step * 1e3:.1f} ms")
    print(f"{'tier':<10}{'test':>8}{'launch':>10}{'step':>8}{'with files':>12}{'each file':>12}{'of a step':>11}")
    for tier, (test, launch, step, _, file_step, fetch) in least.items():
        print(
            f"{tier:<10}{test:>6.2f} s{launch - own_launch:>+8.2f} s{step / own_step - 1:>+8.1%}"
            f"{file_step / own_file_step - 1:>+12.1%}{(fetch - own_fetch) / BATCH * 1e6:>+9.0f} µs"
            f"{(fetch - own_fetch) / own_file_step:>+11.1%}"
        )


if __name__ == "__main__":
    main()
