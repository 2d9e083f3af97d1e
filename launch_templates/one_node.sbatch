#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --mem=240G
#SBATCH --time=08:00:00
#SBATCH --open-mode=append
#
# sbatch one_node.sbatch train.py --config x.yaml
#
# autofit spends at most 15% of the time limit on tuning, longer only while nothing fits, and then trains.
# A job that is submitted again reuses the result.
set -e
options=() # autofit's own, such as (--allow cutoff)

# Load modules and activate the job's environment here, unless that is done before sbatch.

exec autofit launch --recover 3 "${options[@]}" "$@"
