#!/bin/sh
# Prepare with: python ../prepare.py mistral --longest 4096
# Any arguments go before the launcher: sh job.sh autofit launch --
export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:256
exec "$@" accelerate launch -m axolotl.cli.train dpo.yml
