"""The judgements of a recovery: which checkpoint, whether it resumes, and who caused the crash."""

import json
import os
import random
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autofit.cli import options
from autofit.core.candidate import Candidate
from autofit.core.errors import UsageError
from autofit.core.facts import DeviceFacts, Facts, TrainerFacts
from autofit.core.recovery import Crash
from autofit.core.result import Result, Status
from autofit.core.trial import Verdict
from autofit.core.units import GiB
from autofit.engines import needs_own_optimizer
from autofit.guards.resumption import Lapse, Saved, check
from autofit.hardware import slurm
from autofit.probe.events import Resumed
from autofit.recovery import cause, checkpoints, scripts
from autofit.recovery.checkpoints import Flaw
from autofit.recovery.record import Record
from autofit.report import recoveries

TRAINER = Facts(trainer=TrainerFacts(save_strategy="steps"))
SPLIT = Candidate(micro_batch=4, accumulation=4)


def write_archive(path, pickled=b"param_groups"):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/data/0", bytes(500))


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "checkpoint-8"
    folder.mkdir()
    header = json.dumps({"w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(64))
    write_archive(folder / "optimizer.pt")
    state = {"global_step": 8, "max_steps": 20, "epoch": 0.5, "train_batch_size": 16}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def test_a_checkpoint_that_is_cut_anywhere_is_not_complete(checkpoint):
    assert checkpoints.read(checkpoint, SPLIT, TRAINER).flaw is None
    dice = random.Random(0)
    for file in checkpoint.iterdir():
        whole = file.read_bytes()
        for length in (0, len(whole) - 1, *dice.sample(range(len(whole)), 30)):
            file.write_bytes(whole[:length])
            assert checkpoints.read(checkpoint, SPLIT, TRAINER).flaw is Flaw.CUT_OFF, (file.name, length)
        file.write_bytes(whole)


def test_one_without_the_optimizer_is_known(checkpoint, tmp_path):
    (checkpoint / "optimizer.pt").unlink()
    assert checkpoints.read(checkpoint, SPLIT, TRAINER).flaw is Flaw.NO_OPTIMIZER
    write_archive(tmp_path / "best.pt", b"weights")
    assert checkpoints.read(tmp_path / "best.pt", SPLIT, Facts()).flaw is Flaw.NO_OPTIMIZER


@pytest.mark.parametrize(("group", "is_own"), [({"lr": 1}, True), ({"lr": 1, "bias_correction": True}, False)])
def test_whose_adam_has_written_a_zero_checkpoint(tmp_path, group, is_own):
    assert not needs_own_optimizer(tmp_path)
    (tmp_path / "global_step5").mkdir()
    file = tmp_path / "global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    torch.save({"base_optimizer_state": {"param_groups": [group]}}, file)
    assert needs_own_optimizer(tmp_path) is is_own
    os.truncate(file, 100)
    assert not needs_own_optimizer(tmp_path)


def test_an_earlier_runs_that_was_half_overwritten_keeps_its_age(checkpoint):
    os.utime(checkpoint / "trainer_state.json", (1000, 1000))
    assert checkpoints.read(checkpoint, SPLIT, TRAINER).written_at == 1000


def test_a_new_split_gets_a_corrected_copy_and_the_checkpoint_stays(checkpoint, tmp_path):
    found = checkpoints.read(checkpoint, SPLIT, TRAINER)
    assert checkpoints.for_micro_batch(found, 16, tmp_path / "home") == checkpoint
    copy = checkpoints.for_micro_batch(found, 4, tmp_path / "home")
    assert checkpoints.read(copy, SPLIT, TRAINER).saved == replace(found.saved, micro_batch=4)
    assert checkpoints.read(checkpoint, SPLIT, TRAINER) == found


@pytest.mark.parametrize(
    ("seen", "pattern"),
    [
        (
            "lightning_logs/version_0/checkpoints/epoch=0-step=67.ckpt",
            "lightning_logs/version_*/checkpoints/epoch=*-step=*.ckpt",
        ),
        ("out/epoch=3-val_loss=0.53.ckpt", "out/epoch=*-val_loss=*.ckpt"),
        ("out/step_10/optimizer.bin", "out/step_*"),
        ("snapshot_100.pt", "snapshot_*.pt"),
        ("runs/seed=1/last.ckpt", "runs/seed=1/last.ckpt"),
        ("lr=0.001,fold=2/model_1/ckpt_seed3.pt", "lr=0.001,fold=2/model_1/ckpt_seed3.pt"),
    ],
)
def test_only_the_numbers_that_count_steps_may_differ(seen, pattern):
    assert checkpoints.patterns_of(Facts(saved_files=(seen,))) == [os.path.abspath(pattern)]


def test_lightnings_versions_are_trusted_only_where_no_other_job_has_made_one(tmp_path):
    paths = [tmp_path / f"version_{number}/last.ckpt" for number in (0, 1, 77)]
    for path in paths:
        path.parent.mkdir()
        path.touch()
    os.utime(paths[0], (1000, 1000))
    assert [checkpoints.is_surely_own(path, 2000, 1, []) for path in paths] == [False, False, False]
    assert [checkpoints.is_surely_own(path, 2000, 2, []) for path in paths] == [False, True, True]
    assert [checkpoints.is_surely_own(path, 2000, 1, ["77"]) for path in paths] == [False, False, True]


# Written at 16 × 1 after 10 updates, on 100 samples: 3 of the second epoch's 7 batches were done.
SAVED = Saved(update=10, last_update=21, epoch=1 + 3 / 7, micro_batch=16)
STATE = {"had_state": True, "has_state": True, "has_opened": True, "optimizer_steps": 10, "schedule_steps": 10}
OF_TRAINER = Resumed(
    **STATE, update=10, last_update=21, micro_batch=4, batch=12, epoch_batches=25, epoch_after=1.64, shuffle_epoch=1
)
OF_LOOP = Resumed(**STATE, counters={"epoch": 1}, batch=12, epoch_batches=25)
OF_SGD = replace(OF_LOOP, optimizer_steps=None)


@pytest.mark.parametrize(
    ("seen", "changes", "lapse"),
    [
        (OF_TRAINER, {}, None),
        (OF_TRAINER, {"update": 0}, Lapse.IGNORED),
        (OF_TRAINER, {"update": 5}, Lapse.STATE),
        (OF_TRAINER, {"micro_batch": 16}, Lapse.STATE),
        (OF_TRAINER, {"last_update": 18}, Lapse.STATE),
        (OF_TRAINER, {"optimizer_steps": None, "had_state": False}, Lapse.STATE),
        (OF_TRAINER, {"schedule_steps": 0}, Lapse.STATE),
        (OF_TRAINER, {"batch": 16}, Lapse.DATA),  # transformers 4.46 takes the epoch for 6 updates
        (OF_TRAINER, {"batch": 0}, Lapse.DATA),
        (OF_TRAINER, {"shuffle_epoch": 0}, Lapse.DATA),
        (OF_LOOP, {}, None),
        (OF_LOOP, {"has_opened": False}, Lapse.IGNORED),
        (OF_LOOP, {"optimizer_steps": 0}, Lapse.STATE),  # Adagrad makes its state before any step
        (OF_LOOP, {"counters": {"epoch": 0}}, Lapse.STATE),
        (OF_LOOP, {"batch": 0}, Lapse.DATA),
        (OF_SGD, {}, None),
        (OF_SGD, {"schedule_steps": 0}, Lapse.STATE),
        (OF_SGD, {"counters": {"epoch": 0}, "batch": 0}, Lapse.STATE),
    ],
)
def test_what_a_resumed_job_must_show(seen, changes, lapse):
    saved = SAVED if seen is OF_TRAINER else Saved()
    assert check(replace(seen, **changes), saved, SPLIT, rate_follows_updates=True).lapse is lapse


def failure(request, free, own, held_now=0, held_before=0, context=1):
    message = (
        f"CUDA out of memory. Tried to allocate {request}.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which "
        f"{free}.00 GiB is free. Including non-PyTorch memory, this process has {own}.00 GiB memory in use. "
        f"Of the allocated memory {own - 2}.00 GiB is allocated by PyTorch, "
        "and 1.00 GiB is reserved by PyTorch but unallocated."
    )
    device = DeviceFacts(device="cuda", world_size=1, context_bytes=context * GiB)
    result = Result(status=Status.VETTED, knobs=dict(SPLIT), facts=Facts(device=device))
    record = Record(name="", result=result, trials=[], fingerprint={}, began_at=0, held_bytes=held_before * GiB)
    return cause.late_failure(Crash(time=0, verdict=Verdict.DEVICE_OOM, message=message), record, held_now * GiB)


def test_a_neighbour_is_the_cause_only_if_it_is_new_and_the_request_would_have_fitted():
    assert failure(4, 1, 79).neighbour_bytes == 0
    assert failure(4, 1, 59).neighbour_bytes == 20 * GiB
    assert failure(4, 1, 59, held_now=20, held_before=20).neighbour_bytes == 0
    assert failure(4, 1, 75, context=5).neighbour_bytes == 0  # its own launcher's
    assert failure(30, 1, 59, held_now=20).neighbour_bytes == 0
    assert (failure(4, 1, 79).lacking_bytes, failure(4, 1, 79).stranded_bytes) == (3 * GiB, GiB)


@pytest.mark.parametrize(
    ("line", "is_ours"),
    [
        (
            "slurmstepd: error: Detected 1 oom_kill event in StepId=41.0. Some of the step tasks have been OOM Killed.",
            True,
        ),
        ("slurmstepd: error: Detected 2 oom-kill event(s) in step 41.0 cgroup.", True),
        ("slurmstepd: error: StepId=41.0 exceeded memory limit (3 > 2), being killed", True),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=41.01.", False),
        ("slurmstepd: error: *** STEP 41.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", False),
    ],
)
def test_slurms_words_for_a_kill_for_memory(line, is_ours):
    assert slurm.tells_of_memory_kill(line, "41.0") is is_ours


@pytest.mark.parametrize(
    ("rows", "ended_at"),
    [
        (["41|FAILED|900", "41.0|OUT_OF_MEMORY|899"], 899),
        (["41.0|CANCELLED|500", "41.0|OUT_OF_MEMORY|899", "41.0|RUNNING|Unknown"], 899),
        (["41.0|OUT_OF_MEMORY|500", "41.0|CANCELLED by 0|899"], None),
        (["41.01|OUT_OF_MEMORY|899"], None),
    ],
)
def test_the_last_start_that_has_ended_counts_in_slurms_accounting(tmp_path, rows, ended_at):
    """The test cluster has no accounting database, so sacct is a stand-in."""
    (tmp_path / "sacct").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    (tmp_path / "sacct").chmod(0o755)
    assert slurm.ended_out_of_memory("41.0", {"PATH": str(tmp_path)}) == ended_at


@pytest.mark.parametrize(
    ("changes", "hours", "warning"),
    [
        ({}, 9, None),
        ({"save_strategy": "no"}, 9, 'save_strategy is "no"'),
        ({"save_strategy": "no"}, 0.1, None),
        ({"save_only_model": True}, 9, "save_only_model"),
        ({"save_steps": 10**6}, 9, "save_steps"),
        ({"save_strategy": "epoch", "num_train_epochs": 1}, 9, "one epoch"),
    ],
)
def test_a_long_job_that_saves_nothing_to_resume_from_is_warned(changes, hours, warning):
    facts = Facts(trainer=replace(TRAINER.trainer, **changes))
    figures = {"projected_training_seconds": hours * 3600, "samples_per_second": 16, "global_batch": 16}
    told = recoveries.nothing_to_resume(Result(status=Status.VETTED, facts=facts, **figures), has_setting=True)
    assert warning in told if warning else told is None


def test_a_checkpoints_name_stays_text_in_the_guard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "it's $(touch run) `touch run`\n-x"
    path.mkdir()
    ran = subprocess.run(["sh", "-c", "\n".join(scripts.refusing(path))], capture_output=True, text=True)
    assert (ran.returncode, path.name in ran.stderr, Path("run").exists()) == (2, True, False)


def test_the_options_reach_the_next_autofit_without_the_file(tmp_path):
    file = tmp_path / "autofit.yaml"
    file.write_bytes(b"\xef\xbb\xbfRecover: 2\r\nallow: [cutoff, Data-Order]\r\nmap:\r\n  Resume: --from\r\n")
    own = {"pin": ["sharding=none,zero2"], "retune": []}
    read = options.read(own, file)
    assert (read.recover, read.resume_place, read.allows_data_order, read.allowed) == (2, "--from", True, ("cutoff",))
    again = {}
    for word in options.as_words(own, file):
        name, _, text = word[2:].partition("=")
        again.setdefault(name, []).append(text)
    assert options.read(again, None) == replace(read, retune=False)
    with pytest.raises(UsageError, match="recover cannot be 'always'"):
        options.read({"recover": ["always"]}, None)
