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
# sbatch accelerate.sbatch train.py --config x.yaml
#
# Several nodes with accelerate, whose own options, such as --config_file, go before the script.
set -e
options=() # autofit's own, such as (--allow cutoff)

# Load modules and activate the job's environment here, unless that is done before sbatch.

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))

# srun does not inherit --cpus-per-task since SLURM 22.05, and does inherit --export=NONE.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
export SLURM_EXPORT_ENV=ALL

task() {
  # With one GPU on each node and no config, accelerate would train on each node alone.
  if [[ $gpus == 1 && $SLURM_NNODES != 1 && ! " $* " =~ \ --(config_file|use_deepspeed|use_fsdp) &&
    ! -f ${HF_HOME:-$HOME/.cache/huggingface}/accelerate/default_config.yaml ]]; then
    set -- --multi_gpu "$@"
  fi
  exec autofit launch --recover 3 "${options[@]}" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * gpus))" --machine_rank "$SLURM_NODEID" \
    --main_process_ip "$address" --main_process_port "$port" "$@"
}

# Each task has a shell of its own, which knows its rank. It gets the function and its variables as text.
shared=$(declare -p options gpus address port && declare -f task)
exec srun --kill-on-bad-exit bash -ec "$shared; task \"\$@\"" bash "$@"
