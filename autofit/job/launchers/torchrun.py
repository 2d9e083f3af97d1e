"""`torchrun`, and the modules behind it."""

from __future__ import annotations

from autofit.job.draft import Draft
from autofit.job.launchers.base import Launcher
from autofit.job.places import whole_number


class Torchrun(Launcher):
    names = (("torchrun",),)
    modules = ("torch.distributed.run", "torch.distributed.launch")
    valueless = (
        *("-h", "--help", "--standalone", "-m", "--module", "--no_python", "--run_path", "--virtual_local_rank"),
        "--use_env",
    )
    telltale = ("nproc_per_node", "nnodes", "standalone", "rdzv_endpoint", "rdzv_backend", "rdzv_id")

    def world_size(self, draft: Draft, gpus: int | None) -> int | None:
        count = draft.options.get("--nproc_per_node") or draft.environment.get("PET_NPROC_PER_NODE", "1")
        return (gpus or None) if count in ("gpu", "auto") else whole_number(count) or None

    def hold_world_size(self, draft: Draft, ranks: int) -> None:
        if draft.options.get("--nproc_per_node") in ("gpu", "auto"):
            draft.options.set("--nproc_per_node", str(ranks))

    def spans_nodes(self, draft: Draft) -> bool:
        nodes = draft.options.get("--nnodes") or draft.environment.get("PET_NNODES", "1")
        return nodes not in ("1", "1:1")

    def bind(self, draft: Draft, port: int) -> None:
        if draft.options.find("--standalone"):  # it picks a free port itself
            return
        if draft.options.find("--rdzv_endpoint") or draft.options.get("--rdzv_backend") == "c10d":
            draft.options.set("--rdzv_endpoint", f"127.0.0.1:{port}")
        else:
            draft.options.set("--master_port", str(port))
