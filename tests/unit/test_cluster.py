"""The tasks' meeting and their messages, on loopback."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from autofit.cluster import identity
from autofit.cluster.channel import Channel
from autofit.cluster.discovery import LeaderDiscovery
from autofit.cluster.leader import Leader
from autofit.cluster.messages import Error, Hello, News, Ready
from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.errors import NodeError, OutOfScopeError, UsageError
from autofit.core.facts import DeviceFacts, Facts, ModelFacts
from autofit.core.problem import Problem
from autofit.hardware.node import Node, free_port
from autofit.launchers.base import Rendezvous
from autofit.probe import events
from autofit.probe.config import ProbeConfig
from autofit.run.request import LaunchRequest
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.records import to_record
from tests.project import GiB, wait_until

HELLO = Hello(node=Node(name="second", gpus=None, host_bytes=GiB))


def meeting(folder, index, count=2, wait="20s"):
    place = identity.TaskIdentity(index=index, count=count, job="job", address="127.0.0.1")
    return LeaderDiscovery(place, folder, {"AUTOFIT_JOIN_TIMEOUT": wait})


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def pair(tmp_path, pool):
    """The leader, and the follower's end of the channel."""
    joining = pool.submit(meeting(tmp_path, 1).join, HELLO)
    leader = Leader(meeting(tmp_path, 0).host(print), silence_seconds=0.3)
    return leader, joining.result()[0]


def test_callers_without_the_key_neither_join_nor_hold_the_job_up(tmp_path, pool):
    (tmp_path / ".meeting-job").write_text(json.dumps({"addresses": ["127.0.0.1"], "port": free_port(), "key": "00"}))
    hosting = pool.submit(meeting(tmp_path, 0).host, print)
    wait_until(lambda: len((tmp_path / ".meeting-job").read_text()) > 100, 5)
    assert os.stat(tmp_path / ".meeting-job").st_mode & 0o077 == 0
    place = ("127.0.0.1", json.loads((tmp_path / ".meeting-job").read_text())["port"])
    with socket.create_connection(place), socket.create_connection(place) as babbler:
        babbler.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        other_job = Channel(socket.create_connection(place), b"another job's key", leads=False)
        other_job.send(Hello(index=1, node=HELLO.node, settings="other"))
        assert other_job.receive() is None
        assert not hosting.done()
        meeting(tmp_path, 1).join(Hello(node=HELLO.node, settings="ours"))
        assert [member.hello.settings for member in hosting.result(5)] == ["ours"]
    assert not list(tmp_path.iterdir())


def test_a_message_that_is_sent_again_ends_the_line(pair):
    leader, channel = pair
    channel.send(News(events=[], sent_at=time.time()))
    channel._sent -= 1
    channel.send(News(events=[], sent_at=time.time()))
    with pytest.raises(NodeError, match="task 1 on second is gone"):
        leader.wait()


def test_a_task_that_falls_silent_is_given_up(pair):
    leader, _ = pair
    leader.kill()
    with pytest.raises(NodeError, match="task 1 on second has not answered"):
        leader.wait()


def test_a_follower_gets_the_recipe_whole_and_its_error_stops_the_leader(pair):
    leader, channel = pair
    model = ModelFacts(parameters=9, trainable=9, layer_classes=("Block",))
    problem = Problem(given=Candidate(), facts=Facts(model=model, device=DeviceFacts(device="cpu", world_size=2)))
    probe = ProbeConfig(records="records", scratch="scratch", scan_cache="", owner_pid=1)
    job = RenderedJob(command=["true"], environment={})
    leader.start(LaunchRequest(job=job, port=5, candidate=Candidate(micro_batch=4), problem=problem, probe=probe))
    order = channel.receive()
    assert (order.port, order.probe, order.recipe.problem, order.recipe.candidate.micro_batch) == (5, probe, problem, 4)
    channel.send(Error(message="no room", hint="make some."))
    with pytest.raises(UsageError, match="task 1 on second: no room"):
        leader.wait()


def test_events_come_in_the_leaders_time_whatever_the_nodes_clock(pair):
    leader, channel = pair
    channel.send(News(events=[to_record(events.OutOfMemory(time=997.0))], sent_at=1000.0))
    channel.send(Ready())
    (event,) = leader.wait()
    assert (event.task, event.time) == (1, pytest.approx(time.time() - 3, abs=1))


def test_followers_without_a_rank_are_numbered_and_a_rank_given_twice_is_refused(tmp_path, pool):
    joining = [pool.submit(meeting(tmp_path, None, 3).join, HELLO) for _ in range(2)]
    assert len(meeting(tmp_path, 0, 3).host(print)) == 2
    assert sorted(joined.result()[1] for joined in joining) == [1, 2]
    for _ in range(2):
        pool.submit(meeting(tmp_path, 1, 3, wait="1s").join, HELLO)
    with pytest.raises(UsageError, match="two nodes have the rank 1"):
        meeting(tmp_path, 0, 3).host(print)


def test_sruns_word_on_who_leads_counts_before_the_commands():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    assert identity.take(Rendezvous(launchers=2, rank="0", ranks_itself=True), step).index == 1
    with pytest.raises(OutOfScopeError, match="srun started 2 tasks, and the command of each is for 1 node"):
        identity.take(Rendezvous(), step)
    del step["SLURM_STEP_ID"]  # the batch shell
    assert identity.take(Rendezvous(launchers=4, rank="3"), step).index == 3
    with pytest.raises(UsageError, match="rank is '4'"):
        identity.take(Rendezvous(launchers=4, rank="4"), step)


def test_without_ranks_the_node_that_takes_the_endpoint_leads():
    rendezvous = Rendezvous(launchers=2, address="127.0.0.1", port=str(free_port()), ranks_itself=True)
    first, second = identity.take(rendezvous, {}), identity.take(rendezvous, {})
    first.claim.close()
    assert (first.index, second.index, first.job) == (0, None, second.job)


def test_host_memory_is_summed_by_node_and_held_against_that_nodes_limit():
    large, small = Node(name="large", gpus=None, host_bytes=100), Node(name="small", gpus=None, host_bytes=10)
    seen = TrialEvents(nodes=[large, small, small])
    seen.add(events.Beat(task=task, progress=0, host_bytes=size) for task, size in enumerate([60, 4, 3]))
    assert seen.fullest_host() == (1, 7)


def test_a_slow_nodes_news_does_not_turn_the_phase_back():
    seen = TrialEvents()
    steps = [(0, 0), (0, 1), (1, 0)]
    seen.add(events.Phase(task=task, phase="worst_step", setting=at) for task, at in steps)
    assert seen.current.setting == 1
