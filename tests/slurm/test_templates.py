"""What can be checked of the templates without submitting them."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from autofit.cluster import templates
from tests.project import ROOT

NAMES = ["accelerate", "apptainer", "deepspeed", "one_node", "torchrun", "tune_then_train"]


@pytest.mark.parametrize("name", NAMES)
def test_shellcheck_has_nothing_to_say_of_a_template_or_of_what_is_made_from_it(name):
    for job in ([], ["train.py", "--config", "my config.yaml"]):
        script = templates.fill(name, {"time": "60"}, {}, ["--allow=cutoff"], job)
        checked = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout


def test_the_wheel_has_the_templates(tmp_path):
    for name in ("autofit", "launch_templates"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = sorted(name for name in wheel.namelist() if name.endswith(".sbatch"))
    assert shipped == [f"autofit/launch_templates/{name}.sbatch" for name in NAMES]
