"""Loops that run out of memory as given: what is shown of them before that, and what is not claimed."""

import pytest

from tests.cuda.jobs import pins

HABITS = f"{pins()} -- python habits.py --tokens 65536 --max_steps 48"
PLAIN_TORCH = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 2**16), torch.nn.Linear(2**16, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch_size = 16384
print("started")
for step in range(100):
    model(torch.zeros(batch_size, 64, device="cuda")).sum().backward()
    optimizer.step()
"""


def test_a_job_that_does_not_fit_still_shows_its_loop_and_its_gradient(project_on):
    project = project_on(1, 1.5)
    result = project.autofit(f"tune {HABITS}").result
    assert (result["as_given"]["verdict"], result["loop"]["stop"]) == ("device_oom", 48)
    assert result["knobs"]["micro_batch"] < 8
    assert "gradients" in result["checked"]
    assert "split_check" not in [trial["request"]["purpose"] for trial in project.trials()]


@pytest.mark.slow
def test_a_loop_that_counts_batches_keeps_a_split_that_does_not_fit(project_on):
    result = project_on(1, 1.5).autofit(f"tune {HABITS} --habit counts_batches", expect=3).result
    assert "and after 12 under the job's own" in result["reason"]


def test_plain_torch_that_exposes_nothing_and_does_not_fit_is_told_what_to_change(project_on):
    project = project_on(1, 2)
    project.write("plain.py", PLAIN_TORCH)
    ran = project.autofit("launch -- python plain.py", expect=3)
    assert (ran.result["as_given"]["verdict"], ran.result["as_given"]["phase"]) == ("device_oom", "step")
    assert "micro_batch cannot be set: it is fixed in code at plain.py:5" in ran.result["reason"]
    assert "started" not in ran.out  # it was seen not to fit
