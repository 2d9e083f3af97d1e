#!/bin/sh
# Trial 2, without the probe.
set -e
# The job's relative paths start here.
cd -P -- "$(dirname -- "$(readlink -f -- "$0")")"/../../..
export ACCELERATE_USE_CPU=true
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/70fef93/release
[ -n "${CUDA_VISIBLE_DEVICES+set}" ] || export CUDA_VISIBLE_DEVICES=''
exec /tmp/project/70fef93/cpu/bin/python habits.py --max_steps 12 --batch_size 2 --grad_accum 16 "$@"
