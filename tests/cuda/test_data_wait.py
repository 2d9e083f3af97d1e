"""The share of the time that a GPU waits for its loader, against what the loader's pace makes it."""

import pytest

from tests.cuda.jobs import pins

pytestmark = [pytest.mark.slow, pytest.mark.emulator_only]
JOB = """
import sys, time, torch
workers, seconds, logs_loss = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3] == "True"

def collate(rows):
    # Not while the probe scans the data, which would only make the test slow.
    if torch.utils.data.get_worker_info() if workers else model[0].weight.grad is not None:
        time.sleep(seconds)
    return torch.tensor(rows)

layer = torch.nn.Linear(8192, 8192, bias=False, device="cuda", dtype=torch.bfloat16)
model = torch.nn.Sequential(torch.nn.Embedding(4, 8192, device="cuda", dtype=torch.bfloat16), *[layer] * 18)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = [[1] * 4096] * 800
for batch in torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collate, num_workers=workers, pin_memory=True):
    loss = model(batch.to("cuda", non_blocking=True)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    if logs_loss:
        loss.item()
"""


# The GPU has half a second of work in each update.
@pytest.mark.parametrize(
    ("workers", "seconds", "logs_loss", "share"),
    [(0, 0.25, True, 1 / 3), (0, 0.25, False, 0), (2, 0.5, True, 0), (12, 12, True, 1 / 2)],
    ids=["it loads between steps", "it loads while the GPU works", "workers keep up", "workers deliver in bursts"],
)
def test_the_wait_is_the_time_that_the_gpu_is_idle(project_on, workers, seconds, logs_loss, share):
    project = project_on(1, speedup=1)
    project.write("waits.py", JOB)
    result = project.autofit(f"tune {pins()} -- python waits.py {workers} {seconds} {logs_loss}").result
    assert result["data_wait_share"] == pytest.approx(share, abs=0.04)
    assert result["samples_per_second"] == pytest.approx(4 / 0.5 * (1 - share), rel=0.15)
    assert result["mfu"] is None  # it is no transformer
