#!/bin/sh
# Trial 1, without the probe.
set -e
self=$(readlink -f -- "$0")
# The job's relative paths start here.
cd -P -- "$(dirname -- "$self")"/../../..
export OMP_NUM_THREADS=1
export PYTHONPATH=/tmp/project/56d8a25/release
export USE_HUB_KERNELS=0
program=/tmp/project/56d8a25/cuda/bin/python
[ -x "$program" ] || program=python  # on another machine
exec "$program" -m torch.distributed.run --nproc_per_node 2 --master_port 38749 tiny.py --report_to none --save_strategy no --output_dir output --disable_tqdm true --max_steps 2 "$@"
