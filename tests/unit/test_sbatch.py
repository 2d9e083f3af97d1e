"""`autofit sbatch`. The templates are submitted in tests/slurm."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autofit.cli.main import main
from autofit.cluster import templates

ECHO = f"#!{sys.executable} -IS\nimport json, sys; print(json.dumps(sys.argv[1:]))\n"


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("a '\"\\$`;*#!é\r\n\t{}()", max_size=8), min_size=1, max_size=4))
def test_a_users_text_reaches_the_job_as_it_was_typed(desk, words):
    desk.file("bin/autofit", ECHO)
    (desk.path / "bin/autofit").chmod(0o755)
    script = templates.fill("one_node", {"job-name": "a $(b) #c"}, {}, [f"--out={words[0]}"], ["t.py", *words])
    assert '#SBATCH --job-name="a $(b) #c"\n' in script and "\r" not in script
    path = {"PATH": f"{desk.path}/bin:{os.defpath}", "LC_ALL": "C.UTF-8"}
    ran = subprocess.run(["bash", "-c", script], env=path, capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout) == ["launch", "--recover", "3", f"--out={words[0]}", "t.py", *words]


def test_options_of_both_kinds_may_be_mixed(desk, capfd):
    line = "sbatch --nodes 4 --allow cutoff --gpus-per-node=a100:8 --config_file a.yaml --account lab t.py --time 3"
    assert main(line.split()) == 0
    lines = capfd.readouterr().out.splitlines()
    wanted = ["#SBATCH --nodes=4", "#SBATCH --gres=gpu:a100:8", "#SBATCH --account=lab", "#SBATCH --time=08:00:00"]
    assert {*wanted, "options=(--allow=cutoff)", "set -- --config_file a.yaml t.py --time 3"} <= set(lines)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--job-name", "a\nrm -r b"], "line breaks"),
        (["--gres", "gpu:2", "t.py"], "give the others to sbatch"),
        (["--template", "torchrun", "--config_file", "a.yaml", "t.py"], "no launcher's option"),
        (["--nodes", "two"], "a whole number"),
        (["--time", "8h"], "08:00:00"),
        (["--template", "torchrn"], "did you mean torchrun?"),
        (["--template", "one_node", "--nodes", "2"], "is for one node"),
        (["--image", "a.sif"], "no use for --image"),
        (["--pin", "shardng=zero3", "t.py"], "did you mean sharding?"),
        (["--nodes", "2", "--", "torchrun", "t.py"], "has its launcher already"),
    ],
)
def test_refusals(desk, capfd, words, told):
    assert main(["sbatch", *words]) == 2
    out, err = capfd.readouterr()
    assert not out and told in err
