# A small Llama on the documentation that ships with Python. Name model_name_or_path and data_file for real work.
max_length: 256
eval_share: 0.02

per_device_train_batch_size: 32  # more than the demo's memory limit can hold
gradient_accumulation_steps: 1
gradient_checkpointing: false
per_device_eval_batch_size: 8

learning_rate: 2.0e-3
max_steps: 30
logging_steps: 10
eval_strategy: steps
eval_steps: 30
save_strategy: "no"
report_to: none
output_dir: output
