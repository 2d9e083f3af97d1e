"""Jobs for which the first batch of a shape is slow, as with cuDNN's attention and torch.compile."""

import subprocess
import sys

import pytest

from autofit.probe.events import Beat, Pace, Phase
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.watchdog import Watchdog
from tests.project import Project, cpu_environment

# On a clock of its own: a batch of 8 takes 0.1 s, and 1 s more if its shape is new.
JOB = """
import random, sys, time
import accelerate, torch
now, met = 0.0, set()
time.perf_counter = lambda: now

class Planned(torch.nn.Embedding):
    def forward(self, input_ids):
        global now
        now += (input_ids.shape[1] / 10_000 if "coarse" in sys.argv else 0.1) + (input_ids.shape not in met)
        met.add(input_ids.shape)
        return super().forward(input_ids).mean()

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from rows

def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    return {"input_ids": torch.nn.functional.pad(ids, (0, -ids.shape[1] % (600 if "coarse" in sys.argv else 1)))}

rows = [{"input_ids": torch.ones(random.Random(row).randint(8, 2000), dtype=torch.long)} for row in range(800)]
accelerator, model = accelerate.Accelerator(), Planned(2, 2)
loader = torch.utils.data.DataLoader(Stream() if "stream" in sys.argv else rows, batch_size=8, collate_fn=pad)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
for batch in loader:
    accelerator.backward(model(**batch))
    optimizer.step()
print("samples a second:", len(rows) / (now - len(met)), "shapes:", len(met))
"""
COMPILES = """
import sys, torch
from autofit.probe.heartbeat import is_compiling
seen = []

def backend(graph, inputs):
    seen.append(is_compiling())
    return lambda *inputs: (seen.append(is_compiling()), graph(*inputs))[1]

compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
for size in (2, 2, 3):
    compiled(torch.ones(size))
print(seen)
"""


@pytest.mark.parametrize("data", ["rows", pytest.param("stream", marks=pytest.mark.slow)])
def test_the_speed_is_the_steady_states_and_new_shapes_are_told(tmp_path, data):
    project = Project(tmp_path / "project", cpu_environment())
    project.write("job.py", JOB)
    result = project.autofit(f"tune -- python job.py {data}").result
    assert result["samples_per_second"] == pytest.approx(80)
    shapes = result["as_given"]["speed"]["new_shapes"]
    met = int(project.run(f"python job.py {data}").out.split()[-1])
    assert (shapes["seconds"], shapes["count"]) == (pytest.approx(1), met)
    assert any(f"at 1.0 s each (measured), which the speed leaves out: up to {met} " in n for n in result["notes"])


def test_the_speed_is_the_epochs_also_where_no_batch_has_the_mean_width(tmp_path):
    project = Project(tmp_path / "project", cpu_environment())
    project.write("job.py", JOB)
    true_speed = float(project.run("python job.py coarse").out.split()[3])
    assert project.autofit("tune -- python job.py coarse").result["samples_per_second"] == pytest.approx(true_speed)


def test_building_kernels_is_told_from_running_them():
    done = subprocess.run([sys.executable, "-c", COMPILES], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str([True, False, False, True, False])


def test_a_recompile_is_no_hang_and_a_hang_after_it_is_one(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    reading, watchdog = TrialEvents(), Watchdog()
    reading.add([Phase(phase="timing"), Pace(seconds=1, micro_batch=1)])

    def verdict_after(seconds, compiling):
        reading.add([Beat(progress=7, host_bytes=0, compiling=compiling)])
        assert watchdog.check(reading) is None
        clock[0] += seconds
        failure = watchdog.check(reading)
        return failure and failure.verdict

    assert verdict_after(300, compiling=True) is None
    assert verdict_after(21, compiling=False) == "hang"
    assert verdict_after(901, compiling=True) == "hang"
