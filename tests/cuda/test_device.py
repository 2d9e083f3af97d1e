"""What only CUDA shows."""

import json
import re

import pytest

from tests.cuda.jobs import SMALL, TINY, config, pins
from tests.project import QUIET, GiB, MiB

QUICK_LOOP = "habits.py --grad_accum 1 --tokens 16"  # it starts without transformers
# Each batch is longer than the last, so no cached block is ever large enough to be used again.
GROWING = """
import torch, transformers
args = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()[0]

class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids):
        return {"loss": (self.scale * torch.zeros(*input_ids.shape, 2**16, device=input_ids.device)).mean()}

rows = [{"input_ids": torch.ones(100 + 10 * step, dtype=torch.long)} for step in range(40)]
trainer = transformers.Trainer(Wide(), args, train_dataset=rows)
trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
trainer.train()
"""
# It never waits for the device: no logging, no clipping, no .item().
UNHURRIED = """
import accelerate, torch
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(8192, 8192, dtype=torch.bfloat16)
loader = torch.utils.data.DataLoader(torch.zeros(400, 1))
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0), loader)
for batch in loader:
    accelerator.backward(model(torch.zeros(2**16, 8192, dtype=torch.bfloat16, device=batch.device)).mean())
    optimizer.step()
"""


def test_the_limit_holds_for_cache_and_context_also_when_the_job_fragments(project_on):
    project = project_on(1, 16)
    project.write("growing.py", GROWING)
    job = f"python growing.py {QUIET} --per_device_train_batch_size 1 --num_train_epochs 1"
    with project.cards.watch() as uncapped:
        project.run(job)
    tuning = project.start(f"tune --memory-limit 1.5GiB {pins()} -- {job}")
    with project.cards.watch() as while_tuning:
        out, err = tuning.communicate()
    assert tuning.returncode == 0, err
    memory = project.outcomes()[-1]["memory"]
    assert json.loads(out)["peak_device_bytes"] >= memory["allocated_bytes"] + 200 * MiB  # any context is larger
    with project.cards.watch() as capped:
        project.run(["result/run.sh"])
    assert max(while_tuning.cards[0], capped.cards[0]) <= 1.5 * GiB < uncapped.cards[0]
    assert while_tuning.pids[0]
    assert tuning.pid not in while_tuning.pids[0]


def test_a_stranger_on_one_of_two_cards_listed_backwards_by_uuid(project_on, full_size_model):
    project = project_on(2, 8, speedup=1)
    project.env["CUDA_VISIBLE_DEVICES"] = ",".join(reversed(project.cards.uuids))
    model = full_size_model("llama-3.2-1b", **SMALL)
    project.write("job.yaml", config(model, dtype="bfloat16", max_length=2048, per_device_train_batch_size=4))
    job = "-- torchrun --nproc_per_node gpu train.py --config job.yaml"
    with project.cards.hold(0, gib=4.5):
        result = project.autofit(f"tune {pins(micro_batch=1)} {job}").result
    # Rank 0 had room, and was left waiting in a collective.
    assert result["as_given"]["verdict"] == "device_oom"
    assert result["as_given"]["reason"].endswith("(rank 1)")
    assert result["device_capacity_bytes"] == pytest.approx(3.43 * GiB, rel=0.05)
    freed = project.autofit(f"tune --time-budget 1s {pins(micro_batch=1)} {job}", expect=5)
    assert "GPU memory that others hold" in freed.err


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        # The test above has an error on one rank that is not caught.
        pytest.param("runs_out", "Tried to allocate 4096.00 GiB (rank 1)", marks=pytest.mark.slow),
        ("skips_on_oom", "rank 1 ran out of device memory, and the script caught the error"),
    ],
)
def test_one_rank_out_of_memory_does_not_leave_the_other_waiting(project_on, record_property, quirk, reason):
    project = project_on(2, 8)
    job = f"torchrun --nproc_per_node 2 {TINY} --per_device_train_batch_size 1 --ddp_timeout 180000000"
    options = pins(cutoff=64, optimizer="own")
    result = project.autofit(f"tune {options} -- {job} --quirk litters,{quirk}", expect=3).result
    assert result["as_given"]["verdict"] == "device_oom"
    assert result["as_given"]["reason"].endswith(reason)
    record_property("seconds_to_verdict", project.assert_fault_cleared(within=20))


