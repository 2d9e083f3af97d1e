"""`torchrun`, and the modules behind it."""

import re

from autofit.config.refs import whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.launchers import allocation
from autofit.launchers.base import Launcher, NodeSettings, Placement, Rendezvous, Shape

_RENDEZVOUS = ("rdzv_backend", "rdzv_id", "rdzv_endpoint")
NODE_OPTIONS = (
    *("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port"),
    *(*_RENDEZVOUS, "standalone", "local_addr"),
)


def node_count(stated: str) -> int:
    fewest, _, most = stated.partition(":")
    count = whole_number(fewest)
    if not count:
        raise UsageError(f"the number of nodes is {stated!r}", "give a whole number, such as $SLURM_NNODES.")
    if most and whole_number(most) != count:
        raise OutOfScopeError(f"it runs on one or several nodes ({stated}), so its global batch is not fixed")
    return count


class Torchrun(Launcher):
    names = ("torchrun",)
    modules = ("torch.distributed.run", "torch.distributed.launch")
    valueless = (
        *("-h", "--help", "--standalone", "-m", "--module", "--no_python", "--run_path", "--virtual_local_rank"),
        "--use_env",
    )
    launcher_only = ("nproc_per_node", "nnodes", "standalone", "rdzv_endpoint", "rdzv_backend", "rdzv_id")
    node_specific = ("local_addr", "role")

    def _value(self, name: str) -> str | None:
        """Every option has a variable, which the flag beats."""
        return self.options.get(name) or self.environment.get(f"PET_{name.upper()}") or None

    def world_size(self, gpus: int | None) -> int | None:
        stated = self._value("nproc_per_node") or "1"
        per_node = gpus if stated in ("gpu", "auto") else whole_number(stated)
        return per_node * self.rendezvous().launchers if per_node else None

    def rendezvous(self) -> Rendezvous:
        count = node_count(self._value("nnodes") or "1")
        backend = self._value("rdzv_backend") or "static"
        is_static = backend == "static"
        address = port = rank = None
        run_id = self._value("rdzv_id")
        if endpoint := self._value("rdzv_endpoint"):
            match = re.fullmatch(r"(\[.*\]|[^:]*):(\d*)", endpoint)  # an IPv6 host has brackets
            address, port = (match[1], match[2] or None) if match else (endpoint, None)
        elif is_static:
            address = self._value("master_addr")
            port = self._value("master_port")
        if count > 1:
            rank = self._value("node_rank")
            address = address or "127.0.0.1"
            if is_static:
                rank = rank or "0"
                port = port or "29500"
            else:
                run_id = run_id or "none"
                port = port or "29400"
        if backend not in ("static", "c10d"):  # etcd is a server of the site's, and stays where it is
            address = port = None
        return Rendezvous(
            launchers=count, rank=rank, address=address, port=port, run_id=run_id, ranks_itself=not is_static
        )

    def apply(self, placement: Placement) -> None:
        if placement.ranks and self.options.get("--nproc_per_node") in ("gpu", "auto"):
            self.options.set("--nproc_per_node", str(placement.ranks // self.rendezvous().launchers))
        if placement.rendezvous:
            self._join(placement.rendezvous)
        if placement.port and not self.options.find("--standalone"):  # which picks a free port itself
            self._bind(placement.port)

    def _join(self, rendezvous: Rendezvous) -> None:
        self.options.update(node_rank=rendezvous.rank, rdzv_id=rendezvous.run_id)
        if rendezvous.ranks_itself or self._value("rdzv_endpoint"):
            endpoint = ":".join(part for part in (rendezvous.address, rendezvous.port) if part)
            self.options.update(rdzv_endpoint=endpoint or None)
        else:
            self.options.update(master_addr=rendezvous.address, master_port=rendezvous.port)
        if rendezvous.launchers > 1:  # run.sh does not have the variables that they may have come from
            self.options.update(**{name: self._value(name) for name in ("nnodes", "nproc_per_node", "rdzv_backend")})
        if rendezvous.is_for_anywhere:
            self.options.remove(*self.node_specific)

    def _bind(self, port: int) -> None:
        if self.options.find("--rdzv_endpoint") or self.options.get("--rdzv_backend") == "c10d":
            self.options.set("--rdzv_endpoint", f"127.0.0.1:{port}")
        else:
            self.options.set("--master_port", str(port))

    def stated_shape(self) -> Shape:
        most = (self._value("nnodes") or "").rpartition(":")[2]
        per_node = whole_number(self._value("nproc_per_node"))
        return Shape(nodes=whole_number(most) or None, gpus_per_node=per_node or None)

    def node_settings(self, shape: Shape) -> NodeSettings:
        options = ("--nnodes", allocation.NODES, "--nproc_per_node", allocation.GPUS_PER_NODE)
        meeting: tuple[str, ...]
        if any(map(self._value, _RENDEZVOUS)):  # an endpoint beats --master_addr, and may be in a variable or a file
            endpoint = f"{allocation.ADDRESS}:{allocation.PORT}"
            meeting = ("--rdzv_backend", "static", "--rdzv_id", allocation.JOB_ID, "--rdzv_endpoint", endpoint)
        elif shape.nodes == 1:
            meeting = ()
        else:
            meeting = ("--master_addr", allocation.ADDRESS, "--master_port", allocation.PORT)
        variables = {"PET_NODE_RANK": allocation.NODE_RANK} if meeting else {}
        return NodeSettings(replaced=NODE_OPTIONS, options=options + meeting, variables=variables)
