"""The self-test's judgements and its report. tests/cuda/test_self_test.py runs it."""

import json
import os
import subprocess
import sys

import pytest

from autofit.cli.main import main
from autofit.selftest import checks
from autofit.selftest.checks import Check, Run, State
from autofit.selftest.leftovers import looking_for_leftovers
from autofit.selftest.project import Project
from autofit.selftest.report import Report
from tests.project import GiB


def run(micro_batch, speed, gib=10, jitter=0.01):
    seconds = [16 / speed * (1 + jitter * sign) for sign in (1, -1) * 8]
    return Run(micro_batch=micro_batch, checkpointing=False, samples=16, seconds=seconds, reserved_bytes=gib * GiB)


@pytest.mark.parametrize(("claimed", "state"), [(102, "passed"), (98, "passed"), (104, "failed"), (90, "failed")])
def test_a_peak_may_be_3_percent_off_either_way(claimed, state):
    assert checks.peak(claimed * GiB, "in the trial", 100 * GiB, checks.TRIAL_PEAK_ERROR).state == state


def test_a_peak_that_nvml_did_not_see_fails():
    assert checks.peak(GiB, "predicted", 0, checks.PLAN_PEAK_ERROR).state == "failed"


@pytest.mark.parametrize(
    ("claimed", "jitter", "state"),
    [(104, 0.01, "passed"), (110, 0.01, "failed"), (91, 0.01, "failed"), (107, 0.08, "passed"), (100, 0.3, "failed")],
)
def test_a_speed_may_be_5_percent_off_beyond_the_noise_unless_that_hides_everything(claimed, jitter, state):
    assert checks.speed(claimed, 0.0, run(4, 100, jitter=jitter)).state == state


def test_the_winner_is_held_against_the_fastest_that_fits():
    grid = [run(1, 80), run(2, 97), run(4, 100, gib=13), run(8, 130, gib=18)]
    states = [checks.winner(run(size, 1), grid, 15 * GiB).state for size in (1, 2, 4, 16)]
    assert states == ["failed", "passed", "passed", "failed"]


def test_the_report_tells_after_each_step_and_passes_only_with_every_check(tmp_path):
    report = Report(tmp_path)
    report.begin("tuning")
    report.add("tuning", Check(State.PASSED, "a | b\nc"))
    page = (tmp_path / "report.md").read_text()
    assert "Unfinished" in page and "was at: tuning" in page
    assert "| A job that does not fit is tuned | passed | a \\| b c |" in page
    report.end()
    assert json.loads((tmp_path / "report.json").read_text())["passed"] is False
    for name in checks.TITLES:
        report.add(name, Check(State.SKIPPED if name == "zero" else State.PASSED))
    report.end()
    assert json.loads((tmp_path / "report.json").read_text())["passed"] is True


def test_a_process_and_a_file_that_are_left_are_found(tmp_path):
    project = Project(tmp_path, os.environ)
    project.logs = tmp_path.parent
    with looking_for_leftovers(project, []) as left:
        project.run("clean", ["true"])
    assert left == []
    with looking_for_leftovers(project, []) as left:
        project.run("littering", ["sh", "-c", "echo >> train.py; touch $TMPDIR/x; setsid sleep 60 & sleep 0.3"])
    assert left == ["the process sleep", "job/train.py", "tmp/x"]


def test_a_folder_with_other_files_is_refused(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    assert main(["doctor", "--self-test", "--out", str(tmp_path)]) == 2
    assert "holds something other than a self-test's report" in capsys.readouterr().err
    assert (tmp_path / "logs").is_dir()


def test_without_a_gpu_it_says_so_and_keeps_the_last_report(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    command = [sys.executable, "-m", "autofit", "doctor", "--self-test", "--out", tmp_path]
    done = subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "report.json").read_text()) == (2, "earlier")
    assert "needs a GPU, and torch finds none\nhint: run it on a GPU node" in done.stderr
