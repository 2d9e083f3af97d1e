### model
model_name_or_path: model
flash_attn: disabled  # the report asks for fa2, and its error shows that this was in force

### method
stage: sft
do_train: true
finetuning_type: full
deepspeed: zero3_offload.json

### data
dataset: records,more_records
template: default
cutoff_len: 8192
packing: true
overwrite_cache: true

### training
output_dir: output
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1e-5
max_steps: 2
bf16: true
ddp_timeout: 180000000
report_to: none
