"""Where today's cards and libraries depart from the plain CUDA path."""

import pytest

from tests.cuda.jobs import pins
from tests.cuda.test_device import GROWING
from tests.project import QUIET, GiB, MiB

LOOP = """
import ctypes, sys
import accelerate, torch
accelerator = accelerate.Accelerator()
{setup}
loader = torch.utils.data.DataLoader(torch.zeros(12, 1, 4, 4))
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0), loader)
for batch in loader:
{step}
    accelerator.backward(model(batch).mean())
    optimizer.step()
{end}
"""
LINEAR, CONVOLUTION = "model = torch.nn.Linear(4, 1)", "model = torch.nn.Conv2d(1, 1, 3)"
# Each stream has blocks of its own, so the cache grows until the card is full: 29 of these fill one of 3 GiB.
STREAMS = f"{LINEAR}\nstreams = [torch.cuda.Stream() for _ in range(29)]"
ON_STREAMS = """
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.empty(86 * 2**20, dtype=torch.uint8, device=batch.device)
"""
# As NCCL and cuBLAS do when a save gathers or a new kernel loads.
PAST_TORCH = "assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 100 * 2**20) == 0, 'no room'"
SKIPS = """
    try:
        torch.empty(2**40, device=batch.device)
    except torch.OutOfMemoryError:
        pass
"""
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


def tune(project, setup, step="", end="", expect=0, options=None, **env):
    project.write("job.py", LOOP.format(setup=setup, step=step, end=end))
    return project.autofit(f"tune {options or pins()} -- python job.py", expect, **env).result


def test_a_cache_that_fills_any_card_is_capped_in_the_training_too(project_on):
    project = project_on(1, 3)
    project.env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:False"
    restores = "import os; os.environ.update(os.environ.copy())\n"  # as libraries do; it leaves a cap in place
    project.write("job.py", restores + LOOP.format(setup=STREAMS, step=ON_STREAMS, end=PAST_TORCH))
    result = project.autofit(f"tune {pins()} -- python job.py").result
    assert 0.85 < result["peak_device_bytes"] / result["device_capacity_bytes"] <= 0.95
    assert any("cache will fill the card" in note for note in result["notes"])
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    assert peaks.cards[0] <= 0.95 * result["device_capacity_bytes"] + 100 * MiB
    if project.cards.emulated:  # where the context's size is known
        assert "no room" in project.run("python job.py", expect=1).err


@pytest.mark.slow
def test_uneven_lengths_cannot_take_the_whole_headroom_for_the_cache(project_on):
    project = project_on(1, 3)
    project.write("growing.py", GROWING.replace("range(40)", "range(60)"))
    job = f"python growing.py {QUIET} --per_device_train_batch_size 1 --num_train_epochs 1"
    capacity = project.autofit(f"tune --headroom 20 {pins()} -- {job}").result["device_capacity_bytes"]
    with project.cards.watch() as uncapped:
        project.run(job)
    with project.cards.watch() as capped:
        project.run(["result/run.sh"])
    assert capped.cards[0] <= 0.9 * capacity < uncapped.cards[0]


@pytest.mark.slow
def test_a_script_that_sets_the_allocator_itself_gets_no_cap_and_is_told(project_on):
    project = project_on(1, 3)
    own = "import os; os.environ.setdefault('PYTORCH_CUDA_ALLOC_CONF', 'roundup_power2_divisions:64')\n"
    project.write("job.py", own + LOOP.format(setup=STREAMS, step=ON_STREAMS, end=""))
    result = project.autofit(f"tune {pins()} -- python job.py").result
    assert (result["memory_fraction"], "ALLOC_CONF" in project.read("result/run.sh")) == (None, False)
    assert any("leave no headroom" in note for note in result["notes"])


