"""`torchrun`, and the modules behind it."""

from __future__ import annotations

from autofit.core.errors import OutOfScopeError, UsageError
from autofit.job.draft import Draft
from autofit.job.launchers.base import Launcher
from autofit.job.places import whole_number
from autofit.job.rendezvous import Rendezvous, split_endpoint, text


def _value(draft: Draft, name: str) -> str | None:
    """Every option has a variable, which the flag beats."""
    return text(draft.options.get(name) or draft.environment.get(f"PET_{name.upper()}"))


def node_count(stated: str) -> int:
    fewest, _, most = stated.partition(":")
    count = whole_number(fewest)
    if not count:
        raise UsageError(f"the number of nodes is {stated!r}", "give a whole number, such as $SLURM_NNODES.")
    if most and whole_number(most) != count:
        raise OutOfScopeError(f"it runs on one or several nodes ({stated}), so its global batch is not fixed")
    return count


class Torchrun(Launcher):
    names = (("torchrun",),)
    modules = ("torch.distributed.run", "torch.distributed.launch")
    valueless = (
        *("-h", "--help", "--standalone", "-m", "--module", "--no_python", "--run_path", "--virtual_local_rank"),
        "--use_env",
    )
    telltale = ("nproc_per_node", "nnodes", "standalone", "rdzv_endpoint", "rdzv_backend", "rdzv_id")
    naming_nodes = ("local_addr", "role")

    def world_size(self, draft: Draft, gpus: int | None) -> int | None:
        count = _value(draft, "nproc_per_node") or "1"
        each = gpus if count in ("gpu", "auto") else whole_number(count)
        return each * self.rendezvous(draft).launchers if each else None

    def hold_world_size(self, draft: Draft, ranks: int) -> None:
        if draft.options.get("--nproc_per_node") in ("gpu", "auto"):
            draft.options.set("--nproc_per_node", str(ranks // self.rendezvous(draft).launchers))

    def rendezvous(self, draft: Draft) -> Rendezvous:
        count, backend = node_count(_value(draft, "nnodes") or "1"), _value(draft, "rdzv_backend") or "static"
        rank, endpoint, static = _value(draft, "node_rank"), _value(draft, "rdzv_endpoint"), backend == "static"
        address, port = split_endpoint(endpoint) if endpoint else (None, None)
        if static and not endpoint:
            address, port = _value(draft, "master_addr"), _value(draft, "master_port")
        if count > 1:
            address, port = address or "127.0.0.1", port or ("29500" if static else "29400")
            rank = rank or ("0" if static else None)
        if not static and backend != "c10d":  # etcd is a server of the site's, and stays where it is
            address = port = None
        return Rendezvous(
            launchers=count,
            rank=rank if count > 1 else None,
            address=address,
            port=port,
            run_id=_value(draft, "rdzv_id") or (None if static or count == 1 else "none"),
            ranks_itself=not static,
        )

    def join(self, draft: Draft, rendezvous: Rendezvous) -> None:
        stated = {"node_rank": rendezvous.rank, "rdzv_id": rendezvous.run_id}
        if rendezvous.ranks_itself or _value(draft, "rdzv_endpoint"):
            stated["rdzv_endpoint"] = text(":".join(filter(None, [rendezvous.address, rendezvous.port])))
        else:
            stated |= {"master_addr": rendezvous.address, "master_port": rendezvous.port}
        if rendezvous.launchers > 1:  # run.sh does not have the variables that they may have come from
            stated |= {name: _value(draft, name) for name in ("nnodes", "nproc_per_node", "rdzv_backend")}
        for name, value in stated.items():
            if value is not None:
                draft.options.set(f"--{name}", value)
        for name in self.naming_nodes if rendezvous.is_for_anywhere else ():
            draft.options.remove(name)

    def bind(self, draft: Draft, port: int) -> None:
        if draft.options.find("--standalone"):  # it picks a free port itself
            return
        if draft.options.find("--rdzv_endpoint") or draft.options.get("--rdzv_backend") == "c10d":
            draft.options.set("--rdzv_endpoint", f"127.0.0.1:{port}")
        else:
            draft.options.set("--master_port", str(port))
