"""A training on two nodes that runs out of memory on the second."""

import json

import pytest

from tests.project import wait_until
from tests.recovery.emulated import JOB, assert_finished, pins
from tests.slurm.cluster import NODES

LAUNCHER = "torchrun --nnodes 2 --node_rank $SLURM_NODEID --master_addr 127.0.0.1"
GROWS = "--late growth --growth_mib 2400 --failing_rank 1"


def submit(project, flags, *sbatch):
    options = project.own(f"--recover 3 {pins('none')} --pin checkpointing=off --pin allocator=expandable")
    line = f"srun --kill-on-bad-exit bash -c 'exec autofit launch \"$@\" -- {LAUNCHER} {JOB} {flags}' - {options}"
    return project.submit(line, *sbatch)


def starts(project):
    return len({json.loads(line)[0] for line in project.read("samples-0.jsonl").splitlines()})


def test_it_finishes(on_cluster):
    project = on_cluster(gib=4)
    output = project.finish(submit(project, GROWS))
    assert f"ran out of GPU memory (rank 1 on {NODES[1]})" in output
    first, *_ = assert_finished(project, 20)
    assert (first["node"], first["update"], first["lost_updates"]) == (NODES[1], 15, 4)


@pytest.mark.slow
def test_a_requeue_goes_on_with_the_recovered_config(on_cluster):
    project = on_cluster(gib=4)
    project.write("pause", "")
    job = submit(project, f"{GROWS} --growth_mib 2250 --at 0.01 --pause_at 19")  # trials stay below that share
    wait_until(lambda: len(list(project.path.glob("paused-*"))) == 2, 400)
    recoveries = project.result()["recoveries"]
    assert recoveries
    before = project.hashes("output/checkpoint-5")
    project.cluster.requeue(job)
    (project.path / "pause").unlink()
    project.finish(job)
    assert assert_finished(project, 20) == recoveries
    assert (
        json.loads(project.read("output/trainer_state.json"))["train_batch_size"]
        == recoveries[-1]["after"]["micro_batch"]
    )
    assert project.hashes("output/checkpoint-5") == before
    assert starts(project) == len(recoveries) + 2


@pytest.mark.slow
def test_after_slurm_has_killed_it_for_memory_the_next_submission_goes_on(on_cluster):
    project = on_cluster(gib=4)
    words = ("--late host --growth_mib 2000 --failing_rank 1", "--mem=2500M", "--acctg-freq=task=1")
    project.cluster.wait(submit(project, *words))
    assert project.result()["recoveries"] == []
    output = project.finish(submit(project, *words))
    assert "its last launch has not finished" in output
    (recovery,) = assert_finished(project, 20)
    assert (recovery["verdict"], recovery["checkpoint"]) == ("host_oom", "output/checkpoint-10")


@pytest.mark.slow
def test_an_error_ends_the_job_with_its_own_status(on_cluster):
    project = on_cluster(gib=4)
    assert "KeyError" in project.finish(submit(project, "--late error"), "FAILED", None)
    assert starts(project) == 1
