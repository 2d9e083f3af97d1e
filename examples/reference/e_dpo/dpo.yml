base_model: model

load_in_8bit: false
load_in_4bit: false
strict: false

rl: dpo
datasets:
  - path: data/pairs/train.jsonl
    ds_type: json
    split: train
    type: passthrough.default
dataset_prepared_path:
val_set_size: 0
output_dir: output

sequence_len: 16384
sample_packing: false

adapter: lora
lora_model_dir:
lora_r: 64
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true
lora_fan_in_fan_out:

wandb_project:
wandb_name:

gradient_accumulation_steps: 1
micro_batch_size: 1
num_epochs: 1
optimizer: paged_adamw_8bit
lr_scheduler: cosine
learning_rate: 5e-7
warmup_steps: 1

bf16: true
fp16: false
gradient_checkpointing: true
flash_attention:
early_stopping_patience:
resume_from_checkpoint:
local_rank:

debug:
deepspeed: zero2.json
fsdp:
fsdp_config:
special_tokens:
