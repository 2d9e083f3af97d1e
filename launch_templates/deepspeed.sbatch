#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --mem=480G
#SBATCH --time=08:00:00
#SBATCH --open-mode=append
#
# sbatch deepspeed.sbatch train.py --deepspeed ds.json
#
# Several nodes with DeepSpeed's launcher. autofit reaches the hosts through srun, so it needs no ssh or pdsh.
set -e
options=() # autofit's own, such as (--allow cutoff)

# Load modules and activate the job's environment here, unless that is done before sbatch.

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}
export SLURM_EXPORT_ENV=ALL # srun would inherit --export=NONE

hostfile=$(mktemp "$PWD/.hostfile.XXXXXX") # where all nodes can read it
trap 'rm -f "$hostfile"' EXIT
scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/$/ slots=$gpus/" >"$hostfile"

((SLURM_NNODES == 1)) || set -- --hostfile "$hostfile" "$@"
autofit launch --recover 3 "${options[@]}" -- deepspeed --master_port $((20000 + SLURM_JOB_ID % 10000)) "$@"
