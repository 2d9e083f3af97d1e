"""Which of a job's tasks this autofit is."""

import contextlib
import dataclasses
import socket
from collections.abc import Mapping

from autofit.config.refs import whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.hardware import slurm
from autofit.launchers.base import Rendezvous
from autofit.store.fingerprint import digest


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskIdentity:
    """A task's number among those of its job, and how the job is known."""

    index: int | None = 0  # None: a follower, whose number the leader gives
    count: int = 1
    job: str = ""  # a name that all its tasks arrive at, and no other job's
    by_srun: bool = False
    address: str | None = None  # of the job's main node, if it is known
    claim: socket.socket | None = None  # the job's own port, if this task won the lead by taking it


def from_srun(environment: Mapping[str, str]) -> TaskIdentity:
    count = slurm.step_tasks(environment)
    return TaskIdentity(index=slurm.task(environment), count=count, job=slurm.step_name(environment), by_srun=count > 1)


def take(rendezvous: Rendezvous, environment: Mapping[str, str]) -> TaskIdentity:
    """Prefers srun's task index to the command's node rank, by which every node may look like the first."""
    task = dataclasses.replace(from_srun(environment), address=rendezvous.address)
    count = rendezvous.launchers
    if task.by_srun and (task.count != count or rendezvous.hosts):
        nodes = "1 node" if count == 1 else f"{count} nodes"
        each = "starts all nodes itself" if rendezvous.hosts else f"is for {nodes}"
        raise OutOfScopeError(f"srun started {task.count} tasks, and the command of each {each}")
    if task.by_srun or count == 1:
        return dataclasses.replace(task, count=count)
    job = digest([rendezvous.address, rendezvous.port, rendezvous.run_id, count])
    if rendezvous.ranks_itself:
        claim = _claim(rendezvous)
        return dataclasses.replace(task, index=0 if claim else None, count=count, job=job, claim=claim)
    index = whole_number(rendezvous.rank)
    if index is None or index >= count:
        raise UsageError(f"this node's rank is {rendezvous.rank!r}", f"give each node its own, from 0 to {count - 1}.")
    return dataclasses.replace(task, index=index, count=count, job=job)


def _claim(rendezvous: Rendezvous) -> socket.socket | None:
    """As torch's c10d rendezvous picks its host: whoever can listen at the endpoint."""
    if not (rendezvous.address and whole_number(rendezvous.port)):
        raise OutOfScopeError("nothing in its command or environment says which node is the first")
    with contextlib.suppress(OSError, OverflowError):
        host = rendezvous.address.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(str(rendezvous.port))), family=family)
    return None


def is_here(address: str) -> bool:
    """Whether the address is one of this machine's."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, endpoint in socket.getaddrinfo(address.strip("[]"), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as attempt:
                attempt.bind(endpoint)
                return True
    return False
