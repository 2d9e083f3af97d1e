#!/bin/sh
# Prepare with: python ../prepare.py mixtral
# Any arguments go before the launcher: sh job.sh autofit launch --
exec "$@" accelerate launch --config_file fsdp.yaml train.py qlora.yaml
