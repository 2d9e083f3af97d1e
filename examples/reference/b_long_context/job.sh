#!/bin/sh
# Prepare with: python ../prepare.py mistral
# Any arguments go before the launcher: sh job.sh autofit launch --
exec "$@" accelerate launch --config_file fsdp.yaml finetune.py --model model --truncate "${TOKENS:-2048}" \
  --max-train-steps 2 --output-dir output
