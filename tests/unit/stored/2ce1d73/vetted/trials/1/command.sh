#!/bin/sh
# Trial 1, without the probe.
set -e
self=$(readlink -f -- "$0")
# The job's relative paths start here.
cd -P -- "$(dirname -- "$self")"/../../..
export ACCELERATE_USE_CPU=true
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/2ce1d73/release
[ -n "${CUDA_VISIBLE_DEVICES+set}" ] || export CUDA_VISIBLE_DEVICES=''
program=/tmp/project/2ce1d73/cpu/bin/python
[ -x "$program" ] || program=python  # on another machine
exec "$program" habits.py --max_steps 12 "$@"
