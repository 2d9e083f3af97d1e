"""A plain Accelerate loop with flag names of its own."""

import argparse
import contextlib
import os

import accelerate
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--per-gpu", type=int, default=8)
parser.add_argument("--gradient-accumulate-every", type=int, default=2)
parser.add_argument("--grad-ckpt", action="store_true")
parser.add_argument("--by-hand", action="store_true", help="accumulate without Accelerator.accumulate")
parser.add_argument("--clip", type=float, default=0.0)
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--output-dir", default="loop-output")
args = parser.parse_args()

every = args.gradient_accumulate_every
accelerator = accelerate.Accelerator(gradient_accumulation_steps=1 if args.by_hand else every)
torch.manual_seed(0)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **shape))
if args.grad_ckpt:
    model.gradient_checkpointing_enable()
rows = [{"input_ids": row, "labels": row} for row in torch.randint(128, (128, 64))]
loader = torch.utils.data.DataLoader(rows, batch_size=args.per_gpu, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3), loader)

try:
    model.train()
    print("a batch has", list(next(iter(loader))))
    for _ in range(args.epochs):
        for index, batch in enumerate(loader, 1):
            with contextlib.nullcontext() if args.by_hand else accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss / (every if args.by_hand else 1))
                if args.by_hand and index % every:
                    continue
                if args.clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), args.clip)
                optimizer.step()
                optimizer.zero_grad()
finally:
    os.makedirs(args.output_dir, exist_ok=True)
    accelerator.save(accelerator.get_state_dict(model), os.path.join(args.output_dir, "model.pt"))
