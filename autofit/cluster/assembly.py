"""What the tasks tell the leader when they join, and whether they make one job."""

from collections.abc import Iterator, Mapping

from autofit.cluster import identity
from autofit.cluster.leader import Leader
from autofit.cluster.messages import Error, Hello
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.hardware.node import Node
from autofit.job.job import Job
from autofit.secrets.hiding import Secrets
from autofit.store.fingerprint import digest

_OF_THE_NODE = ("machine_rank", "node_rank", "local_addr", "main_process_ip", "master_addr", "rdzv_endpoint")


def hello(job: Job | UsageError, environment: Mapping[str, str]) -> Hello:
    """`job` is the error, if it could not be read here."""
    if isinstance(job, UsageError):
        hide = Secrets([], environment).hide
        return Hello(node=Node.here(environment), error=Error(message=hide(str(job)), hint=hide(job.hint)))
    rendezvous = job.rendezvous
    shared = [(one.name, one.value) for one in job.settings if one.name not in (*_OF_THE_NODE, "config_file")]
    return Hello(
        node=Node.here(environment),
        rank=rendezvous.rank,
        local_rank=rendezvous.local_rank,
        is_main=bool(rendezvous.address and identity.is_here(rendezvous.address)),
        knobs=job.stated(),
        settings=digest(job.secrets.hide_within(shared)),  # a weak password can be found from its hash
        packages=job.packages,
    )


def check(job: Job, leader: Leader) -> Iterator[str]:
    """Gives warnings, and refuses what could only hang."""
    if not leader.members:
        return
    own = hello(job, job.environment)
    for member in leader.members:
        if error := member.hello.error:
            raise UsageError(f"{member}: {error.message}", error.hint)
        for knob, value in own.knobs.items():
            if member.hello.knobs.get(knob) != value:
                raise OutOfScopeError(f"{member} has another {knob} than the first, and autofit gives all the same")
    everyone = [own, *(member.hello for member in leader.members)]
    ranks = [task.rank for task in everyone]
    if not job.rendezvous.ranks_itself and len(set(ranks)) < len(ranks):
        raise UsageError(
            f"several nodes have the rank {max(ranks, key=ranks.count)}, so they would wait for each other for ever",
            "let each task's shell put in its own, as in srun bash -c 'autofit launch --machine_rank $SLURM_NODEID …'.",
        )
    if job.rendezvous.address and not any(task.is_main for task in everyone):
        yield f"the main address {job.rendezvous.address} is none of these nodes'; give the first node's."
    if others := [member for member in leader.members if member.hello.packages != own.packages]:
        yield f"{others[0]} has other library versions than the first; use one environment on all nodes."
    if others := [member for member in leader.members if member.hello.settings != own.settings]:
        other = others[0]
        yield f"{other} has other settings than the first; each keeps its own, but run.sh will have only the first's."
