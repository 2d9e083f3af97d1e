"""Each guard catches a real launch. The job is measured once, and each test adds the one launch that goes wrong."""

import shutil

import pytest

from tests.project import JOBS, Project, cpu_environment

AS_GIVEN = {"micro_batch": 24, "checkpointing": "off", "cutoff": 32}


def tune(project, expect, **knobs):
    pins = " ".join(f"--pin {knob}={value}" for knob, value in (AS_GIVEN | knobs).items())
    return project.autofit(f"tune --memory-limit 32MiB {pins} -- python shifty.py", expect).result


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("measured") / "project", cpu_environment())
    shutil.copy(JOBS / "shifty.py", project.path)
    project.result = tune(project, 0)
    return project


@pytest.fixture
def copy(measured, tmp_path):
    """A refusal rules out more than its own config, so each test has the trials to itself."""
    shutil.copytree(measured.path, tmp_path / "project", symlinks=True)
    return Project(tmp_path / "project", cpu_environment())


def test_what_the_guards_compare_is_read_from_the_running_loop(measured):
    training = measured.result["facts"]["training"]
    assert (training["master_bits"], training["compute_dtype"]) == (32, "float32")
    assert (training["clipping"], training["learning_rate"]) == (0.5, 1e-3)
    optimizer = {"rule": "adamw", "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01}
    assert optimizer.items() <= training["optimizer"].items()


def test_a_save_that_lacks_weights_under_the_jobs_own_engine_is_not_listed_as_checked(measured):
    assert "save" not in measured.result["checked"]
    assert measured.result["unchecked"]["save"] == "the saved model lacks 64 weights, as with the job's own settings"


@pytest.mark.parametrize(
    ("knobs", "verdict", "reason"),
    [
        ({"micro_batch": 12}, "trains_differently", "the master weights have 16 bits; the job's own have 32"),
        ({"micro_batch": 8}, "trains_differently", "it computes in bfloat16, which the job does not"),
        ({"cutoff": 8}, "trains_differently", "the optimizer became sgd; the job's own is adamw"),
        ({"micro_batch": 6}, "not_applied", "accumulation was set to 4, but 1 was in force"),
        ({"cutoff": 16}, "not_applied", "cutoff was set to 16, but a sample of 32 tokens came through"),
    ],
    ids=["master weights", "compute precision", "optimizer", "accumulation", "cutoff"],
)
def test_a_launch_that_is_not_the_jobs_training_is_never_a_result(copy, knobs, verdict, reason):
    vetted = copy.read("result/run.sh")
    result = tune(copy, 3, **knobs)
    assert (result["status"], result["knobs"]) == ("nothing_fits", None)
    assert copy.outcomes()[-1]["verdict"] == verdict
    assert copy.outcomes()[-1]["reason"].startswith(reason)
    assert list(copy.path.glob("result/**/run.sh")) == [copy.path / "result/run.sh"]
    assert copy.read("result/run.sh") == vetted


def test_checkpointing_that_changes_the_gradient_is_never_a_result(copy):
    result = tune(copy, 3, checkpointing="on")
    assert copy.outcomes()[-1]["verdict"] == "fits"  # the launch itself shows no fault
    assert "the gradient norm was" in result["left_out"]["checkpointing=on"]


def test_a_loss_that_adds_up_over_micro_batches_is_the_cost_of_a_split_that_was_asked_for(copy):
    result = tune(copy, 0, micro_batch=4)
    assert result["changes_training"] == ["micro_batch"]
    assert "as it adds up over the micro-batches" in result["costs"][0]


def test_gradients_from_other_weights_are_not_listed_as_checked(copy):
    result = tune(copy, 0, micro_batch=3)
    assert "gradients" not in result["checked"]
    assert result["unchecked"]["gradients"].endswith("each launch began from other weights")


def test_a_config_whose_steps_fit_and_whose_save_does_not_is_over_the_limit(copy):
    tune(copy, 3, micro_batch=2)
    outcome = copy.outcomes()[-1]
    assert (outcome["verdict"], outcome["phase"]) == ("over_limit", "save")
    assert outcome["memory"]["device_bytes"] == pytest.approx(2**26, rel=0.01)
