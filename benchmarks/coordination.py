"""What keeping 128 tasks in step adds to a trial. Simulated: the agents are real processes that talk over loopback,
but in place of a launch each plays back the records of 8 ranks, which a small real trial has left."""

from __future__ import annotations

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autofit.cluster import assembly
from autofit.cluster.discovery import LeaderDiscovery
from autofit.cluster.follower import Follower
from autofit.cluster.identity import TaskIdentity
from autofit.cluster.leader import Leader
from autofit.cluster.messages import Leave, Start
from autofit.core.options import Options
from autofit.core.serial import build
from autofit.core.trial import Trial
from autofit.job.job import Job
from autofit.probe import events
from autofit.probe.config import ProbeConfig
from autofit.run.request import LaunchRequest
from autofit.run.runner import POLL_SECONDS, Launch, Runner
from autofit.run.trial import judge
from autofit.run.trial.observe import observe
from autofit.run.trial.records import EventReader
from autofit.store.config_copies import put_on_disk
from autofit.tuning.context import Context

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ["tiny.py", "--use_cpu", "--report_to", "none", "--output_dir", "output", "--max_steps", "2"]
RANKS_PER_NODE, REPEATS, SECONDS = 8, 5, 6.0


class Playback(Launch):
    """Stands in for one node's launch."""

    def __init__(self, task: int, tasks: int) -> None:
        self._first = task * RANKS_PER_NODE
        self._world = tasks * RANKS_PER_NODE
        self._started = time.time()
        self._script = json.loads(Path("records.json").read_text())
        self._reader = EventReader("")

    def poll(self, wait_seconds: float = POLL_SECONDS) -> list[events.Event]:
        time.sleep(wait_seconds)
        records = []
        while self._script and self._script[0]["time"] <= time.time() - self._started:
            record = self._script.pop(0)
            if record["kind"] == events.Device.kind:
                record["world_size"] = self._world
            if record["rank"]:
                ranks = range(self._first, self._first + RANKS_PER_NODE)
                records += [{**record, "rank": rank, "pid": rank + 1, "time": time.time()} for rank in ranks]
            elif self._first == 0:
                records.append({**record, "pid": 1, "time": time.time()})
        return self._reader.events_in(records)

    def close(self) -> None:
        pass


class PlayingFollower(Follower):
    def start(self, order: Start, job: Job) -> Launch:
        self.render(order.recipe, job, order.port)
        return Playback(self._index, job.rendezvous.launchers)


def job_of(task: int, tasks: int) -> Job:
    launcher = ["torchrun", "--nnodes", str(tasks), "--node_rank", str(task), "--nproc_per_node", str(RANKS_PER_NODE)]
    return Job([*launcher, *SCRIPT], {**os.environ, "SLURMD_NODENAME": f"n{task}"}, {})


def meeting(task: int, tasks: int) -> LeaderDiscovery:
    return LeaderDiscovery(
        TaskIdentity(index=task, count=tasks, job="simulated", address="127.0.0.1"), Path("result"), os.environ
    )


def record_a_trial() -> None:
    """Rank 1's records stand for every rank's. What only rank 0 tells is kept as well."""
    Path("tiny.py").write_text((ROOT / "tests/jobs/tiny.py").read_text())
    pins = [f"--pin={pin}" for pin in ("micro_batch=8", "checkpointing=off", "sharding=none")]
    command = [sys.executable, "-m", "autofit", "tune", "--out=real", *pins, "--", "torchrun", "--nproc_per_node=2"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, *SCRIPT], env=os.environ | loopback, check=True, stderr=subprocess.DEVNULL)
    lines = (line for path in Path("real/trials/1/records").iterdir() for line in path.read_text().splitlines())
    records = sorted(map(json.loads, lines), key=lambda record: record["time"])
    everyones = {record["kind"] for record in records if record["rank"]}
    records = [record for record in records if record["rank"] or record["kind"] not in everyones]
    end = max(record["time"] for record in records if record["kind"] == "done")
    start = records[0]["time"]
    scaled = [{**r, "time": (r["time"] - start) / (end - start) * SECONDS} for r in records]
    Path("records.json").write_text(json.dumps(scaled))


def lead(tasks: int) -> list[float]:
    """Seconds from the order to each trial until its verdict."""
    agents = [subprocess.Popen([sys.executable, __file__, str(task), str(tasks)]) for task in range(1, tasks)]
    leader = Leader(meeting(0, tasks).host(lambda _: None) if agents else ())
    context = Context(job_of(0, tasks), Options(out=Path("result")), leader)
    nodes = [dataclasses.replace(node, host_bytes=2**40) for node in context.nodes]
    runner = Runner(leader, lambda _: Playback(0, tasks))
    real = build(Trial, json.loads(Path("real/trials/1/trial.json").read_text()))
    problem, seconds = context.problem(real.facts, real.request.launched), []
    for number in range(1, REPEATS + 1):
        started, folder = time.monotonic(), Path(f"result/trials/{number}").absolute()
        candidate = problem.given.replace(micro_batch=4, accumulation=2)
        rendered = context.job.write(candidate, problem, folder / "config", 29400)
        put_on_disk(rendered)
        config = ProbeConfig(records="", scratch="scratch", scan_cache="", owner_pid=0)
        request = LaunchRequest(job=rendered, port=29400, candidate=candidate, problem=problem, probe=config)
        observation = observe(
            runner, request, nodes, lambda seen: judge.fault(seen, real.request, problem, True) and None
        )
        (outcome,) = judge.judge(number, real.request, observation, problem).outcomes
        assert outcome.speed and len(observation.seen.ranks) == tasks * RANKS_PER_NODE, outcome
        seconds.append(time.monotonic() - started)
    leader.tell(Leave(status=0))
    for member in leader.members:
        member.channel.close()
    assert not any(agent.wait() for agent in agents)
    return seconds


def main() -> None:
    if len(sys.argv) == 3:
        task, tasks = map(int, sys.argv[1:])
        job = job_of(task, tasks)
        channel, index = meeting(task, tasks).join(assembly.hello(job, job.environment))
        sys.exit(PlayingFollower(channel, index, job, Options()).follow())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        record_a_trial()
        print(f"{os.cpu_count()} cores; seconds beyond the launch's own {SECONDS:.0f}")
        for tasks in (1, 16, 128):
            added = [seconds - SECONDS for seconds in lead(tasks)]
            mean, spread = statistics.fmean(added), statistics.stdev(added)
            print(f"{tasks:4} tasks: {mean:.2f} ± {spread:.2f}, at most {max(added):.2f}")


if __name__ == "__main__":
    main()
