"""What each failure means and what to change, without the job's own files. Lines are in Trainer's names."""

import re
from collections.abc import Iterator

from autofit.core.explanation import Cure
from autofit.diagnose.error_messages import Cause
from autofit.engines.deepspeed.cures import OFFLOAD_OPTIMIZER, SHARD_WEIGHTS
from autofit.knobs import KNOBS, allocator


def _line(knob: str, value: str) -> str:
    """A line of YAML that sets a knob, as scripts most often spell it."""
    spelling = next(spelling for spelling in KNOBS[knob].spellings if spelling.says(value))
    text = str(spelling.values[value]).lower() if spelling.values else value
    return f"{spelling.advised or spelling.names[0]}: {text}"


_WORKERS = Cure("use fewer data workers: each has its own copy", ("dataloader_num_workers: 0",))
_ON_HOST = (
    Cure("ask for all of the node's memory", ("#SBATCH --mem=0",)),
    Cure("load the weights once for each node, and not for each rank", ("fsdp_cpu_ram_efficient_loading: true",)),
    Cure("offload less, or spread it over more nodes: an offloaded optimizer takes 16 bytes a weight"),
    _WORKERS,
)
_WAITING = (
    Cure("read the other ranks' logs: one stopped first, or took another path through the model"),
    Cure("see which collective each rank is in", ("export NCCL_DEBUG=WARN TORCH_NCCL_TRACE_BUFFER_SIZE=2000",)),
    Cure("if one rank was tokenizing or saving, let the others wait longer", ("ddp_timeout: 7200",)),
)
_SHARDED_SAVE = Cure(
    "save in shards, so that no GPU gathers the whole state",
    ("fsdp_state_dict_type: SHARDED_STATE_DICT", "accelerate merge-weights CHECKPOINT OUT  # afterwards"),
)
KNOWN: dict[Cause, tuple[str, tuple[Cure, ...]]] = {
    Cause.DEVICE_OOM: ("out of GPU memory", ()),
    Cause.BROKEN_SAVE: (
        "out of GPU memory while FSDP saved: it only warns, and the checkpoint is broken",
        (_SHARDED_SAVE,),
    ),
    Cause.NO_CUDNN_ENGINE: (
        "cuDNN found no way to run an operation, probably for lack of GPU memory for its workspace",
        (
            Cure(
                "if it also fails on a nearly empty GPU, look for a second cuDNN on the library path",
                ("env -u LD_LIBRARY_PATH COMMAND...",),
            ),
        ),
    ),
    Cause.HOST_OOM: ("out of host memory", _ON_HOST),
    Cause.PINNED_OOM: (
        "out of pinned host memory, although the message names CUDA",
        (
            Cure("do not pin", ("dataloader_pin_memory: false", '"pin_memory": false  # in a DeepSpeed config')),
            *_ON_HOST,
        ),
    ),
    Cause.KILLED: (
        "a process was killed by SIGKILL, probably for lack of host memory",
        (Cure("confirm it", ("sacct -j JOB -o State,MaxRSS,ReqMem", "dmesg -T | grep -i oom")), *_ON_HOST),
    ),
    Cause.HANG: ("the ranks fell out of step and waited for each other; no rank logged a lack of memory", _WAITING),
    Cause.ABORTED: ("a rank aborted, probably after waiting for the others; no rank logged a lack of memory", _WAITING),
    Cause.TIME_LIMIT: (
        "SLURM ended the job at its time limit",
        (
            Cure("ask for more time", ("#SBATCH --time=D-HH:MM:SS",)),
            Cure("save as it goes, and go on in a new job", ("save_strategy: steps", "resume_from_checkpoint: DIR")),
        ),
    ),
    Cause.CANCELLED: ("the job was cancelled or preempted", (Cure("see by whom", ("sacct -j JOB -o State%30",)),)),
    Cause.DISK_FULL: (
        "a disk or a quota is full",
        (Cure("keep fewer checkpoints", ("save_total_limit: 1",)), Cure("move the caches", ("export HF_HOME=DIR",))),
    ),
    Cause.SMALL_SHM: (
        "/dev/shm, which data workers and NCCL use, is probably too small",
        (Cure("enlarge it", ("docker run --shm-size=16g",)), Cure("do without it", _WORKERS.lines)),
    ),
    Cause.LOCKED_MEMORY: (
        "InfiniBand could not lock memory, probably because of the limit on that",
        (Cure("lift the limit", ("ulimit -l unlimited", "#SBATCH --propagate=NONE")),),
    ),
    Cause.KERNEL_TOO_LARGE: (
        "a Triton kernel needs more on-chip memory than this kind of GPU has, however empty the card is",
        (Cure("update the library that the traceback names, or turn its kernel off", (_line("fused_loss", "off"),)),),
    ),
    Cause.HARDWARE: (
        "a GPU or a node is faulty",
        (Cure("tell the administrators, and keep off that node", ("#SBATCH --exclude=NODE",)),),
    ),
    Cause.LOSS_SCALE: (
        "gradients overflow in fp16 at any loss scale",
        (
            Cure("train in bf16, on Ampere or later", ("fp16: false", "bf16: true"), changes_training=True),
            Cure("lower the learning rate, and look for samples without labels", changes_training=True),
        ),
    ),
    Cause.FSDP_QUANTIZATION: (
        "FSDP needs all weights in one floating type, and the quantized ones are stored in another",
        (Cure("store them in the type that the model is loaded in", ("bnb_4bit_quant_storage: bfloat16",)),),
    ),
    Cause.ERROR: ("the job failed with an error that is not about memory", ()),
    Cause.AFTERMATH: (
        "this log has only the clean-up that follows any failure",
        (Cure("find the first error in stderr, or in another node's log", ("autofit explain slurm-JOB*",)),),
    ),
}
_EXPANDABLE = Cure("let the allocator join its pieces", (f"export {allocator.VARIABLES[0]}=expandable_segments:True",))
_FLASH = Cure("use attention that makes no matrix of scores", (_line("attention", "flash") + "  # or sdpa",))
_FUSED = Cure("compute the loss in pieces, without the whole logits", (_line("fused_loss", "on"),))
_BATCH = Cure(
    "split the batch further, unless it is 1 already",
    (_line("micro_batch", "HALF"), _line("accumulation", "DOUBLE")),
)
_RECOMPUTE = Cure("recompute activations", (_line("checkpointing", "on"),))
_SHARD = Cure("shard the weights and the optimizer: data parallelism keeps a whole copy on each GPU", (SHARD_WEIGHTS,))
_OFFLOAD = Cure("keep the optimizer on the host", (OFFLOAD_OPTIMIZER,))
_SHORTEN = Cure("lower the cutoff, which truncates samples", (_line("cutoff", "LESS"),), changes_training=True)
_QUANTIZE = Cure(
    "train adapters on 4-bit weights", ("use_peft: true", _line("quantization", "4bit")), changes_training=True
)
# What a traceback has if the job does this already.
_IN_FORCE = {
    _SHARD: r"zero/stage3\.py|distributed/fsdp/",
    _RECOMPUTE: r"utils/checkpoint\.py",
    _QUANTIZE: "bitsandbytes/",
}
_BY_TENSOR: dict[str | None, tuple[Cure]] = {"attention": (_FLASH,), "logits": (_FUSED,)}
_BY_PHASE = {
    "eval": (
        Cure("evaluate in smaller batches: the default is 8, whatever the training's", (_line("eval_batch", "1"),)),
        Cure("move predictions to the host as they come", ("eval_accumulation_steps: 1",)),
    ),
    "save": (_SHARDED_SAVE,),
    "resume": (Cure("load the checkpoint on the host first, or save it in shards", _SHARDED_SAVE.lines[:1]),),
}


