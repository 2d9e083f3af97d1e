#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --mem=480G
#SBATCH --time=01:00:00
#SBATCH --open-mode=append
#
# sbatch tune_then_train.sbatch train.py --config x.yaml
#
# A short job tunes. It queues the long one, which starts only if a config was vetted, and reuses that.
# Both take their resources from the lines above, so set them there and not on sbatch's command line.
set -e
options=() # autofit's own, such as (--allow cutoff)
training_time=2-00:00:00

# Load modules and activate the job's environment here, unless that is done before sbatch.

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))

# srun does not inherit --cpus-per-task since SLURM 22.05, and does inherit --export=NONE.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
export SLURM_EXPORT_ENV=ALL

verb=launch
if [[ -z $TUNED_BY ]]; then
  verb=tune
  end=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o '%A %e' | sed -n "s/^$SLURM_JOB_ID //p")
  options=(--time-budget "$((end - $(date +%s) - 30))s" "${options[@]}") # all of this job's time
fi
if [[ -z $TUNED_BY$SLURM_RESTART_COUNT ]]; then # a requeued job has queued it already
  TUNED_BY=$SLURM_JOB_ID sbatch --dependency="afterok:$SLURM_JOB_ID" --kill-on-invalid-dep=yes --time="$training_time" \
    --nodes="$SLURM_NNODES" --partition="$SLURM_JOB_PARTITION" ${SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"} \
    ${SLURM_ARRAY_TASK_ID:+"--array=$SLURM_ARRAY_TASK_ID"} --export=ALL "$0" "$@"
fi

task() {
  export PET_NODE_RANK="$SLURM_NODEID"
  exec autofit "$verb" --recover 3 "${options[@]}" -- torchrun \
    --nnodes "$SLURM_NNODES" --nproc_per_node "$gpus" --master_addr "$address" --master_port "$port" "$@"
}

# Each task has a shell of its own, which knows its rank. It gets the function and its variables as text.
shared=$(declare -p options gpus address port verb && declare -f task)
exec srun --kill-on-bad-exit bash -ec "$shared; task \"\$@\"" bash "$@"
