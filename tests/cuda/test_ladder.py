"""One job on two cards, under less and less memory. docs/knobs.md has the table."""

import json
import shlex

import pytest

from tests.cuda.jobs import SMALL, config
from tests.project import GiB

pytestmark = [pytest.mark.slow, pytest.mark.emulator_only]
# Triton takes no time on the emulator, so Liger would win every rung by a margin that means nothing.
JOB = "--pin fused_loss=off train.py --config job.yaml"
WIDEST_TIE = 0.1  # by which noise may keep a confirmed winner in place
SHARDED_RUNGS = {
    2.9: lambda knobs: knobs["sharding"] != "none" and knobs["offload"] == "none",
    1.9: lambda knobs: knobs["offload"] != "none",
}


@pytest.fixture
def project(project_on, full_size_model):
    made = project_on(2, 16, speedup=0.25)  # slowed, so that the cards and not this host set the pace
    model = full_size_model("llama-3.2-1b", **SMALL)
    made.write("job.yaml", config(model, bf16="true", max_length=8192, per_device_train_batch_size=2))
    return made


def assert_it_trains_within(project, gib, result, record_property):
    with project.cards.watch() as peaks:
        project.run(["result/run.sh"])
    record_property("rung", (result["knobs"], result["peak_device_bytes"], max(peaks.cards), result["launches"]))
    assert json.loads(project.read("output/trainer_state.json"))["global_step"] == 2
    assert max(peaks.cards) <= gib * GiB


def measured_speeds(project, knobs):
    timed = (outcome for outcome in project.outcomes() if outcome["candidate"] == knobs and outcome["speed"])
    return [outcome["speed"]["samples_per_second"] for outcome in timed]


@pytest.mark.parametrize(("gib", "checkpointing"), [(8, "off"), (4, "on")])
def test_where_ddp_fits_a_sharded_config_must_measure_as_fast(project, record_property, gib, checkpointing):
    """Several engines are close here, and any may win. One that is clearly slower than DDP may not."""
    result = project.autofit(f"tune --memory-limit {gib}GiB {JOB}").result
    assert (result["knobs"]["checkpointing"], result["knobs"]["offload"]) == (checkpointing, "none")
    assert (result["changes_training"], result["global_batch"]) == ([], 4)
    assert_it_trains_within(project, gib, result, record_property)

    # Only now, or the search above would begin from DDP's trials and try nothing else.
    ddp = project.autofit(f"tune --memory-limit {gib}GiB --pin sharding=none {JOB}").result["knobs"]
    assert (ddp["sharding"], ddp["checkpointing"], ddp["offload"]) == ("none", checkpointing, "none")
    assert max(measured_speeds(project, result["knobs"])) >= (1 - WIDEST_TIE) * min(measured_speeds(project, ddp))


@pytest.mark.parametrize("gib", SHARDED_RUNGS)
def test_a_rung_that_only_sharding_reaches(project, record_property, gib):
    result = project.autofit(f"tune --memory-limit {gib}GiB {JOB}").result
    assert SHARDED_RUNGS[gib](result["knobs"]), result["knobs"]
    assert (result["changes_training"], result["global_batch"]) == ([], 4)
    assert_it_trains_within(project, gib, result, record_property)


def test_then_a_proposal_which_is_accepted_without_a_trial(project, record_property):
    refused = project.autofit(f"launch --memory-limit 1.15GiB {JOB}", expect=3)
    (proposal,) = refused.result["proposals"]
    assert proposal["changes_training"] == ["cutoff"]
    assert not (project.path / "output").exists()
    launches = len(project.trials())
    accepted = project.autofit(f"launch --memory-limit 1.15GiB {shlex.join(proposal['accept'])} {JOB}").result
    assert (accepted["knobs"], len(project.trials())) == (proposal["knobs"], launches)
    assert_it_trains_within(project, 1.15, accepted, record_property)


def test_then_nothing_fits_and_it_says_what_would_help(project, record_property):
    ran = project.autofit(f"launch --memory-limit 0.58GiB {JOB}", expect=3)
    record_property("launches", ran.result["launches"])
    assert (ran.result["status"], ran.result["proposals"]) == ("nothing_fits", [])
    assert "hint: LoRA" in ran.err
    assert "hint: more GPUs" in ran.err
