"""What is read of a trial from outside, where /proc is unusual or the trial's files are in memory."""

import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from autofit.hardware.host import HostMemory
from autofit.hardware.node import Node
from autofit.probe.config import ProbeConfig
from autofit.probe.events import Beat, Device, HostProjection, Pace, Phase
from autofit.probe.heartbeat import host_bytes
from autofit.run.sandbox.scratch import FilesInMemory
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.watchdog import Vitals, Watchdog
from tests.project import MiB


@pytest.mark.parametrize("statm", ["9 9 0 0 0 0 0", ""], ids=["gVisor", "no memory figures"])
def test_reading_counts_as_work_where_proc_has_other_fields(tmp_path, monkeypatch, statm):
    (tmp_path / "log").touch()
    seen = TrialEvents()
    files = files_in(tmp_path / "scratch")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        seen.add([Device(pid=child.pid, device="cpu", world_size=1)])
        shutil.copy("/proc/stat", tmp_path)
        for pid in (os.getpid(), child.pid):
            (tmp_path / str(pid)).mkdir()
            shutil.copy(f"/proc/{pid}/stat", tmp_path / str(pid))
        counters = f"char: {10 * MiB}\nwchar: 0\nsyscr: 1\nsyscw: 0\nread_bytes: 0\nwrite_bytes: 0\n"
        (tmp_path / f"{child.pid}/io").write_text(counters)
        (tmp_path / f"{child.pid}/statm").write_text(statm)
        monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
        assert Vitals(os.getpid(), tmp_path / "log", HostMemory({}), files).is_working(seen)


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "autofit-123").mkdir()
        yield Path(folder, "autofit-123")


def files_in(scratch):
    return FilesInMemory(ProbeConfig(records="", scratch=str(scratch), scan_cache="", owner_pid=0))


@pytest.mark.parametrize(("own_mib", "is_short"), [(140, False), (195, True)])
def test_files_in_memory_are_not_held_against_the_job(desk, scratch, own_mib, is_short):
    neighbour = scratch.with_name("autofit-123-1")  # the node's other task
    neighbour.mkdir()
    (neighbour / "checkpoint").write_bytes(bytes(55 * MiB))
    os.link(neighbour / "checkpoint", scratch / "link")
    desk.file("proc/self/cgroup", "0::/job")
    desk.file("sys/fs/cgroup/job/memory.max", str(200 * MiB))
    desk.file("sys/fs/cgroup/job/memory.stat", f"anon {own_mib * MiB}\nshmem {55 * MiB}")
    vitals = Vitals(os.getpid(), desk.path / "log", HostMemory({}, desk.path), files_in(scratch))
    assert bool(vitals.short_of_host(TrialEvents())) == is_short
    assert vitals.is_crowded_by_files(TrialEvents())


def test_growing_files_are_stopped_a_look_before_they_reach_the_limit(tmp_path, scratch):
    vitals = Vitals(os.getpid(), tmp_path / "log", HostMemory({"SLURM_MEM_PER_NODE": "50"}), files := files_in(scratch))
    crowded = []
    for piece in range(3):
        (scratch / str(piece)).write_bytes(bytes(14 * MiB))
        files.count(now=True)
        crowded.append(vitals.is_crowded_by_files(TrialEvents()))
    assert crowded == [False, False, True]


def test_a_mapped_file_in_scratch_is_no_part_of_a_ranks_memory_but_other_shared_memory_is(scratch):
    before = host_bytes()
    (scratch / "data.arrow").write_bytes(bytes(64 * MiB))
    with (scratch / "data.arrow").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        pinned = mmap.mmap(-1, 32 * MiB)
        assert not any(data[::4096]) and not any(pinned[::4096])
        assert host_bytes() - before > 90 * MiB
        own = files_in(scratch).without_mapped(os.getpid(), host_bytes())
    assert own - before == pytest.approx(32 * MiB, abs=8 * MiB)


def test_a_ranks_host_memory_is_read_also_where_only_its_sum_is_given(tmp_path):
    (tmp_path / "linux").write_text("VmRSS:\t 90 kB\nRssAnon:\t 30 kB\nRssFile:\t 50 kB\nRssShmem:\t 10 kB\n")
    (tmp_path / "gvisor").write_text("Name:\tpython\nVmSize:\t900 kB\nVmRSS:\t90 kB\n")
    assert [host_bytes(str(tmp_path / name)) for name in ("linux", "gvisor")] == [40 * 1024, 90 * 1024]


@pytest.mark.parametrize(
    ("load_seconds", "news", "bound_seconds"),
    [
        (1, [Phase(phase="first_step")], 120),
        (1, [Phase(phase="save"), Pace(seconds=1, micro_batch=1)], 120),
        (100, [Phase(phase="first_step")], 200),
        (100, [Phase(phase="eval"), Pace(seconds=1, micro_batch=1)], 200),
        (1, [Phase(phase="timing"), Pace(seconds=10, micro_batch=1)], 50),
        (1, [Phase(phase="timing", micro_batch=4), Pace(seconds=10, micro_batch=2)], 100),
    ],
)
def test_the_watchdogs_bound_follows_the_jobs_own_pace(monkeypatch, load_seconds, news, bound_seconds):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    seen, watchdog = TrialEvents(), Watchdog()
    clock[0] += load_seconds
    assert watchdog.check(seen) is None
    seen.add(news)
    for seconds in (0, bound_seconds - 1):
        clock[0] += seconds
        assert watchdog.check(seen) is None
    clock[0] += 2
    assert watchdog.check(seen).verdict == "hang"


@pytest.mark.parametrize(("progress", "ending"), [(3, "behind the others (rank 2)"), (5, "progress for 2 min")])
def test_a_hang_names_the_rank_that_is_behind(monkeypatch, progress, ending):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    seen, watchdog = TrialEvents(), Watchdog()
    seen.add([Phase(phase="first_step")])
    for rank, own in enumerate([0, 5, progress]):
        seen.add([Device(pid=rank, rank=rank, device="cpu", world_size=3)])
        seen.add([Beat(pid=rank, rank=rank, progress=own, host_bytes=0)])
    assert watchdog.check(seen) is None
    clock[0] += 121
    assert watchdog.check(seen).reason.endswith(ending)


@pytest.mark.parametrize(
    ("taken", "projected", "start"),
    [(200, 0, "it was stopped at"), (50, 150, "with the predictions that a whole evaluation keeps, it needs")],
)
def test_projected_host_memory_is_not_reported_as_taken(taken, projected, start):
    seen = TrialEvents(nodes=[Node(name="n", gpus=None, host_bytes=100 * MiB)])
    seen.add([Beat(progress=0, host_bytes=taken * MiB), HostProjection(bytes=projected * MiB)])
    assert Watchdog().check(seen).reason == f"{start} 200 MiB of the job's 100 MiB of host memory"