def test_evaluation_meets_the_cache_that_loading_and_the_steps_have_left(project_on):
    project = project_on(1, 8)
    model = """
class Wide(torch.nn.Linear):
    def forward(self, batch):
        torch.empty((600 if self.training else 900) * 2**20, dtype=torch.uint8, device=batch.device)
        return super().forward(batch)
model = Wide(4, 1)
torch.empty(400 * 2**20, dtype=torch.uint8, device=accelerator.device)
held_out = accelerator.prepare(torch.utils.data.DataLoader(torch.zeros(2, 1, 4, 4)))
"""
    evaluation = (
        "model.eval()\nwith torch.no_grad(): [model(batch) for batch in held_out]\n__import__('time').sleep(0.2)"
    )
    result = tune(project, model, end=evaluation)
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    assert peaks.cards[0] > 1900 * MiB
    assert result["peak_device_bytes"] == pytest.approx(peaks.cards[0], rel=0.03)


@pytest.mark.emulator_only
def test_a_workspace_that_cudnn_does_without_is_no_lack_of_memory(project_on):
    result = tune(project_on(1, 3), CONVOLUTION, NOGPU_WORKSPACE_MIB="4096")
    assert result["peak_device_bytes"] == pytest.approx(1 * GiB, abs=64 * MiB)  # the context, and the second plan's


@pytest.mark.emulator_only
def test_the_benchmarks_workspace_is_not_counted_as_need(project_on):
    setup = f"{CONVOLUTION}\ntorch.backends.cudnn.benchmark = True"
    held_out = "\nheld_out = accelerator.prepare(torch.utils.data.DataLoader(torch.zeros(2, 1, 1, 5, 5)))"
    result = tune(project_on(1, 8), setup + held_out, NOGPU_WORKSPACE_MIB="256")
    assert result["peak_device_bytes"] == pytest.approx(768 * MiB, abs=64 * MiB)  # the benchmark took 4 GiB


@pytest.mark.emulator_only
def test_no_engine_for_lack_of_a_workspace_is_a_lack_of_memory(project_on):
    given = tune(project_on(1, 3), CONVOLUTION, expect=3, NOGPU_WORKSPACE_MIB="32768")["as_given"]
    assert given["verdict"] == "device_oom"


def test_an_error_that_the_script_catches_is_seen_also_under_the_benchmark_and_the_async_pool(project_on):
    setup = f"{LINEAR}\ntorch.backends.cudnn.benchmark = True"
    given = tune(project_on(1, 3), setup, SKIPS, expect=3, **ASYNC)["as_given"]
    assert given["reason"] == "rank 0 ran out of device memory, and the script caught the error"


@pytest.mark.emulator_only
def test_a_job_whose_allocator_retries_in_every_step_is_too_tight(project_on):
    # Each stream keeps the block that it had, and the card has room for only one of them.
    setup = f"{LINEAR}\nstreams = [torch.cuda.Stream() for _ in range(2)]"
    step = ON_STREAMS.replace("86 * 2**20", "1400 * 2**20")
    given = tune(project_on(1, 3), setup, step, expect=3)["as_given"]
    assert given["verdict"] == "too_tight"
    assert given["reason"] == "the allocator had to empty its cache and retry in every step"


def test_a_job_on_the_async_pool_is_measured(project_on):
    project, step = project_on(1, 8), "    torch.empty(2**30, dtype=torch.uint8, device=batch.device)"
    with project.cards.watch() as peaks:
        result = tune(project, LINEAR, step, options=pins(allocator=None), **ASYNC)
    assert peaks.cards[0] > GiB
    assert result["peak_device_bytes"] == pytest.approx(peaks.cards[0], rel=0.03)
    assert ASYNC.items() <= result["env"].items()
    assert "cudaMallocAsync" in result["left_out"]["allocator=expandable"]


@pytest.mark.emulator_only
def test_where_the_gpu_shares_the_hosts_memory_the_page_cache_counts_as_free(project_on):
    project = project_on(1, 64)
    setup = f"{LINEAR}\nfree, total = torch.cuda.mem_get_info()\nassert total - free > 768 * 2**20, 'no page cache'"
    result = tune(project, setup, NOGPU_INTEGRATED="1")
    # Less the driver's share and the host's reserve. Other tests move the page cache between two reads.
    assert result["device_capacity_bytes"] == pytest.approx(64 * 0.9915 * 15 / 16 * GiB, abs=200 * MiB)
