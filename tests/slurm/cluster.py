"""A real SLURM with two nodes, in a network namespace that has only loopback. It needs root."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.project import wait_until

NODES = ("gpu-alpha", "gpu-beta")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY")
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=20
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={home}/prolog
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
MailProg=/bin/true
FirstJobId=4170001
KillWait=20
ReturnToService=2
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port=6821 CPUs=32 RealMemory=300000 Gres=gpu:{gpus}
NodeName={nodes[1]} NodeAddr=127.0.0.1 Port=6822 CPUs=32 RealMemory=300000 Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, home, env):
        self.home, self.env = home, {**env, "SLURM_CONF": str(home / "slurm.conf")}
        self.enter, self.daemons = [], {}

    def start(self, name, *command):
        with (self.home / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen([*self.enter, *command], env=self.env, stdout=log, stderr=log)

    def start_node(self, node):
        self.start(node, "slurmd", "-D", "-N", node)

    def ask(self, *command, check=True, **more):
        done = subprocess.run(
            [*self.enter, *map(str, command)], **{"env": self.env, **more}, capture_output=True, text=True, timeout=60
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def field(self, job, name):
        return re.findall(rf"\b{name}=(\S*)", self.ask("scontrol", "show", "job", job))

    def wait(self, job, seconds=300):
        """Gives its state and exit status, once SLURM has cleaned up after it."""
        wait_until(lambda: all(state in ENDED for state in self.field(job, "JobState")), seconds, every=0.5)
        return self.field(job, "JobState")[0], int(self.field(job, "ExitCode")[0].split(":")[0])

    def requeue(self, job):
        self.ask("scontrol", "requeue", job)
        wait_until(lambda: self.field(job, "JobState") == ["PENDING"], 60, every=0.3)
        self.ask("scontrol", "update", f"JobId={job}", "StartTime=now")

    def stop(self):
        """slurmstepd leaves its parent, and is known by this cluster's namespace."""
        namespace = os.readlink(f"/proc/{self.daemons['network'].pid}/ns/net")
        assert namespace != os.readlink("/proc/self/ns/net")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    process.kill()
        for daemon in self.daemons.values():
            daemon.wait()


@contextlib.contextmanager
def two_nodes(gpus, variables):
    """`variables` has, for each node, what its tasks get in their environment."""
    missing = [name for name in ("slurmctld", "slurmd", "munged", "ip") if not shutil.which(name)]
    assert not missing and os.geteuid() == 0, "run as root, after `apt-get install slurm-wlm munge iproute2`"
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        home = Path(folder)
        home.chmod(0o755)
        (home / "slurm.conf").write_text(CONFIG.format(home=home, nodes=NODES, gpus=gpus))
        for index in range(gpus):
            os.mknod(home / f"gpu{index}", 0o20666, os.stat("/dev/null").st_rdev)
        (home / "gres.conf").write_text("".join(f"Name=gpu File={home}/gpu{index}\n" for index in range(gpus)))
        for node, own in zip(NODES, variables, strict=True):
            (home / f"{node}.env").write_text("".join(f"export {name}={value}\n" for name, value in own.items()))
        (home / "prolog").write_text(f'#!/bin/sh\nexec cat "{home}/$SLURMD_NODENAME.env"\n')
        (home / "prolog").chmod(0o755)
        (home / "munge.key").touch(mode=0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        cluster = Cluster(home, {"PATH": os.environ["PATH"]})
        # Look-ups fail on a machine whose only address is 127.0.0.1.
        network = f"ip link set lo up && ip addr add 127.0.0.2/8 dev lo && touch {home}/up && exec sleep 7200"
        cluster.start("network", "unshare", "--net", "sh", "-c", network)
        wait_until((home / "up").exists, 10)
        try:
            cluster.enter = ["nsenter", f"--net=/proc/{cluster.daemons['network'].pid}/ns/net"]
            files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            cluster.start("munged", "munged", "-Ff", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
            wait_until((home / "munge.socket").exists, 10)
            cluster.start("slurmctld", "slurmctld", "-D", "-i")
            wait_until(lambda: "UP" in cluster.ask("scontrol", "ping", check=False), 30, every=0.2)
            for node in NODES:
                cluster.start_node(node)
            wait_until(lambda: cluster.ask("sinfo", "-hNo", "%t", check=False).split() == ["idle"] * 2, 60, every=0.2)
            yield cluster
        finally:
            cluster.stop()
