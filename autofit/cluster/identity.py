"""Which of a job's tasks this autofit is."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from autofit.config.refs import whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.hardware import slurm
from autofit.launchers.rendezvous import Rendezvous
from autofit.store.fingerprint import digest


@dataclass(frozen=True, kw_only=True)
class TaskIdentity:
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
    """srun's word counts before the command's, in which every node may look like the first."""
    seat, count = from_srun(environment), rendezvous.launchers
    if seat.by_srun and (seat.count != count or rendezvous.hosts):
        each = "starts all nodes itself" if rendezvous.hosts else f"is for {count} node{'s' * (count > 1)}"
        raise OutOfScopeError(f"srun started {seat.count} tasks, and the command of each {each}")
    if seat.by_srun or count == 1:
        return TaskIdentity(
            index=seat.index, count=count, job=seat.job, by_srun=seat.by_srun, address=rendezvous.address
        )
    job = digest([rendezvous.address, rendezvous.port, rendezvous.run_id, count])
    if rendezvous.ranks_itself:
        claim = _claim(rendezvous)
        return TaskIdentity(index=0 if claim else None, count=count, job=job, address=rendezvous.address, claim=claim)
    index = whole_number(rendezvous.rank)
    if index is None or index >= count:
        raise UsageError(f"this node's rank is {rendezvous.rank!r}", f"give each node its own, from 0 to {count - 1}.")
    return TaskIdentity(index=index, count=count, job=job, address=rendezvous.address)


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
        for family, kind, _, _, place in socket.getaddrinfo(address.strip("[]"), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as attempt:
                attempt.bind(place)
                return True
    return False
