"""autofit and run.sh tell a step from a batch script, in each way that SLURM's versions present them."""

import os
import subprocess

import pytest

from autofit.hardware import slurm
from autofit.secrets.hiding import Secrets
from autofit.store import run_script

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "first,second"}
BATCH = {**ALLOCATION, "ENVIRONMENT": "BATCH", "SLURM_PROCID": "0"}
INHERITED = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "elsewhere"}
STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "first,second", "SLURM_UMASK": "0022"}
NO_STEPS = {
    "a batch script": BATCH,
    "a batch script in 26.05": {**BATCH, "SLURM_STEP_ID": "-5"},
    "the same, unsigned": {**BATCH, "SLURM_STEP_ID": "4294967291"},
    "salloc": ALLOCATION,
    "salloc's shell in 26.05": {**ALLOCATION, "SLURM_STEP_ID": "-6", "SLURM_STEP_NUM_TASKS": "2"},
    "salloc's shell": {**ALLOCATION, "SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "2"},
    "submitted from a step": {**BATCH, **INHERITED, "SLURM_STEP_ID": "0"},
    "submitted from a step in 26.05": {**BATCH, **INHERITED, "SLURM_STEP_ID": "-5"},
}
SRUN = f"""\
echo srun; [ -z "$NESTED" ] || exit 9
for task in 0 1; do env {" ".join(map("=".join, STEP.items()))} NESTED=1 SLURM_PROCID=$task "$@"; done
"""
SCONTROL = '[ "$2" = hostnames ] && echo "$3" | tr , "\\n" || echo "NodeAddr=$3"'


def started(desk, environment):
    """What run.sh starts: srun, and the launchers by their main address and node rank."""
    for name, text in {"srun": SRUN, "scontrol": SCONTROL, "getent": "exit 2"}.items():
        desk.file(f"bin/{name}", f"#!/bin/sh\n{text}\n")
        (desk.path / "bin" / name).chmod(0o755)
    job = desk.job("torchrun --nnodes 2 --master_addr a t.py")
    given = desk.write(job).folder and desk.problem.given
    written = job.write(given, desk.problem, desk.path / "out", rendezvous=job.rendezvous.anywhere())
    written.command[0] = "/not/on/this/machine/echo"
    desk.file("run.sh", run_script.render(written, desk.env, desk.path, Secrets([], {}), "", run_script.Tasks(count=2)))
    env = {**environment, "PATH": f"{desk.path}/bin:{os.defpath}"}
    lines = subprocess.check_output(["sh", "run.sh"], env=env, text=True).splitlines()

    def value(line, flag):
        return line.partition(f"{flag} ")[2].split()[0]

    return [line if line == "srun" else (value(line, "--master_addr"), value(line, "--node_rank")) for line in lines]


@pytest.mark.parametrize("environment", NO_STEPS.values(), ids=NO_STEPS)
def test_outside_a_step_there_is_one_task_and_run_sh_calls_srun_once(desk, environment):
    assert slurm.step_tasks(environment) == 1
    assert slurm.node_rank_slip({**environment, "NODE_RANK": "0"})
    assert started(desk, environment) == ["srun", ("first", "0"), ("first", "1")]


@pytest.mark.parametrize("around", [BATCH, ALLOCATION], ids=["of a batch script", "under salloc"])
@pytest.mark.parametrize("task", [0, 1])
def test_in_a_step_run_sh_starts_the_launcher(desk, around, task):
    environment = {**around, **STEP, "SLURM_PROCID": str(task)}
    assert (slurm.step_tasks(environment), slurm.task(environment)) == (2, task)
    assert started(desk, environment) == [("first", str(task))]
