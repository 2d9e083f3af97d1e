"""What can be checked of the templates without submitting them."""

import shlex
import subprocess

import pytest

from autofit.cli.main import main
from autofit.cluster import templates
from tests.unit.test_batch_commands import TEXTS

NAMES = ["accelerate", "apptainer", "deepspeed", "one_node", "pyxis", "torchrun", "tune_then_train"]


@pytest.mark.parametrize("name", NAMES)
def test_shellcheck_has_nothing_to_say_of_a_template_or_of_what_is_made_from_it(name):
    for job in ([], ["train.py", "--config", "my config.yaml"]):
        script = templates.fill(name, {"time": "60"}, {}, ["--allow=cutoff"], job)
        checked = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    "place",
    ["-N1", "-N2 --exclusive", "-N2 --image a.sif --bind /data", "--template tune_then_train --container-image r#a:1"],
)
@pytest.mark.parametrize(
    "command",
    [
        f"t.py {shlex.join(TEXTS)}",
        "--module-load cuda --source site.sh --conda a --activate /opt/venv -- deepspeed t.py",
        "-- srun --label python t.py",
        "-- axolotl train x.yaml",
        "-- bash -c 'cd $HOME && torchrun t.py'",
    ],
)
def test_shellcheck_has_nothing_to_say_of_a_script_for_any_command_and_container(capfd, place, command):
    assert main(["sbatch", *shlex.split(f"{place} {command}")]) == 0
    checked = subprocess.run(["shellcheck", "-"], input=capfd.readouterr().out, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
