"""The framework of examples/framework_plugin, installed in a folder of its own and tuned for real."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.project import ROOT, Project, cpu_environment

CONFIG = """
from dataclasses import dataclass


@dataclass
class Config:
    rows_per_pass: int = 8
    passes_per_update: int = 1
    self_play: bool = False
"""
TRAINER = """
import sys

import accelerate, torch, yaml
from sprout.config import Config

config = Config(**yaml.safe_load(open(sys.argv[2])))
accelerator = accelerate.Accelerator(gradient_accumulation_steps=config.passes_per_update)
torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
rows = torch.utils.data.TensorDataset(torch.randn(256, 16), torch.randn(256, 1))
loader = torch.utils.data.DataLoader(rows, batch_size=config.rows_per_pass)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for inputs, targets in loader:
    with accelerator.accumulate(model):
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def site(tmp_path):
    """Sprout and its plugin, with the metadata that setuptools makes from the plugin's pyproject.toml."""
    site = shutil.copytree(ROOT / "examples/framework_plugin", tmp_path / "site")
    build = "from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=site, check=True, capture_output=True)
    (site / "sprout").mkdir()
    for name, text in {"__init__": "", "config": CONFIG, "__main__": TRAINER}.items():
        (site / f"sprout/{name}.py").write_text(text)
    (site / "bin").mkdir()
    (site / "bin/sprout").write_text(f"#!{sys.executable}\nimport sprout.__main__\n")
    (site / "bin/sprout").chmod(0o755)
    return site


@pytest.fixture
def project(tmp_path, site):
    environment = cpu_environment() | {"PYTHONPATH": str(site)}
    environment["PATH"] += os.pathsep + str(site / "bin")
    project = Project(tmp_path / "project", environment)
    project.write("job.yaml", "rows_per_pass: 8  # as typed\n")
    return project


def test_a_framework_in_another_package_is_tuned_through_its_own_command(project):
    result = project.autofit("tune --pin micro_batch=2 -- sprout train job.yaml").result
    assert (result["status"], result["as_given"]["candidate"]["micro_batch"]) == ("vetted", 8)
    assert os.path.basename(result["command"][0]) == "sprout"
    written = project.read(result["command"][-1])
    assert "# as typed" in written
    assert yaml.safe_load(written) == {"rows_per_pass": 2, "passes_per_update": 4}
    assert project.trials()[-1]["facts"]["knobs"]["micro_batch"] == 2
    assert len(project.trials()) <= 3


def test_a_broken_plugin_is_named_and_stops_no_other_job(project, site):
    (site / "autofit_sprout.py").write_text("import not_installed")
    told = "the framework plugin sprout (autofit_sprout:Sprout) is left out: ModuleNotFoundError"
    refusal = project.autofit("tune -- sprout train job.yaml", expect=None)
    assert told in " ".join(refusal.err.split())
    code = "from autofit.job.job import Job; print(*Job(['torchrun', 'loop.py'], {}, {}).warnings)"
    assert told in project.run([sys.executable, "-c", code]).out
