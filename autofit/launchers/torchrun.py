"""`torchrun`, and the modules behind it."""

from __future__ import annotations

from autofit.config.editor import JobEditor
from autofit.config.refs import whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.launchers.base import Launcher
from autofit.launchers.rendezvous import Rendezvous, split_endpoint, text


def _value(editor: JobEditor, name: str) -> str | None:
    """Every option has a variable, which the flag beats."""
    return text(editor.options.get(name) or editor.environment.get(f"PET_{name.upper()}"))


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

    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        count = _value(editor, "nproc_per_node") or "1"
        each = gpus if count in ("gpu", "auto") else whole_number(count)
        return each * self.rendezvous(editor).launchers if each else None

    def hold_world_size(self, editor: JobEditor, ranks: int) -> None:
        if editor.options.get("--nproc_per_node") in ("gpu", "auto"):
            editor.options.set("--nproc_per_node", str(ranks // self.rendezvous(editor).launchers))

    def rendezvous(self, editor: JobEditor) -> Rendezvous:
        count, backend = node_count(_value(editor, "nnodes") or "1"), _value(editor, "rdzv_backend") or "static"
        rank, endpoint, static = _value(editor, "node_rank"), _value(editor, "rdzv_endpoint"), backend == "static"
        address, port = split_endpoint(endpoint) if endpoint else (None, None)
        if static and not endpoint:
            address, port = _value(editor, "master_addr"), _value(editor, "master_port")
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
            run_id=_value(editor, "rdzv_id") or (None if static or count == 1 else "none"),
            ranks_itself=not static,
        )

    def join(self, editor: JobEditor, rendezvous: Rendezvous) -> None:
        stated = {"node_rank": rendezvous.rank, "rdzv_id": rendezvous.run_id}
        if rendezvous.ranks_itself or _value(editor, "rdzv_endpoint"):
            stated["rdzv_endpoint"] = text(":".join(filter(None, [rendezvous.address, rendezvous.port])))
        else:
            stated |= {"master_addr": rendezvous.address, "master_port": rendezvous.port}
        if rendezvous.launchers > 1:  # run.sh does not have the variables that they may have come from
            stated |= {name: _value(editor, name) for name in ("nnodes", "nproc_per_node", "rdzv_backend")}
        for name, value in stated.items():
            if value is not None:
                editor.options.set(f"--{name}", value)
        for name in self.naming_nodes if rendezvous.is_for_anywhere else ():
            editor.options.remove(name)

    def bind(self, editor: JobEditor, port: int) -> None:
        if editor.options.find("--standalone"):  # it picks a free port itself
            return
        if editor.options.find("--rdzv_endpoint") or editor.options.get("--rdzv_backend") == "c10d":
            editor.options.set("--rdzv_endpoint", f"127.0.0.1:{port}")
        else:
            editor.options.set("--master_port", str(port))
