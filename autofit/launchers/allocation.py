"""What a batch script knows of its allocation only once it runs: references to the templates' shell variables."""

from autofit.launchers.base import reference

NODES = reference("SLURM_NNODES")
NODE_RANK = reference("SLURM_NODEID")
GPUS_PER_NODE = reference("gpus")
GPUS = reference("((SLURM_NNODES * gpus))")
ADDRESS = reference("address")
PORT = reference("port")
HOSTFILE = reference("hostfile")
JOB_ID = reference("SLURM_JOB_ID")

# The usual names, which LLaMA-Factory and many shell scripts read.
NODE_VARIABLES = {
    "NNODES": NODES,
    "NODE_RANK": NODE_RANK,
    "NPROC_PER_NODE": GPUS_PER_NODE,
    "MASTER_ADDR": ADDRESS,
    "MASTER_PORT": PORT,
}
# torch.distributed's, for a task that is itself a rank.
RANK_VARIABLES = {
    "WORLD_SIZE": reference("SLURM_NTASKS"),
    "RANK": reference("SLURM_PROCID"),
    "LOCAL_WORLD_SIZE": reference("((SLURM_NTASKS / SLURM_NNODES))"),
    "LOCAL_RANK": reference("SLURM_LOCALID"),
    "MASTER_ADDR": ADDRESS,
    "MASTER_PORT": PORT,
}