@pytest.mark.parametrize("nvml", ["missing", pytest.param("failing", marks=pytest.mark.slow), "foreign-pids"])
def test_without_a_usable_nvml_the_peak_is_still_what_the_card_shows(project_on, nvml):
    project = project_on(1, 8, nvml=nvml)
    with project.cards.watch() as peaks:
        result = project.autofit(f"tune {pins(micro_batch=8)} -- python {QUICK_LOOP}").result
    if project.cards.emulated or nvml == "foreign-pids":  # with no NVML, ballast cannot be told from the context
        assert result["peak_device_bytes"] == pytest.approx(peaks.cards[0], rel=0.03)
    assert result["device"] == "cuda"


def test_with_no_visible_card_the_job_is_tuned_on_the_cpu(project_on):
    project = project_on(1, 8)
    with project.cards.watch() as peaks:
        result = project.autofit(f"tune {pins(micro_batch=8)} {QUICK_LOOP}", CUDA_VISIBLE_DEVICES="").result
    assert (result["device"], result["fingerprint"]["GPUs"], peaks.pids[0]) == ("cpu", "none", {})


@pytest.mark.emulator_only
def test_a_step_is_timed_until_the_device_has_finished_it(project_on):
    project = project_on(1, 16, speedup=1)
    project.write("unhurried.py", UNHURRIED)
    result = project.autofit(f"tune {pins()} -- python unhurried.py").result
    # Two products at the A100's data-sheet rate. A slow host can only lower the speed, so this is no race.
    assert 0 < result["samples_per_second"] <= 312e12 / (2 * 2 * 2**16 * 8192**2)


def test_memory_that_climbs_with_each_step_is_too_tight_for_a_long_job(project_on):
    job = f"python tiny.py {QUIET} --max_steps 1000 --quirk leaks"
    options = pins(micro_batch=8, cutoff=64, optimizer="own")
    result = project_on(1, 8).autofit(f"tune {options} -- {job}", expect=3).result
    assert result["as_given"]["verdict"] == "too_tight"
    assert "grows by 32.0 MiB" in result["as_given"]["reason"]


def test_what_evaluation_would_keep_on_the_host_is_held_against_its_memory(project_on):
    # Logits of 4,000 × 64 × 8,192 floats take 7.8 GiB.
    job = f"python {TINY} --vocabulary 8192 --eval_rows 4000 --eval_accumulation_steps 1 --quirk keeps_logits"
    options = pins(micro_batch=8, eval_batch=8, cutoff=64, optimizer="own")
    given = project_on(1, 8).autofit(f"tune {options} -- {job}", 3, SLURM_MEM_PER_NODE="6144").result["as_given"]
    assert given["verdict"] == "host_oom"
    needed = re.search(r"([\d.]+) GiB of the job's 6.00 GiB of host memory", given["reason"])
    assert 7.8 < float(needed[1]) < 10  # with the process's own


def test_the_doctor_sees_the_cards_and_who_holds_one(project_on):
    project = project_on(2, 24)
    with project.cards.hold(1, gib=6) as stranger:
        found = project.run([*project.command("show")[:3], "doctor", "--json"]).result
    free, held = found["gpus"]
    assert held.keys() >= {"name", "uuid", "total_bytes", "free_bytes", "holders"}
    assert held["holders"][0].keys() >= {"pid", "used_bytes", "name"}
    assert free["free_bytes"] - held["free_bytes"] == pytest.approx(6 * 2**30, rel=0.05)
    assert stranger in [holder["pid"] for holder in held["holders"]]
    offered = {own["value"] for own in found["knobs"] if own["knob"] == "sharding" and own["offered"]}
    assert offered == {"none", "zero1", "zero2", "zero3", "fsdp_grad", "fsdp_full"}


def test_an_evaluation_set_smaller_than_its_batch_is_measured_as_two_ranks_fill_it(project_on):
    project = project_on(2, 8)
    evaluation = "--eval_rows 2 --eval_length 1024 --per_device_eval_batch_size 8 --eval_strategy steps --eval_steps 1"
    job = f"torchrun --nproc_per_node 2 {TINY} --vocabulary 8192 --per_device_train_batch_size 4 {evaluation}"
    result = project.autofit(f"tune {pins(micro_batch=4)} -- {job}").result
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    assert result["peak_device_bytes"] == pytest.approx(max(peaks.cards), rel=0.05)
