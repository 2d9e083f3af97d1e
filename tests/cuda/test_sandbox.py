"""The sandbox on GPUs: ranks still find each other, and data outlives a trial that runs out of memory."""

import shutil

import pytest

from tests.cuda.jobs import pins
from tests.project import JOBS
from tests.promises.test_sandbox import need

PREPARES = """
import os, runpy, time, torch
if os.environ["RANK"] == "0" and not os.path.exists("prepared/features"):
    print("preparing")
    os.mkdir("prepared")
    torch.save(torch.ones(3), "prepared/partial")
    os.rename("prepared/partial", "prepared/features")
while not os.path.exists("prepared/features"):
    time.sleep(0.1)
assert torch.load("prepared/features").sum() == 3
open("last.pt", "w").close()
runpy.run_path("wide.py", run_name="__main__")
"""


def write_job(project):
    shutil.copy(JOBS / "wide.py", project.path)
    project.write("job.py", PREPARES)
    project.write("last.pt", "kept")


def preparations(project):
    """For each trial, whether it prepared the data."""
    return ["preparing" in path.read_text() for path in sorted(project.path.glob("result/trials/*/log.txt"))]


@pytest.mark.parametrize("tier", ["overlay", pytest.param("landlock", marks=pytest.mark.slow)])
def test_two_ranks_prepare_their_data_once_although_the_first_trial_runs_out_of_memory(project_on, tier):
    need(tier)
    project = project_on(2, 1.75)
    write_job(project)
    before = project.files()
    line = f"tune {pins(micro_batch=2)} -- torchrun --nproc_per_node 2 job.py"
    result = project.autofit(line, AUTOFIT_SANDBOX=tier).result
    assert (result["status"], result["as_given"]["verdict"]) == ("vetted", "device_oom")
    assert project.files() == before
    first, *later = preparations(project)
    assert first and later and not any(later)
