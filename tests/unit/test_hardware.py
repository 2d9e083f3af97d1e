import time

import pytest

from autofit.hardware import gpus
from autofit.hardware.host import HostMemory
from autofit.tuning.budget import Budget

MiB = 2**20
CARDS = [gpus.Gpu(f"GPU-{letter * 8}", "A100", 1, 0) for letter in "abc"]


@pytest.mark.parametrize(
    ("listed", "letters"), [("2,0", "ca"), ("GPU-bb, 2", "bc"), ("", ""), ("-1", ""), ("1,7,0", "b"), ("0,0", "a")]
)
def test_visible_devices(listed, letters):
    assert "".join(card.uuid[-1] for card in gpus.select(CARDS, listed)) == letters


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat", "events"),
    [
        ("0::/job/step", "job", "memory.max", "anon", "memory.events"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss", "memory.oom_control"),
    ],
)
def test_the_limit_of_a_cgroup_above_this_one_applies(desk, line, folder, limit, stat, events):
    desk.file("proc/self/cgroup", line)
    desk.file(f"sys/fs/cgroup/{folder}/step/{limit}", "max")
    desk.file(f"sys/fs/cgroup/{folder}/{limit}", str(512 * MiB))
    desk.file(f"sys/fs/cgroup/{folder}/memory.stat", f"{stat} {100 * MiB}\nfile {400 * MiB}")
    desk.file(f"sys/fs/cgroup/{folder}/{events}", "oom_kill 3")
    host = HostMemory({}, desk.path)
    assert (host.limit_bytes, host.available_bytes(), host.oom_kills()) == (512 * MiB, 412 * MiB, 3)
    assert HostMemory({"SLURM_MEM_PER_CPU": "64", "SLURM_CPUS_ON_NODE": "4"}, desk.path).limit_bytes == 256 * MiB


def test_the_default_budget_is_a_share_of_the_allocation_and_only_the_users_own_is_firm():
    allocation = {"SLURM_JOB_ID": "1", "SLURM_JOB_END_TIME": str(int(time.time()) + 10_000)}
    assert Budget(None, allocation).seconds == pytest.approx(1500, abs=10)
    assert Budget(None, allocation).deadline is None
    assert Budget(60, allocation).deadline == pytest.approx(time.time() + 60, abs=10)
    assert Budget(None, {}).seconds is None
