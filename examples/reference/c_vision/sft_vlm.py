"""Fine-tunes a vision-language model on TRL's parser and trainer, as TRL's own vision example does."""

import datasets
import torch
import transformers
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config

script, training, options = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
training.max_length = None  # a cut could fall within an image's tokens
model = transformers.AutoModelForImageTextToText.from_pretrained(
    options.model_name_or_path, dtype=getattr(torch, options.dtype), attn_implementation=options.attn_implementation
)
rows = datasets.Dataset.from_json(script.dataset_name).select_columns(["messages", "images"])
trainer = SFTTrainer(
    model=model,
    args=training,
    train_dataset=rows.cast_column("images", datasets.List(datasets.Image())),
    peft_config=get_peft_config(options),
)
trainer.train()
trainer.save_model(training.output_dir)
trainer.accelerator.end_training()
