"""The jobs that train without Trainer or Accelerator: in plain torch, on DeepSpeed's engine or with Lightning."""

from tests.outside.case import TORCHRUN, Case
from tests.outside.sources import Source
from tests.project import GiB, MiB

# Its default port may be taken by another test.
DEEPSPEED = "deepspeed --master_port 29611"
NANOGPT_CONFIG = """\
batch_size = 12
block_size = 1024
gradient_accumulation_steps = 4

max_iters = 12
lr_decay_iters = 12
warmup_iters = 2

eval_interval = 10
eval_iters = 2

compile = False
"""

PLAIN_TORCH = [
    Case(
        name="full_size_nanogpt",
        script=Source("karpathy/nanoGPT", "train.py"),
        beside={name: Source("karpathy/nanoGPT", name) for name in ("model.py", "configurator.py")},
        written={"config/train_short.py": NANOGPT_CONFIG},
        inputs={"data/openwebtext": "tokens"},
        launcher=TORCHRUN,
        arguments="config/train_short.py",
        updates=13,  # it counts from 0 to max_iters
        gpus=2,
        memory_bytes=8 * GiB,
        checked=("eval", "save"),
        split="changes",
    ),
    Case(
        name="full_size_torchvision",
        script=Source("pytorch/vision", "references/classification/train.py"),
        beside={
            name: Source("pytorch/vision", f"references/classification/{name}")
            for name in ("presets.py", "sampler.py", "transforms.py", "utils.py")
        },
        inputs={"data": "imagenet"},
        launcher=TORCHRUN,
        arguments="--model resnet50 --data-path data --output-dir output --batch-size 64 --epochs 1 --workers 1",
        updates=16,
        gpus=2,
        cudnn=False,
        memory_bytes=5 * GiB,
        # It has no accumulation, and BatchNorm ties each sample to the rest of its micro-batch.
        status="nothing_fits",
        reason=("the micro-batch must stay, since BatchNorm",),
    ),
]

ON_DEEPSPEED = [
    Case(
        name="full_size_deepspeed_bert",
        script=Source("deepspeedai/DeepSpeedExamples", "training/HelloDeepSpeed/train_bert_ds.py"),
        # Both names are the script's own, and a folder comes before the Hub.
        inputs={"roberta-base": "roberta-tokenizer", "wikitext": "wikitext"},
        launcher=f"{DEEPSPEED} --num_gpus 2",
        arguments="--checkpoint_dir output --batch_size 128 --num_iterations 17 --checkpoint_every 10",
        updates=16,  # it stops before the last iteration
        gpus=2,
        memory_bytes=6 * GiB,
        # DeepSpeed's config is in the code, and has no accumulation.
        status="nothing_fits",
        reason=(r"accumulation cannot be set: it is fixed in code at train_bert_ds\.py:\d+; save that config",),
    ),
    Case(
        name="deepspeed_cifar",
        script=Source("deepspeedai/DeepSpeedExamples", "training/cifar/cifar10_deepspeed.py"),
        inputs={"data/cifar-10-batches-py": "cifar"},
        launcher=f"{DEEPSPEED} --num_gpus 1",
        arguments="--epochs 1 --dtype fp32 --stage 2",
        updates=20,
        memory_bytes=64 * MiB,
        # DeepSpeed's config is in the code, with the batch size and the buckets that take nearly all the memory.
        # Only its stage has a flag.
        checked=("eval",),  # it saves nothing
        split="stays",
    ),
]

ON_LIGHTNING = [
    Case(
        name="full_size_lightning_cli",
        script=Source("Lightning-AI/pytorch-lightning", "examples/pytorch/domain_templates/imagenet.py"),
        inputs={"data": "imagenet"},
        # The script divides its batch size and its workers among the ranks.
        arguments="fit --model.data_path data --model.arch vit_b_16 --model.batch_size 128 --model.workers 2"
        " --trainer.devices 2 --trainer.max_epochs 1",
        updates=16,
        gpus=2,
        memory_bytes=8 * GiB,
        checked=("eval", "save"),
        split="changes",
    ),
    Case(
        name="full_size_litgpt",
        # The loop is in the installed package, and this is its recipe for the model.
        script=Source("Lightning-AI/litgpt", "config_hub/finetune/llama-3.2-1B/full.yaml"),
        inputs={"checkpoints/meta-llama/Llama-3.2-1B": "litgpt-llama-3.2-1b", "data": "instructions"},
        launcher="python -m litgpt finetune_full --config",
        arguments="--data JSON --data.json_path data --data.num_workers 0 --train.global_batch_size 16"
        " --train.micro_batch_size 16 --train.max_steps 16 --train.lr_warmup_steps 2"
        " --eval.interval 10 --eval.max_new_tokens 4",
        updates=16,
        gpus=1,
        memory_bytes=24 * GiB,
        checked=("eval", "save"),
        split="changes",
    ),
]

OTHER_LOOPS = [*PLAIN_TORCH, *ON_DEEPSPEED, *ON_LIGHTNING]
