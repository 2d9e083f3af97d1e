#!/bin/sh
# Trial 2, without the probe.
set -e
self=$(readlink -f -- "$0")
# The job's relative paths start here.
cd -P -- "$(dirname -- "$self")"/../../..
export ACCELERATE_USE_FSDP=true
export FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP
export FSDP_CPU_RAM_EFFICIENT_LOADING=false
export FSDP_RESHARD_AFTER_FORWARD=true
export FSDP_STATE_DICT_TYPE=FULL_STATE_DICT
export FSDP_TRANSFORMER_CLS_TO_WRAP=LlamaDecoderLayer
export FSDP_VERSION=2
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/56d8a25/release
export USE_HUB_KERNELS=0
program=/tmp/project/56d8a25/cuda/bin/python
[ -x "$program" ] || program=python  # on another machine
exec "$program" -m torch.distributed.run --nproc_per_node 2 --master_port 40221 tiny.py --report_to none --save_strategy no --output_dir output --disable_tqdm true --max_steps 2 --per_device_train_batch_size 4 --gradient_accumulation_steps 2 "$@"
