#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G
#SBATCH --time=08:00:00
#SBATCH --open-mode=append
#
# sbatch torchrun.sbatch train.py --config x.yaml
#
# Several nodes with torchrun.
set -e
options=() # autofit's own, such as (--allow cutoff)

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # since SLURM 22.05, srun does not inherit it

# Each task's own shell must put in its rank, hence the single quotes.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' bash \
  autofit launch --recover 3 "${options[@]}" -- \
  torchrun --nnodes "$SLURM_NNODES" --nproc_per_node "$gpus" \
  --master_addr "$address" --master_port "$port" "$@"
