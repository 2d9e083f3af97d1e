"""The ways in which late.py fails on emulated GPUs of 4 GiB, where its 16 samples take 2.6 GiB."""

import json

from tests.project import wait_until
from tests.recovery.project import FLAGS

SIZES = "--hidden 128 --vocabulary 32000 --tokens 256 --per_device_train_batch_size 16"
JOB = f"late.py {FLAGS} {SIZES} --max_steps 20 --save_steps 5"
WAYS = {
    "sample": "--late sample --max_steps 70 --save_steps 30",
    "growth": "--late growth --growth_mib 2400",
    "eval": "--late eval --eval_strategy steps --eval_steps 5 --per_device_eval_batch_size 16",
    "neighbour": "--late neighbour",
}
TWO_RANKS = "torchrun --standalone --nproc-per-node 2"


def pins(sharding):
    return f"--pin sharding={sharding} --pin offload=none --pin fused_loss=off --pin attention=sdpa"


def launch_beside_neighbour(project, line, gib=1.8, ranks=2, stays=True):
    """It takes memory of the last GPU in the middle of the training."""
    project.write("pause", "")
    with project.start(line) as process:
        wait_until(lambda: len(list(project.path.glob("paused-*"))) == ranks or process.poll() is not None, 600)
        with project.cards.hold(ranks - 1, gib):
            (project.path / "pause").unlink()
            if stays:
                errors = process.communicate()[1]
            else:
                errors = next(line for line in process.stderr if "CUDA out of memory" in line)
        errors += "" if stays else process.communicate()[1]
    assert process.returncode == 0, errors[-6000:]


def assert_finished(project, updates, samples=32):
    """Each update has the job's number of samples, and the checkpoints that it resumed from were its own."""
    state = json.loads(project.read("output/trainer_state.json"))
    assert state["global_step"] == updates
    assert [len(update) for update in project.updates()] == [samples] * updates
    recoveries = project.result()["recoveries"]
    assert recoveries and all(one["restarted"] and one["checkpoint"] for one in recoveries)
    return recoveries
