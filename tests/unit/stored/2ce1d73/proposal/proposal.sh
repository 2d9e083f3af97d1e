#!/bin/sh
# A proposal: it fits, but it changes the training. See result.json.
set -e
self=$(readlink -f -- "$0")
# The job's relative paths start here.
cd -P -- "$(dirname -- "$self")"/..
export ACCELERATE_USE_CPU=true
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/2ce1d73/release
[ -n "${CUDA_VISIBLE_DEVICES+set}" ] || export CUDA_VISIBLE_DEVICES=''
program=/tmp/project/2ce1d73/cpu/bin/python
[ -x "$program" ] || program=python  # on another machine
exec "$program" tiny.py --report_to none --save_strategy no --output_dir output --disable_tqdm true --max_steps 2 --per_device_train_batch_size 1 --max_length 224 --usual_length 60 --tail 0.8 "$@"
