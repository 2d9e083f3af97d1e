"""python -m benchmarks.loops [KIND...]: tunes each job on two emulated GPUs, and times a grid without autofit.

For each sharding, with and without checkpointing, the grid goes down from the largest micro-batch until two fit.
Its GPUs are smaller by autofit's headroom, so that both choose among the same configs.
"""

from __future__ import annotations

import contextlib
import itertools
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.options import Options
from autofit.core.problem import Problem
from autofit.job.job import Job, resolve_program
from autofit.search.space import Space
from autofit.store.config_copies import put_on_disk
from autofit.store.folder import ResultFolder
from tests.emulator.cards import emulated_cards
from tests.project import ROOT, Project

GIB = 8
PACE = 0.2  # of an A100: slow enough for the GPUs to set the speed, and not this host
MODEL = {"hidden_size": 1024, "num_layers": 12, "vocab_size": 32000}
FLAGS = " ".join(f"--{name} {value}" for name, value in MODEL.items()) + " --tokens 1024"
TORCHRUN = "torchrun --standalone --nproc-per-node 2"
COMMANDS = {
    "torch": f"{TORCHRUN} plain_torch.py --batch_size 16 {FLAGS}",
    "own_batches": f"{TORCHRUN} own_batches.py {FLAGS}",
    "deepspeed": f"deepspeed --master_port 29617 deepspeed_api.py --deepspeed_config deepspeed.json {FLAGS}",
    "lightning": "python lightning_cli.py fit --config lightning.yaml --trainer.precision bf16-mixed "
    + FLAGS.replace("--", "--model.").replace("--model.tokens", "--data.tokens"),
    "fabric": f"python fabric.py --batch_size 16 --precision bf16-mixed {FLAGS}",
}


def _project(folder: Path, env: dict[str, str]) -> Project:
    project = Project(folder, env | {"NOGPU_REAL_MIB": "0.1"})
    for source in ("examples/loops", "tests/loops/jobs"):
        shutil.copytree(ROOT / source, folder, dirs_exist_ok=True)
    return project


def _speed(project: Project, job: Job, problem: Problem, candidate: Candidate) -> float:
    """In samples a second. 0 if it does not fit."""
    folder = Path(tempfile.mkdtemp(dir=project.path))
    written = job.write(candidate, problem, folder / "config")
    put_on_disk(written)
    timer = {
        "PYTHONPATH": str(Path(__file__).with_name("startup")),
        "BATCHES_IN_UPDATE": str(candidate.accumulation),
        "UPDATE_SECONDS_FILE": str(folder / "seconds"),
    }
    ran = project.run(written.command, expect=None, **written.environment | timer)
    if (folder / "seconds").exists():
        return problem.global_batch / float((folder / "seconds").read_text())
    assert "out of memory" in ran.err, ran.err
    return 0.0


def _name(config: Candidate) -> str:
    return f"{config.micro_batch} × {config.accumulation}, {config.sharding}, checkpointing {config.checkpointing}"


def compare(kind: str, home: Path) -> str:
    with emulated_cards(2, GIB, speedup=PACE) as cards:
        _project(home, cards.env).autofit(f"tune -- {COMMANDS[kind]}")
    result = ResultFolder(home / "result").read_result()
    assert result and result.facts and result.as_given
    with emulated_cards(2, GIB * (1 - Options().headroom), speedup=PACE) as cards, contextlib.chdir(home):
        project = _project(home, cards.env)
        job = Job(resolve_program(shlex.split(COMMANDS[kind]), project.env, False), project.env, {})
        given = result.as_given.candidate
        problem = Problem(
            given=given,
            facts=result.facts,
            # Offload is far slower than any of these, and expandable segments cost the emulator nothing.
            options=Options(pins={"offload": ("none",), "allocator": ("expandable",)}),
            constraints=job.constraints(result.facts, given),
            packages=job.packages,
        )
        space = Space(problem)
        speeds = {}
        ordered = sorted(space.candidates(space.tiers[0]), key=lambda c: (c.sharding, c.checkpointing, -c.micro_batch))
        for _, line in itertools.groupby(ordered, key=lambda c: (c.sharding, c.checkpointing)):
            fitted = 0
            for candidate in line:
                if fitted < 2:
                    speeds[candidate] = _speed(project, job, problem, candidate)
                    fitted += speeds[candidate] > 0
                    print(kind, _name(candidate), round(speeds[candidate], 2), file=sys.stderr)
        chosen = _speed(project, job, problem, result.candidate)
    best = max(speeds, key=speeds.__getitem__)
    cells = (kind, result.launches, _name(result.candidate), f"{chosen:.1f}", len(speeds), _name(best))
    return "| " + " | ".join(map(str, cells)) + f" | {speeds[best]:.1f} | {1 - chosen / speeds[best]:.1%} |"


if __name__ == "__main__":
    print("| Loop | Launches | Chosen | Samples/s | Grid's runs | Its best | Samples/s | Loss |\n" + "|---" * 8 + "|")
    for kind in sys.argv[1:] or COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(kind, Path(folder) / "project"), flush=True)
