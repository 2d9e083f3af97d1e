#!/bin/sh
# Trial 2, without the probe.
set -e
# The job's relative paths start here.
cd -P -- "$(dirname -- "$(readlink -f -- "$0")")"/../../..
export ACCELERATE_USE_CPU=true
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/70fef93/release
[ -n "${CUDA_VISIBLE_DEVICES+set}" ] || export CUDA_VISIBLE_DEVICES=''
exec /tmp/project/70fef93/cpu/bin/python tiny.py --report_to none --save_strategy no --output_dir output --disable_tqdm true --max_steps 2 --per_device_train_batch_size 1 --max_length 224 --usual_length 60 --tail 0.8 "$@"
