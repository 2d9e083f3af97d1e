"""Every trial ends: under the right name, long before the job's own timeout, and with nothing left."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from autofit.hardware.host import HostMemory
from autofit.probe.config import ProbeConfig
from autofit.probe.events import Busy
from autofit.run.sandbox.scratch import FilesInMemory
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.watchdog import Vitals, Watchdog
from tests.project import QUIET, GiB, wait_until

AS_IT_IS = "--pin micro_batch=8 --pin checkpointing=off --pin padding=usual --pin cutoff=64 --pin optimizer=own"
JOB = f"torchrun --nproc_per_node 2 tiny.py {QUIET} --use_cpu --ddp_timeout 180000000"


# The bounds are several times what the watchdog allows, so that a busy machine does not break them.
@pytest.mark.parametrize(
    ("quirk", "verdict", "status", "within"),
    [("hangs", "hang", 4, 90), ("fills_disk", "disk_full", 4, 20), ("is_killed", "crashed", 4, 45)],
)
def test_a_fault_on_one_rank(project, record_property, quirk, verdict, status, within):
    result = project.autofit(f"tune {AS_IT_IS} -- {JOB} --quirk litters,{quirk}", status).result
    assert (result["as_given"]["verdict"], result["launches"]) == (verdict, 1)
    record_property("seconds_to_verdict", project.assert_fault_cleared(within))


def test_a_trial_is_stopped_before_it_exhausts_the_host(project, record_property):
    result = project.autofit(f"tune {AS_IT_IS} -- {JOB} --quirk litters,eats_host", 3, SLURM_MEM_PER_NODE="2000").result
    assert result["as_given"]["verdict"] == "host_oom"
    assert "it was stopped at" in result["as_given"]["reason"]
    record_property("seconds_to_verdict", project.assert_fault_cleared(45))


@pytest.fixture
def cgroup():
    """A memory cgroup inside the one that the tests run in. Gives the file that holds its limit."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    old = [f"memory{path}" for _, controllers, path in lines if "memory" in controllers.split(",")]
    folder = Path("/sys/fs/cgroup", old[0] if old else lines[0][2].lstrip("/"), f"autofit-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("no memory cgroup can be made here")
    try:
        limit = folder / ("memory.limit_in_bytes" if old else "memory.max")
        if not limit.exists():
            pytest.skip("the memory controller is not delegated here")
        for no_swap in (folder / "memory.swappiness", folder / "memory.swap.max"):
            if no_swap.exists():
                no_swap.write_text("0")
        yield limit
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), 10)
        folder.rmdir()


def test_a_rank_that_the_kernel_kills_for_memory(project, cgroup, record_property):
    cgroup.write_text(str(2 * GiB))
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup.with_name("cgroup.procs"))]
    tuning = project.start(f"tune {AS_IT_IS} -- {JOB} --quirk litters,eats_host", through=join)
    log = project.path / "result/trials/1/log.txt"
    wait_until(lambda: log.exists() and "litter:" in log.read_text(), 300)
    tuning.send_signal(signal.SIGSTOP)  # or its watchdog would be there before the kernel
    try:
        wait_until(lambda: "SIGKILL" in log.read_text(), 120)
    finally:
        tuning.send_signal(signal.SIGCONT)
    outcome = json.loads(tuning.communicate()[0])["as_given"]
    assert (outcome["verdict"], outcome["reason"]) == (
        "host_oom",
        "the kernel killed a process for lack of host memory",
    )
    record_property("seconds_to_verdict", project.assert_fault_cleared(120))


@pytest.mark.parametrize(
    ("loading", "verdict"),
    [("while True: open('/dev/zero', 'rb').read(2**20); time.sleep(0.1)", None), ("time.sleep(99)", "hang")],
    ids=["slow", "stuck"],
)
def test_a_slow_load_is_no_hang(tmp_path, loading, verdict):
    (tmp_path / "log").touch()
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {'import time' + chr(10) + loading!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], start_new_session=True) as process:
        try:
            files = FilesInMemory(ProbeConfig(records="", scratch=str(tmp_path / "none"), scan_cache="", owner_pid=0))
            vitals, reading = Vitals(process.pid, tmp_path / "log", HostMemory({}), files), TrialEvents()
            watchdog = Watchdog(loading_seconds=3)
            end, failure = time.monotonic() + (30 if verdict else 7), None
            while time.monotonic() < end and not (failure := watchdog.check(reading)):
                reading.add([Busy()] * vitals.is_working(reading))
                time.sleep(0.1)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert (failure and failure.verdict) == verdict
