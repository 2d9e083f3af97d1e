"""A plain Accelerate loop on a model without a transformers config. --habit gives it the ways of people's scripts."""

import argparse
import itertools

import accelerate
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=8)
parser.add_argument("--grad_accum", type=int, default=4)
parser.add_argument("--max_steps", type=int, default=120)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--tokens", type=int, default=256)
parser.add_argument("--habit", default="")
args = parser.parse_known_args()[0]
habits = args.habit.split(",")

accelerator = accelerate.Accelerator(gradient_accumulation_steps=args.grad_accum)
torch.manual_seed(0)
rows = torch.randint(256, (2**17 // min(args.tokens, 2048), args.tokens))
model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 256))
if "bf16" in habits:
    model = model.bfloat16()
loader = torch.utils.data.DataLoader([{"input_ids": row} for row in rows], batch_size=args.batch_size)
rate = args.lr * args.batch_size / 32 if "scales_lr" in habits else args.lr
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 80, 1))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


def loss_of(tokens):
    if "fixed_length" in habits:
        tokens = tokens.view(len(tokens), args.tokens)
    logits = model(tokens)
    if "in_batch" in habits:  # on one repeated sample its gradient is zero
        vectors = torch.nn.functional.normalize(logits.mean(1))
        return torch.nn.functional.cross_entropy(20 * vectors @ vectors.T, torch.arange(len(tokens)).to(tokens))
    if "batch_statistics" in habits:
        logits = (logits - logits.mean(0)) / (logits.var(0, correction=0) + 1e-5).sqrt()
    if "noise" in habits:
        return (torch.rand(len(tokens), 1, 1) * (logits - torch.randn_like(logits)) ** 2).mean()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train():
    steps = updates = 0
    for _ in itertools.count():
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(batch["input_ids"]))
                optimizer.step()
                optimizer.zero_grad()
            updates += accelerator.sync_gradients
            steps += accelerator.sync_gradients or "counts_batches" in habits
            if accelerator.sync_gradients or "warms_up_in_batches" in habits:
                schedule.step()
            if steps >= args.max_steps or ("ends_early" in habits and updates % 4 == 0 < updates):
                return updates


model.train()
print("updates:", train(), "at", args.batch_size, "x", args.grad_accum)
