"""Each job runs alone, is tuned, and then trains from run.sh."""

import re

import pytest

from tests.outside.cases import CASES
from tests.project import GiB

EXIT_STATUS = {"vetted": 0, "unvetted": 2, "nothing_fits": 3}
# Summing in another order moves these losses by about 1e-6.
LOSS_TOLERANCE = 1e-4


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_script(case, new_workspace, row):
    row.alone = train_alone(case, new_workspace)

    workspace = new_workspace("tuned")
    before = workspace.hashes()
    ran = workspace.tune()
    assert ran.out, ran.err
    row.result = ran.result
    assert workspace.hashes() == before
    workspace.assert_nothing_left(within=5)
    assert (row.result["status"], ran.status) == (case.status, EXIT_STATUS[case.status]), ran.err
    for pattern in case.reason:
        assert re.search(pattern, row.result["reason"])

    if case.status == "vetted":
        assert (case.pins | case.knobs).items() <= row.result["knobs"].items()
        row.tuned = workspace.train("result/run.sh")
        check_same_training(case, row.alone, row.tuned, row.result)
        assert set(case.checked) <= set(row.result["checked"]), row.result["unchecked"]
        check_split(case, row.result, workspace.trials())
        if row.tuned.peak_tensor_bytes is not None:
            assert 0 < row.tuned.peak_tensor_bytes <= case.memory_bytes
    row.passed = True


def train_alone(case, new_workspace):
    """Shows that the job needs more memory than the case gives it, unless it is meant to fit, and trains it."""
    if case.gpus:
        # Lightning kills its first rank when another one ends before it, so the status is not always 1.
        failed = new_workspace("too-small").train(case.command, expect=None)
        assert failed.ran.status != 0
        assert "CUDA out of memory" in failed.ran.err
    alone = new_workspace("alone", gpu_bytes=80 * GiB).train(case.command)
    assert len(alone.losses) == case.updates
    if alone.peak_tensor_bytes is not None:
        assert (alone.peak_tensor_bytes <= case.memory_bytes) == case.fits
    return alone


def check_same_training(case, alone, tuned, result):
    assert len(tuned.losses) == len(alone.losses)
    assert tuned.learning_rates == pytest.approx(alone.learning_rates)
    if case.gpus:  # large tensors hold zeros on the emulator
        return
    if case.losses_differ_because and split_changed(result):
        said = [*result["notes"], *result["costs"], *result["unchecked"].values()]
        assert any(re.search(case.losses_differ_because, line) for line in said), said
        # Other draws move a loss a little. A wrong scale moves it by a factor.
        assert tuned.losses == pytest.approx(alone.losses, rel=0.2)
    else:
        assert tuned.losses == pytest.approx(alone.losses, abs=LOSS_TOLERANCE)


def check_split(case, result, trials):
    if case.split != "either":
        assert split_changed(result) == (case.split == "changes"), result["left_out"]
    # The clock decides whether another split leads the sweep, and so gets checked.
    confirmed = [trial["request"]["candidates"][0] for trial in trials if trial["request"]["purpose"] == "confirm"]
    if case.split_stays_because and any(own["micro_batch"] != result["knobs"]["micro_batch"] for own in confirmed):
        assert re.search(case.split_stays_because, result["left_out"].get("micro_batch", "")), result["left_out"]


def split_changed(result):
    return result["knobs"]["micro_batch"] not in (None, result["as_given"]["candidate"]["micro_batch"])
