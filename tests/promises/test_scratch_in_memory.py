"""Trials whose scratch would be a tmpfs, as /tmp is in enroot."""

import sys
import tempfile
from pathlib import Path

import pytest

from autofit.run.sandbox import scratch
from tests.project import QUIET

WRITES = """
import os, time
with open("data", "wb") as file:
    for _ in range(60):
        file.write(bytes(2**23))
        time.sleep(0.03)
print("wrote it all")
"""
# Its 50 million weights take no memory until they are saved.
LARGE = """
import torch, transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.table = torch.nn.Parameter(torch.empty(50_000_000), requires_grad=False)
    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).pow(2).mean()}
(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
rows = [{"x": torch.ones(4), "labels": 1.0}] * 512
transformers.Trainer(Model(), args, train_dataset=rows).train()
"""


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
        assert not list(Path(folder).iterdir())


def test_a_disk_is_preferred_unless_a_folder_is_named(in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(in_memory))
    monkeypatch.setattr("autofit.run.sandbox.scratch._OTHER_TEMPORARY", ("/dev/shm", "/missing"))
    assert scratch.choose(None, tmp_path / "result") == tmp_path / "result"
    assert scratch.choose(None, in_memory / "result") == in_memory
    assert scratch.choose(in_memory, tmp_path / "result") == in_memory
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert scratch.choose(None, tmp_path / "result") == tmp_path


def test_a_trial_is_stopped_before_its_files_fill_the_host_and_the_job_is_not_blamed(in_memory, project):
    project.scratch = in_memory
    project.write("job.py", WRITES)
    result = project.autofit("tune -- python job.py", 2, SLURM_MEM_PER_NODE="200").result
    assert (result["status"], result["as_given"]) == ("unvetted", None)
    assert "is held in memory" in result["reason"] and "--scratch" in result["reason"]
    assert "wrote it all" not in project.read("result/trials/1/log.txt")


def test_with_tmp_in_memory_a_trial_writes_to_the_result_folder_and_leaves_nothing(in_memory, project):
    project.write("job.py", WRITES.replace("60", "30").replace("0.03", "0.02"))
    no_other_disk = "from autofit.run.sandbox import scratch; scratch._OTHER_TEMPORARY = (); import autofit.__main__"
    before = project.files()
    command = [sys.executable, "-c", no_other_disk, "tune", "--out", "result", "--", "python", "job.py"]
    ran = project.run(command, 2, TMPDIR=str(in_memory), SLURM_MEM_PER_NODE="100")
    assert "it ended without training" in ran.err and "wrote it all" in project.read("result/trials/1/log.txt")
    assert project.files() == before and not list(project.path.glob("result/*autofit-*"))


@pytest.mark.parametrize(
    ("host_mib", "reason"),
    [
        (600, "it may take 0.7 GiB"),
        pytest.param(1500, "the model was saved, but no checkpoint", marks=pytest.mark.slow),
        pytest.param(4000, None, marks=pytest.mark.slow),
    ],
)
def test_a_save_that_memory_has_no_room_for_is_listed_as_not_checked(in_memory, project, host_mib, reason):
    project.scratch = in_memory
    project.write("job.py", LARGE)
    job = f"python job.py {QUIET.replace('strategy no', 'strategy epoch')} --use_cpu"
    result = project.autofit(f"tune --pin micro_batch=8 -- {job}", SLURM_MEM_PER_NODE=str(host_mib)).result
    assert result["status"] == "vetted"
    if reason:
        assert result["unchecked"]["save"].startswith(reason)
        assert result["unchecked"]["save"].endswith("held in memory; name a folder on a disk with --scratch")
    else:
        assert "save" in result["checked"]
