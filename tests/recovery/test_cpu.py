"""On the CPU the values are real, so a recovered training can be held against one that was never interrupted."""

import contextlib
import json
import signal

import pytest
import safetensors.torch
import torch

from tests.project import wait_until
from tests.recovery.project import FLAGS

# 16 is the job's own size, and 4 the only leaner one.
TWO_SIZES = "--recover 3 --memory-limit 24MiB --pin micro_batch=16,4 --pin checkpointing=off"
TRAINER = f"python late.py {FLAGS} --per_device_train_batch_size 16 --max_steps 20 --save_steps 4"
GROWS = "--late growth --growth_mib 22"
slow = pytest.mark.slow


def start_at_16(project, job, options=TWO_SIZES, expect=0):
    ran = project.launch(job, options, expect)
    assert project.result()["recoveries"][0]["before"]["micro_batch"] == 16
    return ran


def assert_same_training(project, alone, weights):
    load = safetensors.torch.load_file if weights.endswith("safetensors") else torch.load
    torch.testing.assert_close(load(project.path / weights), load(alone.path / weights), atol=2e-5, rtol=0)
    assert project.updates() == alone.updates()


def alone(new_project, command):
    project = new_project(limited=False)
    project.run(command)
    return project


def test_it_ends_with_the_same_weights_and_later_jobs_start_leaner(new_project):
    project = new_project()
    ran = start_at_16(project, f"{TRAINER} {GROWS}")
    assert_same_training(project, alone(new_project, TRAINER), "output/model.safetensors")
    (recovery,) = project.result()["recoveries"]
    assert (recovery["checkpoint"], recovery["update"]) == ("output/checkpoint-16", 16)
    assert (recovery["after"]["micro_batch"], recovery["restarted"], recovery["lost_updates"]) == (4, True, 3)
    assert json.loads(project.read("output/checkpoint-16/trainer_state.json"))["train_batch_size"] == 16
    for text in (ran.err, project.autofit("show result").out, project.read("result/report.html")):
        assert "micro_batch 16 → 4" in text and "3 updates" in text and recovery["time"] in text

    later = project.autofit(f"tune {TWO_SIZES} -- {TRAINER} {GROWS} --output_dir other")
    assert "reusing" in later.err and later.result["knobs"]["micro_batch"] == 4


@slow
def test_the_failure_also_counts_in_a_new_search_until_a_retune(new_project):
    project = new_project()
    start_at_16(project, f"{TRAINER} {GROWS}")
    job = f"{TRAINER} {GROWS} --output_dir other"
    searched = project.autofit(f"tune {TWO_SIZES} --headroom 6 -- {job}").result
    assert searched["knobs"]["micro_batch"] == 4 and "--retune forgets" in searched["notes"][-1]
    assert "--retune forgets" not in str(project.autofit(f"tune {TWO_SIZES} --retune -- {job}").result["notes"])


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_long_sample_late_in_a_stream(new_project, ranks):
    launcher = "python" if ranks == 1 else "torchrun --standalone --nproc-per-node 2"
    job = f"{TRAINER.replace('python', launcher)} --late sample --factor 5 --max_steps {140 // ranks} --save_steps 25"
    project = new_project()
    start_at_16(project, job)
    assert_same_training(project, alone(new_project, job), "output/model.safetensors")
    assert [number for update in project.updates() for number in update] == list(range(140 * 16))


@slow
def test_a_script_that_finds_its_checkpoint_by_itself(new_project):
    project = new_project()
    start_at_16(project, f"{TRAINER} {GROWS} --quirk resumes_by_itself")
    assert_same_training(project, alone(new_project, TRAINER), "output/model.safetensors")


@slow
def test_a_checkpoint_that_was_cut_off_is_passed_over(new_project):
    project = new_project()
    ran = project.launch(f"{TRAINER} --late save", TWO_SIZES)
    assert "passing over output/checkpoint-12: it was cut off" in ran.err
    assert project.result()["recoveries"][0]["checkpoint"] == "output/checkpoint-8"
    assert_same_training(project, alone(new_project, TRAINER), "output/model.safetensors")


UNSAFE = [
    pytest.param("--quirk ignores_resume", "starts again from the first update", id="ignores resume"),
    pytest.param("--save_only_model", "has no optimizer state", id="no optimizer", marks=slow),
    pytest.param("--ignore_data_skip", "--allow data_order", id="other data", marks=slow),
]


@pytest.mark.parametrize(("flags", "reason"), UNSAFE)
def test_where_it_cannot_resume_nothing_writes_over_the_checkpoints(new_project, flags, reason):
    project = new_project()
    job = f"{TRAINER} {GROWS} --rows 112 {flags}"
    assert reason in start_at_16(project, job, expect=1).err
    assert len({line.split(",")[0] for line in project.read("samples-0.jsonl").splitlines()}) == 1  # one start
    before = project.hashes()
    assert project.path / "output/checkpoint-16/model.safetensors" in before
    assert "would start from the first update" in project.run(["result/run.sh"], expect=2).err
    assert reason in project.launch(job, TWO_SIZES, expect=1).err
    assert project.hashes() == before
    (recovery,) = project.result()["recoveries"]
    assert recovery["lost_updates"] == (19 if "optimizer" in reason else 3)

    (project.path / "output").rename(project.path / "kept")
    project.run(["result/run.sh"])
    assert json.loads(project.read("output/trainer_state.json"))["train_batch_size"] == 4


@slow
def test_another_place_in_the_data_can_be_allowed(new_project):
    project = new_project()
    start_at_16(project, f"{TRAINER} {GROWS} --ignore_data_skip", f"{TWO_SIZES} --allow data_order")
    assert "as allowed" in project.result()["recoveries"][0]["unchecked"][0]


