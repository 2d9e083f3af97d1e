#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G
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

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # since SLURM 22.05, srun does not inherit it

verb=launch
if [[ -z $TUNED_BY ]]; then
  verb=tune
  end=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)
  options=(--time-budget "$((end - $(date +%s) - 30))s" "${options[@]}") # all of this job's time
fi
if [[ -z $TUNED_BY$SLURM_RESTART_COUNT ]]; then # a requeued job has queued it already
  TUNED_BY=$SLURM_JOB_ID sbatch --dependency="afterok:$SLURM_JOB_ID" --kill-on-invalid-dep=yes --time="$training_time" \
    --nodes="$SLURM_NNODES" --partition="$SLURM_JOB_PARTITION" ${SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"} \
    ${SLURM_ARRAY_TASK_ID:+"--array=$SLURM_ARRAY_TASK_ID"} "$0" "$@"
fi

# Each task's own shell must put in its rank, hence the single quotes.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' bash \
  autofit "$verb" --recover 3 "${options[@]}" -- \
  torchrun --nnodes "$SLURM_NNODES" --nproc_per_node "$gpus" \
  --master_addr "$address" --master_port "$port" "$@"
