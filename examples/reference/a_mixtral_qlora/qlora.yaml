### model
model_name_or_path: model
quantization_bit: 4

### method
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: q_proj,k_proj,v_proj,o_proj

### data
dataset: records
template: default
cutoff_len: 16000
val_size: 0.1

### training
output_dir: output
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
learning_rate: 1e-4
optim: adamw_torch  # the fused one fails in fp16 on offloaded weights
num_train_epochs: 1
fp16: true
ddp_timeout: 180000000
per_device_eval_batch_size: 1
eval_strategy: epoch
report_to: none
