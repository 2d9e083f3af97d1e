"""What the tasks tell the leader when they join, and whether they make one job."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from autofit.cluster import identity
from autofit.cluster.leader import Leader
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.hardware.node import Node
from autofit.job.job import Job
from autofit.secrets.hiding import Secrets
from autofit.store.fingerprint import digest

_OF_THE_NODE = ("machine_rank", "node_rank", "local_addr", "main_process_ip", "master_addr", "rdzv_endpoint")


def hello(job: Job | Exception, environment: Mapping[str, str]) -> dict[str, Any]:
    """`job` is the error, if it could not be read here."""
    node = dataclasses.asdict(Node.here(environment))
    if not isinstance(job, Job):
        hide = Secrets([], environment).hide
        return {"node": node, "error": hide(str(job)), "hint": hide(getattr(job, "hint", ""))}
    rendezvous = job.rendezvous
    alike = [(s.name, s.value) for s in job.settings() if s.name not in _OF_THE_NODE and s.name != "config_file"]
    return {
        "node": node,
        "rank": rendezvous.rank,
        "local_rank": rendezvous.local_rank,
        "is_main": bool(rendezvous.address and identity.is_here(rendezvous.address)),
        "knobs": job.stated(),
        "settings": digest(job.secrets.hide_within(alike)),  # a weak password can be found from its hash
        "packages": job.packages,
    }


def check(job: Job, team: Leader) -> Iterator[str]:
    """Gives warnings, and refuses what could only hang."""
    if not team.members:
        return
    own = hello(job, job.environment)
    for member in team.members:
        if "error" in member.hello:
            raise UsageError(f"{member}: {member.hello['error']}", member.hello["hint"])
        if knob := next((k for k, value in own["knobs"].items() if member.hello["knobs"].get(k) != value), None):
            raise OutOfScopeError(f"{member} has another {knob} than the first, and autofit gives all the same")
    everyone = [own, *(member.hello for member in team.members)]
    ranks = [task["rank"] for task in everyone]
    if not job.rendezvous.ranks_itself and len(set(ranks)) < len(ranks):
        raise UsageError(
            f"several nodes have the rank {max(ranks, key=ranks.count)}, so they would wait for each other for ever",
            "let each task's shell put in its own, as in srun bash -c 'autofit launch --machine_rank $SLURM_NODEID …'.",
        )
    if job.rendezvous.address and not any(task["is_main"] for task in everyone):
        yield f"the main address {job.rendezvous.address} is none of these nodes'; give the first node's."
    if other := next((member for member in team.members if member.hello["packages"] != own["packages"]), None):
        yield f"{other} has other library versions than the first; use one environment on all nodes."
    if other := next((member for member in team.members if member.hello["settings"] != own["settings"]), None):
        yield f"{other} has other settings than the first; each keeps its own, but run.sh will have only the first's."