def first_aid(readings: dict[str, str], phase: str | None, tensor: str | None, is_crowded: bool) -> Iterator[Cure]:
    """For what the log itself points to, and no prediction could know."""
    if is_crowded:
        yield Cure("give each rank its own GPU before any CUDA call", ("torch.cuda.set_device(local_rank)",))
    elif "stranger" in readings:
        yield Cure("find what else runs on the GPU, and end it or take a free one", ("nvidia-smi",))
    if "capped" in readings:
        yield Cure("raise the cap that torch.cuda.set_per_process_memory_fraction sets")
    yield from _BY_PHASE.get(phase or "", ())
    if "huge_tensor" in readings:
        yield from _BY_TENSOR.get(tensor, ())
    if "fragmentation" in readings:
        yield _EXPANDABLE


def usual(readings: dict[str, str], phase: str | None, tensor: str | None, trace: str) -> list[Cure]:
    """No batch is on the card while loading, saving or updating, and sharding never shrinks one sample's tensors."""
    if phase in _BY_PHASE:
        return []
    if phase in ("load", "optimizer_step") or tensor == "weights":
        cures = [_SHARD, _OFFLOAD, _QUANTIZE]
    elif "huge_tensor" in readings and tensor:
        cures = [_BATCH, _SHORTEN]
    else:
        cures = [*_BY_TENSOR.get(tensor, ()), _BATCH, _RECOMPUTE, _SHARD, _OFFLOAD, _QUANTIZE, _SHORTEN]
    return [cure for cure in cures if not (cure in _IN_FORCE and re.search(_IN_FORCE[cure], trace))]
