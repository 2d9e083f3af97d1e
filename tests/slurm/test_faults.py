"""What SLURM and failing nodes do to a job. The fixture checks that no process and no scratch file is left."""

import functools
import json
import re

import psutil
import pytest

from tests.cuda.jobs import pins
from tests.project import wait_until
from tests.slurm.cluster import NODES
from tests.slurm.test_placements import trained

LAUNCHER = "torchrun --nnodes 2 --node_rank $SLURM_NODEID --master_addr 127.0.0.1"


def submitter(project, options="", *sbatch):
    line = f"srun bash -c 'autofit launch \"$@\" -- {LAUNCHER} wide.py' - {project.own(pins(micro_batch=2))} {options}"
    return functools.partial(project.submit, line, *sbatch)


def on_second_node(project, word):
    found = (p for p in project.processes() if p.environ().get("SLURMD_NODENAME") == NODES[1])
    return [process for process in found if any(word in part for part in process.cmdline())]


def test_the_second_node_is_killed_in_a_trial(on_cluster):
    project = on_cluster()
    with project.paused_in("trial-1", submitter(project)) as job:
        (task,) = (process for process in on_second_node(project, "autofit") if "launch" in process.cmdline())
        task.kill()
        output = project.finish(job, "FAILED", None)
    assert f"error: task 1 on {NODES[1]} is gone" in output
    assert not project.trials()  # nothing is held against the config


def test_a_rank_on_the_second_node_is_killed_in_a_trial(on_cluster):
    project = on_cluster()
    with project.paused_in("trial-1", submitter(project)) as job:
        max(on_second_node(project, "wide.py"), key=psutil.Process.create_time).kill()
        output = project.finish(job, "FAILED", 4)
    assert f"killed by SIGKILL, and not by the kernel for memory (rank 1 on {NODES[1]})" in output


def test_scancel(on_cluster):
    project = on_cluster()
    with project.paused_in("trial-1", submitter(project)) as job:
        project.cluster.ask("scancel", job)
        project.cluster.wait(job, seconds=15)  # before SLURM turns to SIGKILL
    assert "Traceback" not in project.finish(job, "CANCELLED")
    assert not project.trials()


@pytest.mark.slow
def test_the_time_limit(on_cluster):
    project = on_cluster()
    with project.paused_in("trial-1", submitter(project, "", "--time=1")) as job:
        output = project.finish(job, "TIMEOUT")
    assert re.search(r"within [1-9] s", output), output  # 15% of what was left of the minute
    assert "DUE TO TIME LIMIT" in output
    assert not project.trials()


def test_requeue_during_tuning_and_then_during_training(on_cluster):
    project = on_cluster()
    with project.paused_in("trial-2", submitter(project, "--retune")) as job:
        first = project.read("result/trials/1/trial.json")
        project.cluster.requeue(job)
    with project.paused_in("training", lambda: job):
        assert project.read("result/trials/1/trial.json") == first
        result = json.loads(project.read("result/result.json"))
        project.cluster.requeue(job)
    with project.cards[1].hold(0, gib=2):  # which would otherwise call for a new search
        wait_until(lambda: project.cluster.field(job, "Restarts") == ["2"], 10)
        output = project.finish(job)
    assert "going on from 1 stored trials" in output
    assert "keeps its config" in output and "GPU memory that others hold" in output
    assert len(project.trials()) == result["launches"]
    assert trained(project)["split"] == [2, 2]


def test_slips_are_refused_once_and_before_any_trial(on_cluster):
    project = on_cluster()
    launch = f"srun autofit launch {project.own()} -- torchrun --nnodes 2"
    alone = 'mkdir -p "../local-$SLURM_NODEID" && exec autofit launch --out "../local-$SLURM_NODEID"'
    slips = {
        f"{launch} --node_rank $SLURM_PROCID wide.py": "several nodes have the rank 0",
        f"{launch} missing.py": "there is no script missing.py",
        f"srun bash -c 'autofit tune --out result -- {LAUNCHER} wide.py$(seq $SLURM_NODEID)'": f"on {NODES[1]}: there",
        f"AUTOFIT_JOIN_TIMEOUT=3s srun bash -c '{alone} -- {LAUNCHER} wide.py'": "not all nodes see",
    }
    for line, told in slips.items():
        output = project.finish(project.submit(line), "FAILED", 2)
        assert output.count("autofit: error") == 1 and told in output, output
    assert not list(project.path.glob("result/trials/*"))
