"""Each kind of loop with its command, and the two machines on which the contract is run."""

import json
from dataclasses import dataclass

from tests.project import GiB, MiB

TORCHRUN = "torchrun --standalone --nproc-per-node 2"
COMMANDS = {
    "ddp": f"{TORCHRUN} torch_loop.py",
    "scaler": f"{TORCHRUN} torch_loop.py --loss_scale 1024",
    "fsdp": f"{TORCHRUN} torch_loop.py --wrap fsdp",
    "fsdp2": f"{TORCHRUN} torch_loop.py --wrap fsdp2",
    "own_batches": f"{TORCHRUN} own_batches.py",
    "deepspeed": "deepspeed --num_gpus 2 deepspeed_loop.py --deepspeed --deepspeed_config ds.json",
    "lightning": "python lightning_loop.py",
    "fabric": "python fabric_loop.py",
    "accelerate": f"{TORCHRUN} accelerate_loop.py",
}
NEED_GPUS = ("fsdp",)  # torch's FSDP1 refuses the CPU


@dataclass(frozen=True)
class Machine:
    """A micro-batch of 16 needs more than `tight_bytes`, and one of 4 fits with room to spare."""

    name: str
    model: str  # the script's options
    tight_bytes: int
    roomy_bytes: int
    sample_mib: int  # that an evaluation may take for each sample: too much at 16, and little at 4


CPU = Machine("cpu", "", 14 * MiB, 48 * MiB, 4)
# 217 million weights, on sequences of 1,024 tokens.
GPUS = Machine("gpus", "--hidden_size 1024 --num_layers 12 --vocab_size 32000 --tokens 1024", 12 * GiB, 24 * GiB, 1536)


def deepspeed_json(machine):
    batch = {"train_micro_batch_size_per_gpu": 16, "train_batch_size": 32}
    return json.dumps(batch | {"bf16": {"enabled": machine is GPUS}}, indent=2)
