"""Scripts that crash, ignore their settings, or learn otherwise at another split."""

import socket

from tests.project import QUIET

JOB = f"-- python tiny.py {QUIET} --max_steps 2 --per_device_train_batch_size"


def test_a_job_that_crashes_as_given_shows_its_own_error(project):
    ran = project.autofit(f"launch tiny.py {QUIET} --quirk crashes", expect=4)
    assert (ran.result["status"], ran.result["launches"]) == ("job_failed", 1)
    assert "KeyError: \"no column named 'text'\"" in ran.result["reason"]
    assert 'tiny.py", line' in ran.err
    assert "CalledProcessError" not in ran.err


def test_a_crash_rules_out_only_its_candidate(project):
    pins = "--pin micro_batch=2,4 --pin checkpointing=off --memory-limit 7MiB"
    result = project.autofit(f"tune {pins} {JOB} 16 --quirk crashes_at_2").result
    assert result["knobs"]["micro_batch"] == 4
    assert {o["candidate"]["micro_batch"] for o in project.outcomes() if o["verdict"] == "crashed"} == {2}


def test_a_setting_that_the_script_ignores_is_never_a_result(project):
    ran = project.autofit(f"tune --memory-limit 6MiB {JOB} 8 --quirk ignores_micro_batch,ignores_checkpointing", 3)
    assert "but 8 was in force" in ran.result["left_out"]["micro_batch"]
    assert "but off was in force" in ran.result["left_out"]["checkpointing=on"]
    assert all(o["candidate"]["cutoff"] < 64 for o in project.outcomes() if o["verdict"] == "fits")
    (proposal,) = ran.result["proposals"]
    assert (proposal["knobs"]["micro_batch"], proposal["knobs"]["checkpointing"]) == (8, "off")

    launches = len(project.trials())
    accept = " ".join(proposal["accept"])
    assert f"add {accept}" in ran.err
    quirks = "--quirk ignores_micro_batch,ignores_checkpointing"
    accepted = project.autofit(f"launch --memory-limit 6MiB {accept} {JOB} 8 {quirks}")
    assert '"finished": 2' in accepted.out
    assert accepted.result["changes_training"] == proposal["changes_training"]
    assert len(project.trials()) == launches


def test_a_script_that_checks_its_global_batch_is_tuned_without_shortened_updates(project):
    pins = "--pin micro_batch=1,2 --pin checkpointing=off"
    result = project.autofit(f"tune {pins} {JOB} 16 --quirk checks_global_batch").result
    assert result["knobs"]["micro_batch"] * result["knobs"]["accumulation"] == 16


def test_a_loss_that_depends_on_the_split_keeps_its_split(project):
    result = project.autofit(f"tune --memory-limit 6MiB {JOB} 8 --quirk in_batch_loss").result
    assert (result["knobs"]["micro_batch"], result["knobs"]["checkpointing"]) == (8, "on")
    assert result["changes_training"] == []


def test_a_job_that_fits_but_fails_from_any_copy_of_its_config_still_runs(project):
    project.write("job.yaml", "per_device_train_batch_size: 8\ngradient_accumulation_steps: 1\n")
    first = "import sys\nassert sys.argv.pop() == 'job.yaml', 'use the config in the repository'\n"
    project.write("picky.py", first + project.read("tiny.py"))
    ran = project.autofit(f"launch -- python picky.py {QUIET} --max_steps 2 --use_cpu true job.yaml")
    assert ran.result["status"] == "unvetted"
    assert ran.result["launches"] <= 5
    assert '"finished": 2' in ran.out


def test_a_port_in_use_is_tried_once_more_and_is_not_the_jobs_failure(project):
    project.write("serve.py", "import socket, sys\nsocket.create_server(('127.0.0.1', int(sys.argv[1])))")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = project.autofit(f"tune -- python serve.py {taken.getsockname()[1]}", expect=2)
    assert ran.err.count("trial 1: the job as given") == 2
    assert ran.result["reason"].startswith("two launches in a row failed for a cause outside the config")
    assert "Address already in use" in ran.result["reason"]
