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
# sbatch accelerate.sbatch train.py --config x.yaml
#
# Several nodes with accelerate, whose own options, such as --config_file, go before the script.
set -e
options=() # autofit's own, such as (--allow cutoff)

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # since SLURM 22.05, srun does not inherit it

# With one GPU on each node and no config, accelerate would train on each node alone.
if [[ $gpus == 1 && ! " $* " =~ \ --(config_file|use_deepspeed|use_fsdp) &&
  ! -f ${HF_HOME:-$HOME/.cache/huggingface}/accelerate/default_config.yaml ]]; then
  set -- --multi_gpu "$@"
fi

# Each task's own shell must put in its rank, hence the single quotes.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit bash -c 'exec autofit launch --machine_rank "$SLURM_NODEID" "$@"' bash \
  --recover 3 "${options[@]}" --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * gpus)) \
  --main_process_ip "$address" --main_process_port "$port" "$@"
