#!/bin/sh
# Prepare with: python ../prepare.py mllama --longest 1024
# Any arguments go before the launcher: sh job.sh autofit launch --
exec "$@" accelerate launch --num_processes 2 --config_file fsdp.yaml sft_vlm.py \
  --model_name_or_path model --dataset_name data/pictures.jsonl --output_dir output --max_steps 2 --report_to none \
  --per_device_train_batch_size 1 --gradient_accumulation_steps 8 --bf16 true --dtype bfloat16 --gradient_checkpointing
