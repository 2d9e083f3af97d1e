"""Generated jobs that fail late. Each must finish, with the samples and the weights of a run that was not interrupted.

Two of three run on the CPU. On emulated GPUs the weights hold no values, so there only the samples are compared.
"""

import json
import random

from tests.project import GiB, MiB
from tests.recovery import emulated
from tests.recovery.conftest import new_project  # noqa: F401
from tests.recovery.project import FLAGS
from tests.recovery.test_cpu import assert_same_training


def draw(dice, on_gpus):
    ranks = 2 if on_gpus else dice.choice([1, 1, 2])
    way = dice.choice(["sample", "growth", "eval", "neighbour" if on_gpus else "save"])
    micro_batch = dice.choice([12, 16] if on_gpus else [12, 16, 24, 32])
    accumulation = dice.choice([1, 1, 2])
    update = micro_batch * accumulation * ranks
    long_row = dice.randrange(2060, 2300)
    steps = long_row // update + dice.randint(2, 6) if way == "sample" else dice.randint(14, 24)
    # Ranks fill an epoch's last update with repeats, whose number depends on the split. One rank need not.
    rows = update * dice.randint(3, 30) + (dice.randrange(update) if ranks == 1 else 0)
    flags = f"--per_device_train_batch_size {micro_batch} --gradient_accumulation_steps {accumulation} --rows {rows}"
    flags += f" --max_steps {steps} --save_steps {dice.randint(steps // 6, steps // 3)} --long_row {long_row}"
    flags += f" --seed {dice.randrange(100)} --warmup_steps {dice.randrange(5)} --at {dice.uniform(0.45, 0.7):.2f}"
    flags += dice.choice(["", " --save_total_limit 2", " --lr_scheduler_type cosine", " --dataloader_num_workers 1"])
    flags += " --eval_strategy steps --eval_steps 4 --per_device_eval_batch_size 16" * (way == "eval")
    launcher = emulated.TWO_RANKS if ranks == 2 else "python"
    return way, f"{launcher} late.py {FLAGS} {emulated.SIZES if on_gpus else ''} {flags} --late {way}"


def too_much(dice, way, project, tuned):
    """What makes the tuned config fail, and leaves room for the leanest."""
    memory = project.trials()[tuned["confirmed_in_trial"] - 1]["outcomes"][0]["memory"]
    room = memory["capacity_bytes"] - memory["context_bytes"]
    taken = room - dice.uniform(0.45, 0.7) * memory["step_bytes"]
    factor = room / memory["step_bytes"] * dice.uniform(1.7, 2.5)
    if way == "eval":  # it holds only its logits, twice
        logits = 16 * (256 * 32000 if tuned["device"] == "cuda" else 32 * 512)
        factor = room / (logits * 8) * dice.uniform(1.1, 1.8)
    return {"growth_mib": taken / MiB, "factor": int(factor) + 1, "pause_at": 0}


def test_a_late_failure(case, new_project, record_property):  # noqa: F811
    dice = random.Random(case)
    on_gpus = case % 3 == 2
    way, job = draw(dice, on_gpus)
    sharding = dice.choice(["none", "zero2", "zero3", "fsdp_full"])
    options = emulated.pins(sharding) if on_gpus else "--memory-limit 24MiB"
    project = new_project(gpus=2 * on_gpus)
    amounts = too_much(dice, way, project, project.autofit(f"tune {options} -- {job}").result)
    project.write("late.json", json.dumps(amounts))
    line = f"launch --recover 3 {options} -- {job}"
    if way == "neighbour":
        emulated.launch_beside_neighbour(project, line, amounts["growth_mib"] * MiB / GiB)
    else:
        project.autofit(line)
    recoveries = project.result()["recoveries"]
    assert recoveries, "it did not fail"

    alone = new_project(limited=False)
    alone.write("late.json", json.dumps(amounts))
    alone.run(
        f"{job} --late {'sample' if way == 'sample' else 'none'} --eval_strategy no"
        + " --hidden 32 --vocabulary 512" * on_gpus
    )
    if on_gpus:
        assert project.updates() == alone.updates()
    else:
        assert_same_training(project, alone, "output/model.safetensors")
    record_property("failure", way)
    record_property("restarts", len(recoveries))
    record_property("trials for a restart", sum(one["launches"] for one in recoveries) / len(recoveries))
