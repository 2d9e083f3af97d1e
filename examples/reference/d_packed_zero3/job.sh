#!/bin/sh
# Prepare with: python ../prepare.py qwen2
# Any arguments go before the launcher: sh job.sh autofit launch --
exec "$@" llamafactory-cli train sft.yaml
