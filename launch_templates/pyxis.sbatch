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
# IMAGE=./train.sqsh sbatch pyxis.sbatch train.py --config x.yaml
#
# In a container, by Pyxis. bash and autofit must be in the image, and this folder must be shared by the nodes.
set -e
options=() # autofit's own, such as (--allow cutoff)

image=${IMAGE:?name the container image}
inputs=()  # folders outside this one that the job reads, such as (/data/corpus /models)
outputs=() # and those that it writes to, which are made if they are missing
mounts=    # any that get another path inside, such as /data/corpus:/corpus:ro,/models:/m
container_options=()

# Load modules and activate the job's environment here, unless that is done before sbatch.

gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L | wc -l)}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))

# srun does not inherit --cpus-per-task since SLURM 22.05, and does inherit --export=NONE.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
export SLURM_EXPORT_ENV=ALL

# SLURM's commands are not in the container, so autofit is told when the allocation ends.
SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o '%A %e' | sed -n "s/^$SLURM_JOB_ID //p")
export SLURM_JOB_END_TIME

# The container sees those folders, this one and the caches, each under its own path and that of a link's target.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
caches='_CACHE(_DIR|_HOME|_PATH|_LOCATION)?$|^(HF|TORCH|TRITON)_HOME$|^(TORCH_EXTENSIONS_|WANDB_|TMP)DIR$'
for name in $(compgen -e); do
  if [[ $name =~ $caches && ${!name} == /* ]]; then outputs+=("${!name}"); fi
done
srun mkdir -p -- "${outputs[@]}" # some may be on each node's own disk
binds=$mounts
for path in "$PWD" "${inputs[@]}" "${outputs[@]}"; do
  [[ -e $path ]] || continue # it may be a path within the image
  for bound in "$(realpath -- "$path")" "$path"; do
    if [[ $bound == *[,:\"\\]* ]]; then
      echo "cannot bind $bound: its name has a comma, colon, quote or backslash; use another folder" >&2
      exit 2
    fi
    [[ ,$binds, == *",$bound:$bound,"* ]] || binds+=${binds:+,}$bound:$bound
  done
done

container=(--container-image="$image" --container-mounts="$binds" --container-workdir="$PWD" "${container_options[@]}")

# run.sh must start its tasks in the same way, which a task cannot see. autofit reads this list as JSON.
step=(--nodes="$SLURM_NNODES" --ntasks="$SLURM_NTASKS" --cpu-bind=none --kill-on-bad-exit "${container[@]}")
step=("${step[@]//\\/\\\\}")
printf -v listed '"%s",' "${step[@]//\"/\\\"}"
export AUTOFIT_SRUN_OPTIONS="[${listed%,}]"

task() {
  export PET_NODE_RANK="$SLURM_NODEID"
  exec autofit launch --recover 3 "${options[@]}" -- torchrun \
    --nnodes "$SLURM_NNODES" --nproc_per_node "$gpus" --master_addr "$address" --master_port "$port" "$@"
}

# Each task has a shell of its own, which knows its rank. It gets the function and its variables as text.
shared=$(declare -p options gpus address port && declare -f task)
exec srun --kill-on-bad-exit "${container[@]}" bash -ec "$shared; task \"\$@\"" bash "$@"
