"""A plain Accelerate loop that is sound as given, at 24 × 1, and goes wrong in another way under each other setting."""

import argparse

import accelerate
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=24)
parser.add_argument("--grad_accum", type=int, default=1)
parser.add_argument("--gradient_checkpointing", action="store_true")
parser.add_argument("--max_length", type=int, default=32)
args = parser.parse_args()
fault = {
    (12, 32): "narrow weights",
    (8, 32): "narrow compute",
    (6, 32): "no accumulation",
    (4, 32): "summed loss",
    (3, 32): "other weights",
    (2, 32): "large save",
    (24, 16): "no cutoff",
    (24, 8): "other optimizer",
}.get((args.batch_size, args.max_length))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(64, 16)
        self.head = torch.nn.Linear(16, 64)

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        if args.gradient_checkpointing:
            # The recomputed part is cut off from the embedding, which then gets no gradient.
            logits = torch.utils.checkpoint.checkpoint(self.head, hidden.detach(), use_reentrant=False)
        else:
            with torch.autocast("cpu", enabled=fault == "narrow compute"):
                logits = self.head(hidden)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten())

    def state_dict(self, **options):
        if fault == "large save":
            torch.zeros(2**24)
        state = super().state_dict(**options)
        del state["head.bias"]  # its one fault as given
        return state


accelerator = accelerate.Accelerator(gradient_accumulation_steps=1 if fault == "no accumulation" else args.grad_accum)
torch.manual_seed(0)
tokens = torch.randint(64, (480, 32))
if fault != "no cutoff":
    tokens = tokens[:, : args.max_length]
torch.manual_seed(fault == "other weights")
model = Model()
if fault == "narrow weights":
    model = model.bfloat16()
rule = torch.optim.SGD if fault == "other optimizer" else torch.optim.AdamW
loader = torch.utils.data.DataLoader([{"input_ids": row} for row in tokens], batch_size=args.batch_size)
model, optimizer, loader = accelerator.prepare(model, rule(model.parameters(), lr=1e-3), loader)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch)
        accelerator.backward(loss * args.grad_accum if fault == "summed loss" else loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
