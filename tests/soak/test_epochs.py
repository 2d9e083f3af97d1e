"""Generated jobs on emulated cards: whatever autofit vets must get through a whole epoch under its limit, and
where it finds that the training cannot be kept, the leanest config must really be too large, for the card
or for the host.
"""

import json
import math
import random
import re
from dataclasses import dataclass

import psutil

from tests.emulator.cards import USABLE_SHARE, emulated_cards
from tests.project import GiB, MiB, Project

CONTEXT_BYTES = 512 * MiB


@dataclass
class Drawn:
    cards: int
    limit_bytes: int
    capped: bool  # by --memory-limit on a larger card; otherwise the card is this small
    flags: str
    steps: int
    samples_per_update: int  # on each card
    kept_bytes: int  # of logits on the host, after an evaluation


def draw_job(draw):
    hidden, layers = draw.choice([256, 384, 512, 768]), draw.choice([2, 3, 4, 6])
    vocabulary, longest = draw.choice([2048, 8192, 16384, 32000]), draw.choice([512, 1024, 2048, 4096])
    cards = draw.choice([1, 1, 1, 1, 1, 2])
    micro_batch, accumulation = draw.choice([(4, 1), (8, 1), (16, 1), (4, 2), (6, 2), (2, 4)])
    steps = draw.randint(12, 30)
    flags = [
        f"--hidden {hidden} --layers {layers} --vocabulary {vocabulary} --max_length {longest}",
        f"--per_device_train_batch_size {micro_batch} --gradient_accumulation_steps {accumulation}",
        f"--rows {steps * micro_batch * accumulation * cards} --num_train_epochs 1",
        draw.choice(["", f"--usual_length {longest // 8}", f"--usual_length {longest // 6} --tail 0.9"]),
        draw.choice(["", "--bf16", "--dtype bfloat16"]),
        draw.choice(["", "", "--lora_rank 8"]),
        draw.choice(["--save_strategy no", "--save_strategy epoch", "--save_strategy steps --save_steps 7"]),
    ]
    kept_bytes = 0
    if draw.random() < 0.6:
        rows, length = draw.choice([8, 20, 40]), draw.choice([longest // 2, longest, longest * 3 // 2])
        flags.append(f"--eval_strategy steps --eval_steps 9 --eval_rows {rows} --eval_length {length}")
        if draw.choice([False, False, False, True]):
            flags.append("--quirk keeps_logits --eval_accumulation_steps 1")
            kept_bytes = cards * rows * length * vocabulary * 4  # every rank gathers all rows, as floats
    # Room for the weights and Adam, and for somewhere between one and all samples of a micro-batch.
    weights = 2 * vocabulary * hidden + 10 * layers * hidden**2
    sample = longest * (14 * vocabulary + 70 * layers * hidden)
    samples = math.exp(draw.uniform(0.2, math.log(micro_batch * 1.2)))
    limit = int((CONTEXT_BYTES + 20 * weights + samples * sample) * 1.05) // MiB * MiB
    return Drawn(cards, limit, draw.random() < 0.5, " ".join(flags), steps, micro_batch * accumulation, kept_bytes)


def assert_the_leanest_config_is_too_large(project, job, command, is_sharded):
    leanest = [
        outcome
        for outcome in project.outcomes()
        if outcome["candidate"]["micro_batch"] == 1 and outcome["candidate"]["checkpointing"] != "off"
    ]
    assert {outcome["verdict"] for outcome in leanest} & {"device_oom", "over_limit", "too_tight"}
    if is_sharded:  # the job has no such flags of its own
        return
    # Without autofit, and by its tensors, since the cache takes whatever room there is.
    flags = "--per_device_train_batch_size 1 --per_device_eval_batch_size 1 --gradient_checkpointing"
    flags += f" --gradient_accumulation_steps {job.samples_per_update}"
    ran = project.run(f"{command} {flags}", expect=None, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    if ran.status:
        assert "CUDA out of memory" in ran.err
    else:
        # A twentieth is headroom, and as much again is allowed for the allocator's rounding.
        assert CONTEXT_BYTES + most_allocated(ran) > 0.9 * job.limit_bytes


def most_allocated(ran):
    return max(map(int, re.findall(r"most allocated: (\d+)", ran.out)))


def test_a_vetted_config_lasts_the_epoch(tmp_path, case, record_property):
    job = draw_job(random.Random(case))
    gib = job.limit_bytes / GiB * (2 if job.capped else 1 / USABLE_SHARE)
    # Triton computes nothing on the emulator, and takes no time there.
    options = "--pin fused_loss=off" + f" --memory-limit {job.limit_bytes // MiB}MiB" * job.capped
    sharding = "none"
    if job.cards > 1:  # one engine for each job keeps the launches few
        sharding = ("none", "zero2", "zero3", "fsdp_full")[case % 4]
        options += f" --pin offload=none --pin sharding={sharding}"
    if sharding.startswith("zero") and "--dtype bfloat16" in job.flags:
        job.flags += " --bf16"  # without it ZeRO would widen the weights, so autofit bars the pin
    launcher = "python" if job.cards == 1 else f"torchrun --nproc_per_node {job.cards}"
    command = f"{launcher} tiny.py --report_to none --output_dir output --disable_tqdm true {job.flags}"
    print(f"{job.cards} cards of {gib:.2f} GiB: autofit tune {options} -- {command}")
    with emulated_cards(job.cards, gib) as cards:
        # True values take most of the time, and memory does not depend on them.
        project = Project(tmp_path / "project", {**cards.env, "NOGPU_REAL_MIB": "0.1"})
        ran = project.autofit(f"tune {options} -- {command}", expect=None)
        assert ran.status in (0, 3), ran.err
        result = ran.result
        vetted = result if ran.status == 0 else next(iter(result["proposals"]), None)
        record_property("answer", "nothing fits" if vetted is None else "a proposal" if ran.status else "vetted")
        record_property("as given", result["as_given"]["verdict"])
        record_property("launches", result["launches"])
        if job.kept_bytes > psutil.virtual_memory().total:
            assert vetted is None and "of host memory" in result["reason"]
        elif ran.status:
            assert_the_leanest_config_is_too_large(project, job, command, is_sharded=sharding != "none")
        if vetted is None:
            return
        with cards.watch() as peaks:
            trained = project.run(["result/proposal.sh" if ran.status else "result/run.sh"])
        project.assert_nothing_left(within=5)
    assert json.dumps({"finished": job.steps})[:-1] + "," in trained.out
    assert max(peaks.cards) <= job.limit_bytes + MiB

    def percent(size):
        return 100 * size / job.limit_bytes

    memory = project.trials()[vetted["confirmed_in_trial"] - 1]["outcomes"][0]["memory"]
    allocated = most_allocated(trained)
    record_property(
        "the epoch's tensors above the trial's, % of the limit", percent(allocated - memory["allocated_bytes"])
    )
    record_property(
        "the epoch's NVML peak above the reported one, %", percent(max(peaks.cards) - memory["device_bytes"])
    )
    record_property("the reported peak, % of the limit", percent(memory["device_bytes"]))
    record_property("headroom, MiB", 0.05 * job.limit_bytes / MiB)
    over = [o["memory"] for o in project.outcomes() if o["verdict"] == "over_limit" and o["memory"]]
    record_property("allocator", vetted["knobs"]["allocator"])
    refused = any(other["device_bytes"] <= other["capacity_bytes"] for other in over)
    record_property("a config was refused for headroom alone", "yes" if refused else "no")
