#!/bin/sh
# The job with the settings that autofit vetted. It does not need autofit.
set -e
self=$(readlink -f -- "$0")
# The job's relative paths start here.
cd -P -- "$(dirname -- "$self")"/..
export ACCELERATE_USE_CPU=true
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/56d8a25/release
[ -n "${CUDA_VISIBLE_DEVICES+set}" ] || export CUDA_VISIBLE_DEVICES=''
program=/tmp/project/56d8a25/cpu/bin/python
[ -x "$program" ] || program=python  # on another machine
exec "$program" habits.py --max_steps 12 --batch_size 2 --grad_accum 16 "$@"
