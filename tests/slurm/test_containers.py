"""Container scripts on the two nodes, against the stand-in for Apptainer and Pyxis. No real container runs here."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from tests.cuda.jobs import pins
from tests.slurm.test_placements import result_of, trained

OPTIONS = {"apptainer": "--image", "pyxis": "--container-image"}
# In autofit's place, it tells what a task finds in the container.
LOOKS = f"""#!{sys.executable}
import glob, json, os, sys
from autofit.hardware import slurm
files = glob.glob(os.environ["STAND_IN_HIDES"] + "/**/*.txt", recursive=True)
for folder in (os.environ["HF_HOME"], os.environ["TRITON_CACHE_DIR"], "../runs", "../results"):
    open(f"{{folder}}/from-{{os.environ['NODE_RANK']}}", "w").close()
seen = [sorted(os.path.relpath(path) for path in files), slurm.remaining_seconds(os.environ), os.environ["ACTIVE"]]
json.dump(seen, open("seen-" + os.environ["NODE_RANK"], "w"))
"""


def with_stand_ins(project, image_path):
    """The host then has no autofit on its PATH, and the image has."""
    top = project.path.parent
    for name in ("apptainer", "srun"):
        stand_in = Path(__file__).with_name("stand_in.py")
        project.write(f"../host/{name}", f'#!/bin/sh\nexec "{sys.executable}" -IS "{stand_in}" {name} "$@"\n')
        (top / "host" / name).chmod(0o755)
    project.write("image", image_path)
    project.env |= {"PATH": f"{top}/host:{os.defpath}", "STAND_IN_HIDES": str(top), "HF_HOME": f"{top}/caches/hf"}


def test_a_task_sees_the_folders_that_the_job_names_and_no_others_and_knows_its_time(on_cluster):
    project = on_cluster()
    top = project.path.parent
    with_stand_ins(project, f"{project.path}/bin:{os.defpath}")
    project.env["TRITON_CACHE_DIR"] = f"{top}/triton"
    project.write("bin/autofit", LOOKS)
    (project.path / "bin/autofit").chmod(0o755)
    project.write("venv/bin/activate", "export ACTIVE=yes")
    for name in ("my models/a", "corpus", "extra", "private"):
        project.write(f"../{name}/it.txt", "")
    (project.path / "data").symlink_to("../corpus")
    project.write("job.yaml", f"model_name_or_path: {top}/my models/a\noutput_dir: ../runs/a\n")
    visible = ["../corpus/it.txt", "../extra/it.txt", "../my models/a/it.txt", "data/it.txt"]
    for option in OPTIONS.values():
        line = f"-N2 -G2 -t 30 {option} image --bind ../extra --activate venv --out ../results/a -- lmf train job.yaml"
        started = time.time()
        project.finish(project.from_template(line))
        for rank in range(2):
            files, seconds, active = json.loads(project.read(f"seen-{rank}"))
            assert (files, active) == (visible, "yes")
            assert 1800 - (time.time() - started) - 2 < seconds <= 1800
            for folder in ("caches/hf", "triton", "runs", "results"):
                (top / folder / f"from-{rank}").unlink()
            (project.path / f"seen-{rank}").unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "launcher"),
    [
        ("pyxis", ""),
        ("apptainer", "-- deepspeed --num_gpus 8"),
        ("apptainer", "-- env A=1 python"),
        ("pyxis", "--template tune_then_train"),
    ],
)
def test_a_job_is_tuned_and_trained_in_a_container_and_run_sh_enters_it_too(on_cluster, runtime, launcher):
    project = on_cluster()
    with_stand_ins(project, f"{Path(sys.executable).parent}:{os.defpath}")
    project.write("../code/wide.py", project.read("wide.py") + "\nassert not os.path.exists('../host')\n")
    options = f"-N2 --gres=gpu:1 {OPTIONS[runtime]} image {project.own(pins(micro_batch=2))}"
    job = project.from_template(f"{options} {launcher} ../code/wide.py --output_dir ../runs/a")
    output = project.finish(job)
    if "tune_then_train" in launcher:
        assert "reusing the stored result" in project.finish(str(int(job) + 1))
    else:
        assert "15% of the" in output
    assert result_of(project)["nodes"] == 2
    assert trained(project, "../runs/a")["split"] == [2, 2]

    for path in project.path.parent.glob("runs/a/rank-*.json"):
        path.unlink()
    project.finish(project.submit("result/run.sh"))
    assert trained(project, "../runs/a")["split"] == [2, 2]
