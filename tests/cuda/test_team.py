"""A team's life with one result: tune, commit, clone, adopt the values, move to other GPUs and come back."""

import json
import shlex
import site
import subprocess
import venv

import pytest

from tests.cuda.jobs import config, pins
from tests.project import Project, wait_until
from tests.unit.results import git

JOB = "-- python train.py --config job.yaml"
SETTINGS = {"per_device_train_batch_size": 8, "max_length": 32, "learning_rate": "1.0e-4", "logging_steps": 1}


def colleague(home, clone, env):
    """With a home folder and a virtual environment of their own, which has the same packages."""
    venv.create(home / "venv")
    (packages,) = home.glob("venv/lib/*/site-packages")
    (packages / "same.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    own = {"HOME": str(home), "HF_HOME": str(home / "hub"), "PATH": f"{home}/venv/bin:/usr/bin:/bin"}
    return Project(clone, {**env, **own}, python=home / "venv/bin/python")


def autofit(project, line, expect=0, **env):
    return project.run(f"python -m autofit {line}", expect, **env)


@pytest.mark.emulator_only
def test_a_team_tunes_once_for_each_kind_of_gpu(project_on, cards, tmp_path):
    first = project_on(1, 8)
    first.write("job.yaml", config("null", **SETTINGS))
    first.write(".gitignore", "output\n")
    options = pins(micro_batch=2, allocator="expandable", attention="sdpa", workers=0, fused_optimizer="on")
    autofit(first, f"tune {options} {JOB}")
    for line in ("init -q", "add .", "commit -qm tuned", f"clone -q . {shlex.quote(str(tmp_path / 'clone'))}"):
        git(line, cwd=first.path)

    second = colleague(tmp_path / "home", tmp_path / "clone", first.cards.env)
    (folder,) = second.path.glob("autofit-runs/*")
    tracked = git("ls-files", cwd=folder).split()
    assert [name for name in tracked if not name.startswith(("reads/", "earlier/"))] == [
        *(".gitignore", "config/job.yaml", "report.html", "result.json", "run.sh")
    ]
    assert "reusing" in autofit(second, f"tune --no-tune {options} {JOB}").err
    assert git("status --short", cwd=second.path) == ""
    (folder / "local.sh").unlink()
    second.write("sitecustomize.py", "import os, sys; print(sys.prefix, *sys.argv, flush=True); os._exit(0)")
    assert second.run([folder / "run.sh"], PYTHONPATH=".").out.startswith(str(tmp_path / "home/venv"))
    (second.path / "sitecustomize.py").unlink()

    patch = autofit(second, "show --diff")
    assert "expandable_segments:True" in patch.err
    git("apply", input=patch.out.encode(), cwd=second.path)
    assert "per_device_train_batch_size: 2\n" in second.read("job.yaml")
    second.write("job.yaml", second.read("job.yaml").replace("1.0e-4", "5.0e-5"))
    trained = autofit(second, f"launch --json {JOB}")
    assert (trained.result["knobs"]["micro_batch"], trained.result["global_batch"]) == (2, 8)
    assert "'learning_rate': '5e-05'" in trained.out
    assert not (folder / "trials").exists()

    def files():
        return [(folder / name).read_text() for name in ("result.json", "run.sh", "report.html", "config/job.yaml")]

    before = files()
    other = cards(1, 6).env
    other = {name: value for name, value in other.items() if name.startswith("NOGPU")}
    assert "8.00 GiB → NVIDIA A100-SXM4-80GB 6.00 GiB" in autofit(second, f"tune --no-tune {JOB}", 6, **other).err
    command = ["python", "-m", "autofit", "tune", *JOB.split()]
    with subprocess.Popen(command, cwd=second.path, env={**second.env, **other}) as tuning:
        wait_until((folder / "trials/1/log.txt").exists, 120)
        assert files() == before
    assert (tuning.returncode, files() != before) == (0, True)
    trials = sorted(folder.glob("trials/*"))

    assert "reusing" in autofit(second, f"tune {JOB}").err
    assert files() == before
    assert "reusing" in autofit(second, f"tune {JOB}", **other).err
    assert sorted(folder.glob("trials/*")) == trials
    listed = json.loads(autofit(second, "show autofit-runs --json").out)
    assert [row["hardware"] for row in listed] == [f"1 × A100-SXM4-80GB {size}.00 GiB" for size in (6, 8)]
