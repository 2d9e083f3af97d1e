"""No sharding: one process, or torch's DistributedDataParallel with a whole copy on each rank."""

from autofit.engines.base import Engine
from autofit.engines.ddp.cost import DdpCost

DDP = Engine(
    name="ddp",
    title="DDP",
    shardings=("none",),
    cost=DdpCost,
    checkpoint_files={"none": "optimizer.pt"},
    optimizer_files="optimizer.pt",
)
