"""The kernel itself kills a rank, in a memory cgroup of the test's own."""

import os
import re
from pathlib import Path

import pytest

from tests.project import GiB, wait_until
from tests.recovery.emulated import JOB, TWO_RANKS, assert_finished, pins


@pytest.fixture
def in_3_gib():
    """What to start a command through. The group is inside this process's own, so every outer limit still holds."""
    own = re.search(r"(?m)^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text())
    if not own or not os.access(parent := Path("/sys/fs/cgroup/memory", own[1]), os.W_OK):
        pytest.skip("needs a writable memory cgroup of version 1")
    group = parent / f"autofit-test-{os.getpid()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(3 * GiB))
        (group / "memory.swappiness").write_text("0")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), 30)
        group.rmdir()


@pytest.mark.slow
def test_it_goes_on_after_the_kernel_has_killed_the_second_rank(new_project, in_3_gib):
    project = new_project(gpus=2)
    job = f"{TWO_RANKS} {JOB} --late host --failing_rank 1 --growth_mib 4000"
    with project.start(f"launch --recover 3 {pins('none')} -- {job}", through=in_3_gib) as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors[-6000:]
    (recovery,) = assert_finished(project, 20)
    assert (recovery["verdict"], recovery["checkpoint"]) == ("host_oom", "output/checkpoint-10")
    assert "the kernel killed" in recovery["error"]
