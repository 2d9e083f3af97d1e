"""The five jobs of examples/reference: out of memory as given, and trained to the end under autofit."""

import shlex

import pytest

from tests.emulator.models import write_model
from tests.frameworks.jobs import saved_weights

pytestmark = pytest.mark.slow
# Environment, and GiB on each of two cards.
JOBS = {
    "a_mixtral_qlora": ("llamafactory", 1.5),
    "b_long_context": ("trl", 1.3),
    "c_vision": ("trl", 1.15),
    "d_packed_zero3": ("llamafactory", 3),
    "e_dpo": ("axolotl", 2.6),
}


def rescue(project, record_property, **env):
    failed = project.run("sh job.sh", expect=1, **env)
    assert "out of memory" in failed.err + failed.out

    def launch(*options):
        # Triton computes nothing on the emulator and takes no time there, so Liger's figures would mean nothing.
        command = project.command(f"launch --pin fused_loss=off {shlex.join(options)} --")
        return project.run(["sh", "job.sh", *command], None, **env)

    ran = launch()
    if ran.status == 3 and ran.result["proposals"]:
        ran = launch(*ran.result["proposals"][0]["accept"])
    assert ran.status == 0, ran.err[-6000:]
    result, given = ran.result, ran.result["as_given"]["candidate"]
    assert (result["status"], result["as_given"]["verdict"]) == ("vetted", "device_oom")
    assert saved_weights(project)
    changed = {knob: value for knob, value in result["knobs"].items() if value != given[knob]}
    record_property("answer", (changed, result["peak_device_bytes"], result["launches"], result["costs"]))


@pytest.mark.parametrize("name", JOBS)
def test_the_small_job(project_in, record_property, name):
    rescue(project_in(*JOBS[name], example=name), record_property)


# On the reports' 80 and 48 GiB, both fit with today's libraries.
@pytest.mark.parametrize(("name", "gib", "tokens"), [("b_long_context", 68, 8192), ("e_dpo", 32, 16384)])
def test_the_job_at_its_true_size(project_in, record_property, name, gib, tokens):
    project = project_in(JOBS[name][0], gib, example=name, inputs=f"mistral --small --longest {tokens} --records 10")
    (project.path / "model/model.safetensors").unlink()
    write_model("mistral-7b", project.path / "model")
    rescue(project, record_property, TOKENS=str(tokens))
