"""A command that would reach the nodes of a hostfile through pdsh: autofit is started on each of them instead.

Inside an allocation srun does that. Outside, it is ssh, which pdsh would have used.
"""

import contextlib
import dataclasses
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping

from autofit.cluster.discovery import WAIT_VARIABLE
from autofit.config.argv import Argv
from autofit.config.setting_roles import is_carried
from autofit.hardware import slurm
from autofit.job.job import Job
from autofit.launchers import hostfile
from autofit.launchers.base import reference
from autofit.run.processes import shell_status
from autofit.secrets.hiding import Secrets
from autofit.store import run_script

_FORWARDED = ("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW", WAIT_VARIABLE)  # but for the last, as DeepSpeed does
_BY_ACCELERATE = ("HF_", "PATH", "LD_LIBRARY_PATH", "WANDB_")
_PER_TASK = re.compile(r"S(LURM|RUN)_(NTASKS_PER_\w+|\w+_PER_TASK|GPU_BIND)")
_GRACE_SECONDS = 15
# Without a terminal, sshd leaves a command running when its client dies. It does close the command's stdin.
_TIED = "exec 3<&0; {} </dev/null 3<&- & job=$!; (cat <&3; kill $job) >/dev/null 2>&1 & wait $job"


def _given_by_deepspeed(environment: Mapping[str, str]) -> dict[str, str]:
    """What its runner adds on every node, and --no_ssh does not."""
    path = os.pathsep.join(filter(None, [".", environment.get("PYTHONPATH")]))
    return {"PYTHONPATH": path} | hostfile.variables(environment)


def _on_each_node(job: Job, own: list[str], address: str | None) -> str:
    """A shell command that takes the node's rank from NODE_RANK."""
    rendezvous = dataclasses.replace(job.rendezvous, rank=reference("NODE_RANK"), address=address)
    words = [sys.executable, "-m", "autofit", *own, "--", *job.as_given(rendezvous=rendezvous).command]
    return " ".join(run_script.quote(word, Secrets([], {})) for word in words)


def by_srun(job: Job, own: list[str]) -> tuple[list[str], dict[str, str]] | None:
    """The command and its environment, if the hosts are nodes of this allocation."""
    hosts = job.rendezvous.hosts
    environment = job.environment
    if not set(hosts) <= set(slurm.node_names(environment)):
        return None
    address = job.rendezvous.address
    if address == hosts[0]:
        address = slurm.address_of(hosts[0], environment)
    line = _on_each_node(job, own, address)
    placement = [f"--nodelist={','.join(hosts)}", f"--ntasks={len(hosts)}", "--distribution=arbitrary"]
    command = ["srun", *placement, "--cpu-bind=none", "--kill-on-bad-exit", "sh", "-c"]
    # The batch script's shares for each task would clash with this step's one task for each node.
    kept = {name: value for name, value in environment.items() if not _PER_TASK.fullmatch(name)}
    return [*command, f"NODE_RANK=$SLURM_PROCID; exec {line}"], kept | _given_by_deepspeed(environment)


def by_ssh(job: Job, own: list[str]) -> int:
    """Gives the status of the first node to fail, which ends the others."""
    line = _on_each_node(job, own, job.rendezvous.address)
    names = [name for name in job.environment if name.startswith(_FORWARDED)]
    if "--deepspeed_multinode_launcher" in line:  # accelerate passes its whole environment on
        names += [name for name in job.environment if name.startswith(_BY_ACCELERATE) or is_carried(name)]
    variables = {name: job.environment[name] for name in names if name.isidentifier()}
    variables |= _given_by_deepspeed(job.environment)
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items())
    ssh = ["ssh", "-o", "BatchMode=yes"]
    if port := Argv(job.command).get("--ssh_port"):
        ssh += ["-p", port]
    with contextlib.ExitStack() as stack:
        clients = []
        for rank, host in enumerate(job.rendezvous.hosts):
            script = f"cd {shlex.quote(os.getcwd())} || exit 2; {exports}NODE_RANK={rank}; {_TIED.format(line)}"
            client = subprocess.Popen([*ssh, "--", host, f"sh -c {shlex.quote(script)}"], stdin=subprocess.PIPE)
            stack.callback(_hang_up, client)
            clients.append(client)
        return shell_status(_first_failure(clients))


def _first_failure(clients: list[subprocess.Popen[bytes]]) -> int:
    """The other clients get a while to end by themselves."""
    while True:
        statuses = [client.poll() for client in clients]
        failed = [status for status in statuses if status]
        if failed or None not in statuses:
            break
        time.sleep(0.2)
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(subprocess.TimeoutExpired):
        for client in clients:
            client.wait(deadline - time.monotonic())
    return failed[0] if failed else 0


def _hang_up(client: subprocess.Popen[bytes]) -> None:
    assert client.stdin
    client.stdin.close()
    try:
        client.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        client.kill()
