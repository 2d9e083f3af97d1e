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
# sbatch deepspeed.sbatch train.py --deepspeed ds.json
#
# Several nodes with DeepSpeed's launcher. autofit reaches the hosts through srun, so it needs no ssh or pdsh.
set -e
options=() # autofit's own, such as (--allow cutoff)

hostfile=$(mktemp "$PWD/.hostfile.XXXXXX") # where all nodes can read it
trap 'rm -f "$hostfile"' EXIT
scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/$/ slots=${SLURM_GPUS_ON_NODE:-1}/" >"$hostfile"

autofit launch "${options[@]}" -- \
  deepspeed --hostfile "$hostfile" --master_port $((20000 + SLURM_JOB_ID % 10000)) "$@"
