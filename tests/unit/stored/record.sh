#!/usr/bin/env bash
# record.sh COMMIT [CASE...]: lets that commit tune the jobs in project/, and keeps what it wrote in COMMIT/CASE.
#
# No file is edited. Left out are report.html and the trials' logs, which nothing reads back, and cache/. Everything
# runs under /tmp/project, so that no file names a path of this checkout. Commits that record what a trial reads name
# the machine's own paths in reads/, records/ and plan.json, so those are left out there too.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(git -C "$here" rev-parse --show-toplevel)
commit=$1
shift
home=/tmp/project/$commit
trainer="tiny.py --report_to none --save_strategy no --output_dir output --disable_tqdm true --max_steps 2"

mkdir -p /tmp/project
mkdir "$home" "$home/release" "$home/scratch"
trap 'rm -rf "$home"' EXIT
git -C "$root" archive "$commit" | tar -x -C "$home/release"
ln -s "$root/.venv" "$home/cpu"
ln -s "$root/.venv-cuda" "$home/cuda"
ln -s "$root/build/emulator" "$home/emulator"
cp -r "$here/project" "$home/job"
cd "$home/job"
export PYTHONPATH=$home/release OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo PET_LOCAL_ADDR=127.0.0.1
export MASTER_ADDR=127.0.0.1 NCCL_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
tune=(python -m autofit tune --out result --scratch "$home/scratch")

on_cpu() { PATH=$home/cpu/bin:$PATH CUDA_VISIBLE_DEVICES='' ACCELERATE_USE_CPU=true "${tune[@]}" "$@"; }

# shellcheck disable=SC2086
for case in "$@"; do
  case $case in
    vetted)
      on_cpu --memory-limit 7MiB --pin micro_batch=2 -- python habits.py --max_steps 12
      ;;
    proposal)
      on_cpu --memory-limit 4MiB --pin checkpointing=off -- python $trainer \
        --per_device_train_batch_size 1 --max_length 512 --usual_length 60 --tail 0.8 || [ $? = 3 ]
      ;;
    sharded)
      PATH=$home/cuda/bin:$PATH NOGPU_DEVICES=2 NOGPU_MEMORY_GIB=8 NOGPU_BUILD=$home/emulator \
        "$root/tests/emulator/run" "${tune[@]}" --pin sharding=fsdp_full \
        --pin micro_batch=4 --pin checkpointing=off --pin offload=none --pin fused_loss=off --pin allocator=default \
        -- python -m torch.distributed.run --nproc_per_node 2 $trainer
      ;;
  esac
  rm -rf result/report.html result/trials/*/log.txt result/cache "${here:?}/$commit/$case"
  if [ -d result/reads ]; then
    rm -r result/reads result/trials/*/records result/trials/*/plan.json
  fi
  mkdir -p "$here/$commit"
  mv result "$here/$commit/$case"
done
