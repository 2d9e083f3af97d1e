"""The split changes only where the loop is seen to train alike under both."""

import pytest

JOB = "--memory-limit 4MiB -- python habits.py"


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        (
            "counts_batches --max_steps 480",
            "after 15 updates under 1 × 32, and after 120 under the job's own (habits.py:",
        ),
        pytest.param(
            "scales_lr",
            "the base learning rate follows the split: 0.00025 under the job's own, and 3.125e-05 under",
            marks=pytest.mark.slow,  # the next test and test_reuse.py see the same objection
        ),
        ("warms_up_in_batches", "the learning rate of update 1 is 0.0004 under 1 × 32, and 5e-05 under the job's own"),
        (
            "in_batch,bf16",
            "the gradient depends on the split (1 × 32 against 8 × 4): on the same samples, the loss was 0",
        ),
    ],
    ids=["stop", "scaled rate", "warm-up", "in-batch negatives"],
)
def test_a_loop_that_trains_otherwise_under_another_split_keeps_its_own(project, habit, cause):
    limit = "1.7MiB" if "bf16" in habit else "2.7MiB"  # for micro-batch 1 alone
    ran = project.autofit(f"tune --memory-limit {limit} -- python habits.py --habit {habit}", expect=3)
    assert cause in ran.result["reason"]
    assert "to free it" in ran.result["left_out"]["micro_batch"]
    assert "--allow micro_batch" in ran.err
    assert not (project.path / "result/run.sh").exists()


def test_a_split_that_is_asked_for_has_its_cost_stated(project):
    result = project.autofit(f"tune --pin micro_batch=2 {JOB} --habit scales_lr").result
    assert result["changes_training"] == ["micro_batch"]
    assert "0.00025 under the job's own, and 6.25e-05 under 2 × 16" in result["costs"][0]


@pytest.mark.slow
def test_a_loss_with_statistics_of_the_batch_differs_between_two_large_batches_too(project):
    """Two batches that were made of whole rounds of the same samples would have the same statistics."""
    job = "python habits.py --habit batch_statistics --batch_size 64 --grad_accum 1 --tokens 32"
    result = project.autofit(f"tune --pin micro_batch=32 -- {job}").result
    assert "the gradient depends on the split (32 × 2 against 64 × 1)" in result["costs"][0]


@pytest.mark.parametrize("habit", ["noise", "fixed_length"])
def test_a_loop_that_trains_alike_gets_the_split_that_fits(project, habit):
    """The model has no config, so its activations can only be guessed."""
    result = project.autofit(f"tune {JOB} --habit {habit} --max_steps 12").result
    assert result["as_given"]["verdict"] == "over_limit"
    assert result["knobs"]["micro_batch"] <= 2
    assert ("gradients" in result["checked"], result["changes_training"]) == (True, [])
    assert "updates: 12 at" in project.run(["result/run.sh"]).out


def test_a_loop_that_ends_during_a_trial_is_not_taken_for_a_crash(project):
    ran = project.autofit("launch -- python habits.py --habit ends_early")
    assert (ran.result["status"], ran.result["launches"]) == ("unvetted", 1)
    assert ran.result["reason"].startswith("its loop ended before the measurements did")
    assert "updates: 4 at 8 x 4" in ran.out
