"""The Runner with a plain command: no probe and no sandbox, alone and with a follower on loopback."""

import contextlib
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from autofit.cluster import assembly
from autofit.cluster.follower import Follower
from autofit.cluster.leader import Leader
from autofit.cluster.messages import Leave
from autofit.core.options import Options
from autofit.job.job import Job
from autofit.probe.events import Exit
from autofit.run.request import LaunchRequest
from autofit.run.runner import Runner
from tests.project import wait_until
from tests.unit.test_cluster import meeting

# A rank in a session of its own, as torchrun starts it.
LEAVES_A_RANK = """
import os, subprocess, sys, time
rank = subprocess.Popen(["sleep", "99"], start_new_session=True)
open("partial" + sys.argv[1], "w").write(str(rank.pid))
os.rename("partial" + sys.argv[1], sys.argv[1])
while not os.path.exists(sys.argv[1] + ".fails"):
    time.sleep(0.01)
sys.exit(7)
"""
RUNS_A_COMMAND = """
import os, sys
from autofit.cluster.leader import Leader
from autofit.config.editor import RenderedJob
from autofit.run.request import LaunchRequest
from autofit.run.runner import Runner
runner = Runner(Leader())
runner.start(LaunchRequest(job=RenderedJob(command=sys.argv[1:], environment=dict(os.environ))))
while not runner.poll():
    pass
sys.exit(runner.stop().exit_status)
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(LEAVES_A_RANK)


def job_of(name):
    return Job([sys.executable, "train.py", name], os.environ, {})


def rank_of(path):
    wait_until(path.exists, 20)
    return int(path.read_text())


@pytest.mark.parametrize(("end", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_the_command_has_the_callers_streams_and_files_and_gives_its_status(tmp_path, end, status):
    line = f"tee kept; echo probe=$AUTOFIT_PROBE_PLAN >&2; {end}"
    command = [sys.executable, "-c", RUNS_A_COMMAND, "sh", "-c", line]
    done = subprocess.run(command, input="typed", capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (status, "typed", "probe=\n")
    assert (tmp_path / "kept").read_text() == "typed"


def test_a_stop_leaves_no_process_and_no_status(tmp_path):
    runner = Runner(Leader())
    runner.start(LaunchRequest(job=job_of("first").as_given()))
    rank = rank_of(tmp_path / "first")
    assert runner.poll() == []
    assert runner.stop().exit_status is None
    assert not psutil.pid_exists(rank)


def test_no_process_outlives_a_caller_that_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", RUNS_A_COMMAND, sys.executable, "train.py", "first"]) as caller:
        try:
            rank = rank_of(tmp_path / "first")
        finally:
            caller.kill()
    wait_until(lambda: not psutil.pid_exists(rank), 10)


def test_a_followers_failure_is_told_and_all_nodes_stop_together(tmp_path):
    def follow():
        job = job_of("second")
        channel, index = meeting(tmp_path, 1).join(assembly.hello(job, os.environ))
        return Follower(channel, index, job, Options()).follow()

    with ThreadPoolExecutor() as pool:
        following = pool.submit(follow)
        leader = Leader(meeting(tmp_path, 0).host(print))
        runner = Runner(leader)
        try:
            runner.start(LaunchRequest(job=job_of("first").as_given()))
            ranks = [rank_of(tmp_path / name) for name in ("first", "second")]
            (tmp_path / "second.fails").touch()
            news = []
            wait_until(lambda: news.extend(runner.poll()) or news, 20)
            assert [(type(event), event.task, event.status) for event in news] == [(Exit, 1, 7)]
            assert runner.stop().exit_status == 7
            assert not any(map(psutil.pid_exists, ranks))

            (tmp_path / "second.fails").unlink()
            (tmp_path / "second").unlink()
            runner.start(LaunchRequest(job=job_of("first").as_given()))
            rank = rank_of(tmp_path / "second")
            assert runner.stop().exit_status is None
            assert not psutil.pid_exists(rank)
        finally:
            leader.tell(Leave(status=5))
            leader.members[0].channel.close()
        assert following.result() == 5


def test_a_caller_with_more_open_files_than_select_takes_leaves_no_process(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1100):  # as the leader of that many tasks has
            stack.enter_context(open(os.devnull))
        runner = Runner(Leader())
        runner.start(LaunchRequest(job=job_of("first").as_given()))
        rank = rank_of(tmp_path / "first")
        assert runner.poll() == []
        runner.stop()
    assert not psutil.pid_exists(rank)
