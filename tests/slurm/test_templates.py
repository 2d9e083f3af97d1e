"""What can be checked of the templates without submitting them."""

import subprocess

import pytest

from autofit.cluster import templates

NAMES = ["accelerate", "apptainer", "deepspeed", "one_node", "torchrun", "tune_then_train"]


@pytest.mark.parametrize("name", NAMES)
def test_shellcheck_has_nothing_to_say_of_a_template_or_of_what_is_made_from_it(name):
    for job in ([], ["train.py", "--config", "my config.yaml"]):
        script = templates.fill(name, {"time": "60"}, {}, ["--allow=cutoff"], job)
        checked = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout
