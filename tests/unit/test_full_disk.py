"""A result folder on a small tmpfs of its own."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.unit.results import CONFIG, JOB, store

IN_MOUNTS = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
SHOWS_CONFIG = "import sys; print(open(sys.argv[sys.argv.index('--config') + 1]).read())"
FILL = "cat /dev/zero > disk/filler 2>/dev/null"


@pytest.fixture(autouse=True)
def job(desk):
    if subprocess.run([*IN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", desk.path]).returncode:
        pytest.skip("this kernel lets no user mount a tmpfs")
    desk.file("t.py", SHOWS_CONFIG)
    desk.file("x.yaml", CONFIG)
    desk.file("tmp/made", "")
    desk.env |= {"TMPDIR": str(desk.path / "tmp"), "HOME": str(desk.path / "tmp")}
    store(desk, options={"out": Path("disk/result")})
    os.rename("disk", "stored")
    os.mkdir("disk")


def on_disk(desk, prepare, *commands):
    """Each command runs autofit. The folder's files afterwards are in after/."""
    own = [f"{shlex.quote(sys.executable)} -m autofit {line} --out disk/result" for line in commands]
    job = JOB.replace("python", shlex.quote(sys.executable))
    steps = ["mount -t tmpfs -o size=4m,nr_inodes=99 tmpfs disk", "cp -a stored/result disk", prepare]
    steps += [*(f"{line} -- {job}" for line in own), "status=$?", "cp -a disk/result after", "exit $status"]
    env = {**desk.env, "PATH": "/usr/bin:/bin"}
    return subprocess.run([*IN_MOUNTS, "sh", "-c", "; ".join(steps)], env=env, capture_output=True, text=True)


def assert_nothing_is_lost():
    for name in ("result.json", "run.sh", "report.html", "config/x.yaml"):
        assert Path("after", name).read_text() == Path("stored/result", name).read_text()


@pytest.mark.parametrize(
    ("prepare", "launch", "rate"),
    [
        (FILL, "launch", "1e-4"),
        (FILL, "launch", "5e-5"),
        (FILL, "launch --recover 1", "5e-5"),
        ("rm disk/result/.lock; for n in $(seq 99); do touch disk/$n; done 2>/dev/null", "launch", "5e-5"),
        ("mount -o remount,ro disk", "launch", "5e-5"),
    ],
    ids=["full", "edited", "recover", "no inodes", "read-only"],
)
def test_a_valid_result_trains(desk, prepare, launch, rate):
    desk.file("x.yaml", CONFIG.replace("1e-4", rate))
    ran = on_disk(desk, prepare, launch)
    assert ran.returncode == 0, ran.stderr
    assert f"learning_rate: {rate}" in ran.stdout
    assert "per_device_train_batch_size: 2" in ran.stdout
    assert ("warning: cannot write" in ran.stderr) is (rate != "1e-4")
    assert_nothing_is_lost()


@pytest.mark.parametrize(
    ("prepare", "command", "told"),
    [
        ("true", "launch --retune", "disk/result has room for less than 8.00 MiB: No space left on device"),
        (FILL, "tune", "No space left on device: {}/disk/result/config"),
    ],
)
def test_what_needs_room_is_refused_before_any_trial(desk, prepare, command, told):
    desk.file("x.yaml", CONFIG.replace("1e-4", "5e-5"))
    ran = on_disk(desk, prepare, command)
    assert (ran.returncode, ran.stderr.splitlines()[0]) == (2, f"autofit: error: {told.format(desk.path)}")
    assert not os.path.exists("after/trials")
    assert_nothing_is_lost()


MEETING = """
import os, threading
from pathlib import Path
from autofit.cluster import assembly
from autofit.cluster.discovery import LeaderDiscovery
from autofit.cluster.identity import TaskIdentity
from autofit.core.errors import UsageError

def task(index):
    identity = TaskIdentity(index=index, count=2, job="job", address="127.0.0.1", by_srun=False)
    return LeaderDiscovery(identity, Path("disk/result"), {**os.environ, "AUTOFIT_JOIN_TIMEOUT": "30s"})

threading.Thread(target=task(1).join, args=[assembly.hello(UsageError("", ""), os.environ)]).start()
print(len(task(0).host(print)))
"""


def test_nodes_find_each_other_through_the_home_folder(desk):
    desk.file("meet.py", MEETING)
    script = f"mount -t tmpfs -o size=1m tmpfs disk; {FILL}; {shlex.quote(sys.executable)} meet.py"
    assert subprocess.check_output([*IN_MOUNTS, "sh", "-c", script], env={**desk.env, "PATH": os.defpath}) == b"1\n"
    assert os.listdir("tmp") == ["made"]
