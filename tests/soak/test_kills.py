"""autofit is killed at a random moment, and the same command is run again."""

import json
import random
import signal
import time

from tests.project import QUIET, Project, cpu_environment, wait_until

OPTIONS = "--memory-limit 6MiB --pin micro_batch=2,4 --pin checkpointing=off"
JOB = f"tiny.py {QUIET} --max_steps 2 --use_cpu"
LAUNCHERS = (*["python"] * 7, "torchrun --nproc_per_node 2")


def trial_files(project):
    return {path: path.read_bytes() for path in project.path.glob("result/trials/*/trial.json")}


def wait_for_moment(project, tuning, draw):
    """Drawn by the search's own progress, so that it falls inside the search on a machine of any pace."""
    number = draw.choice([1, 2, 3])
    folder = project.path / f"result/trials/{number}"
    mark, delay = draw.choice(
        [
            (folder, 0.05),  # its files are being written
            (folder, 6.0),
            (folder, 6.0),
            (folder / "trial.json", 0.05),  # between launches, or the result is being written
        ]
    )
    wait_until(lambda: mark.exists() or tuning.poll() is not None, 600, every=0.002)
    assert mark.exists(), "the search ended before the moment that was drawn"
    end = time.monotonic() + draw.uniform(0, delay)
    wait_until(lambda: time.monotonic() > end or trial_count(project) > number, 60, every=0.002)


def trial_count(project):
    return len(list(project.path.glob("result/trials/*")))


def test_the_search_goes_on_after_a_kill(tmp_path, case, record_property):
    draw = random.Random(case)
    project = Project(tmp_path / "my project", cpu_environment())
    line = f"tune {OPTIONS} -- {draw.choice(LAUNCHERS)} {JOB}"
    number = draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    before = project.files()

    tuning = project.start(line)
    wait_for_moment(project, tuning, draw)
    tuning.send_signal(number)
    tuning.communicate()
    assert tuning.returncode in (-number, 128 + number) or (project.path / "result/run.sh").exists()
    project.assert_nothing_left(within=10)
    finished, started = trial_files(project), trial_count(project)
    assert started - len(finished) <= 1
    for path in project.path.glob("result/**/*.json"):
        if path.name != "plan.json":  # a launch's own, and written anew for the next
            json.loads(path.read_bytes())

    ran = project.autofit(line)
    result = ran.result
    assert (result["status"], result["global_batch"]) == ("vetted", 8 * result["world_size"])
    assert result["peak_device_bytes"] <= 6 * 2**20
    assert result == json.loads(project.read("result/result.json"))
    assert finished.items() <= trial_files(project).items()
    requests = [json.dumps(trial["request"]) for trial in project.trials()]
    assert len(set(requests)) == len(requests) == result["launches"]
    assert project.files() == before
    project.assert_nothing_left(within=5)
    if case % 10 == 0:
        assert '"finished": 2' in project.run(["result/run.sh"]).out

    record_property("signal", number.name)
    cut = (
        "after the end" if tuning.returncode == 0 else "in a launch" if started > len(finished) else "between launches"
    )
    record_property("killed", cut)
