"""Extends a model's context with a loop of its own. Precision, attention and checkpointing are decided in the code."""

import argparse
import datetime
import json
from pathlib import Path

import accelerate
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--data", default="data/text/train.jsonl")
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--gradient-accumulate-every", type=int, default=8)
parser.add_argument("--truncate", type=int, default=8192)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--deepspeed", action="store_true", help="take the optimizer from the DeepSpeed config")
parser.add_argument("--output-dir", required=True)
parser.add_argument("--max-train-steps", type=int, default=400)
args = parser.parse_args()

accelerator = accelerate.Accelerator(
    gradient_accumulation_steps=args.gradient_accumulate_every,
    mixed_precision="bf16",
    kwargs_handlers=[accelerate.InitProcessGroupKwargs(timeout=datetime.timedelta(seconds=1_000_000))],
)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, attn_implementation="sdpa")
model.config.use_cache = False
if args.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)

texts = [json.loads(line)["text"] for line in Path(args.data).read_text().splitlines()]
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)("".join(texts))["input_ids"])
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.truncate, args.truncate // 8)]
loader = torch.utils.data.DataLoader(rows, batch_size=args.batch_size, shuffle=True)

make_optimizer = accelerate.utils.DummyOptim if args.deepspeed else torch.optim.AdamW
model, optimizer, loader = accelerator.prepare(model, make_optimizer(model.parameters(), lr=2e-5), loader)
if not args.lora:
    model.gradient_checkpointing_enable()  # after prepare(), which FSDP and DeepSpeed pass on and DDP does not

model.train()
steps = 0
while steps < args.max_train_steps:
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        steps += accelerator.sync_gradients
        if steps == args.max_train_steps:
            break

accelerator.unwrap_model(model).save_pretrained(
    args.output_dir, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
)
accelerator.end_training()