@slow
@pytest.mark.parametrize("submission", ["run.sh", "launch"])
def test_with_no_restart_left_the_next_submission_goes_on(new_project, submission):
    project = new_project()
    options = TWO_SIZES.replace("--recover 3", "--recover 0")
    assert "--recover allows 0 restarts" in start_at_16(project, f"{TRAINER} {GROWS}", options, expect=1).err
    before = project.hashes("output/checkpoint-4")
    if submission == "launch":
        project.launch(f"{TRAINER} {GROWS}", options)
    else:
        project.run(["result/run.sh"])
    assert project.hashes("output/checkpoint-4") == before
    assert_same_training(project, alone(new_project, TRAINER), "output/model.safetensors")


@slow
def test_without_a_checkpoint_it_starts_anew_but_not_over_older_output(new_project):
    job = f"{TRAINER} {GROWS} --save_strategy no"
    project = new_project()
    start_at_16(project, job)
    assert_same_training(project, alone(new_project, TRAINER), "output/model.safetensors")

    project = new_project()
    project.write("output/model.safetensors", "an earlier run's")
    assert "output that was there before" in start_at_16(project, job, expect=1).err
    assert project.read("output/model.safetensors") == "an earlier run's"


@slow
def test_an_earlier_runs_later_checkpoint_is_not_taken(new_project):
    project = new_project()
    project.run(f"{TRAINER} --max_steps 40 --save_steps 40 --seed 7 --per_device_train_batch_size 16")
    project.launch(f"{TRAINER} {GROWS}", "--recover 3 --memory-limit 24MiB --pin checkpointing=off")
    assert project.result()["recoveries"][0]["checkpoint"] == "output/checkpoint-16"


@slow
def test_an_error_is_not_retried(new_project):
    project = new_project()
    ran = project.launch(f"{TRAINER} --late error", TWO_SIZES, expect=1)
    assert "KeyError" in ran.err[-500:]
    assert project.result()["recoveries"] == []


@contextlib.contextmanager
def paused(project, job, status=1):
    """The block runs while the training stands still, shortly before its crash."""
    project.write("pause", "")
    with project.start(f"launch {TWO_SIZES} -- {job}") as process:
        wait_until(lambda: (project.path / "paused-0").exists() or process.poll() is not None, 300)
        yield process
        (project.path / "pause").unlink(missing_ok=True)
        project.errors = process.communicate()[1]
    assert process.returncode == status, project.errors[-4000:]


@slow
def test_after_15_minutes_without_a_checkpoint_it_does_not_start_anew(new_project):
    project = new_project()
    with paused(project, f"{TRAINER} {GROWS} --save_strategy no"):
        (path,) = project.path.glob("result/trainings/*/record.json")
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"launched_at": record["launched_at"] - 15 * 60}))
    assert "a new start would repeat 15 min" in project.errors
    assert project.result()["knobs"]["micro_batch"] == 4


@slow
def test_a_job_that_was_edited_neither_resumes_nor_starts_over_its_checkpoints(new_project):
    project = new_project()
    job = f"{TRAINER} {GROWS}"
    with paused(project, job):
        project.write("late.py", project.read("late.py").replace("set_seed(0)", "set_seed(1)"))
    assert "Changed since it began: the contents of late.py" in project.errors
    before = project.hashes()
    for edited in (job, f"{job} --run_name tuesday"):
        assert "name it in the job's own setting" in project.launch(edited, TWO_SIZES, expect=2).err
    assert project.hashes() == before


@slow
def test_a_recovery_that_is_interrupted_loses_nothing_and_goes_on_later(new_project):
    project = new_project()
    job = f"{TRAINER} {GROWS}"
    with paused(project, job, status=128 + signal.SIGUSR1) as process:
        trials = len(project.trials())
        (project.path / "pause").unlink()
        wait_until((project.path / f"result/trials/{trials + 1}/log.txt").exists, 120)
        process.send_signal(signal.SIGUSR1)
    project.run(["result/run.sh"], expect=2)
    project.launch(job, TWO_SIZES)
    assert_same_training(project, alone(new_project, TRAINER), "output/model.safetensors")


LOOP = "python late_loop.py"
MAPPED = f"{TWO_SIZES} --map resume=--start_from"


@slow
def test_a_plain_loop_resumes_through_its_mapped_flag(new_project):
    project = new_project()
    start_at_16(project, f"{LOOP} --growth_mib 16", MAPPED)
    assert project.result()["recoveries"][0]["update"] == 80
    assert_same_training(project, alone(new_project, LOOP), "final.pt")


FORGETS = {
    "optimizer": "the optimizer starts without its state",
    "schedule": "schedule starts again",
    "epoch": "its loop counts from the start again",
    "unmapped": "--map resume=PLACE",
}


@slow
@pytest.mark.parametrize("quirk", FORGETS)
def test_a_loop_that_forgets_something_is_not_restarted(new_project, quirk):
    project = new_project()
    ran = start_at_16(
        project, f"{LOOP} --growth_mib 16 --quirk {quirk}", TWO_SIZES if quirk == "unmapped" else MAPPED, 1
    )
    assert FORGETS[quirk] in ran.err
    assert torch.load(project.path / "state.pt")["epoch"] == 19


@slow
def test_lightning(new_project):
    project = new_project()
    start_at_16(project, "python late_lightning.py fit --model.growth_mib 16")
    assert project.result()["recoveries"][0]["update"] == 80
    assert_same_training(project, alone(new_project, "python late_lightning.py fit"), "final.pt")
