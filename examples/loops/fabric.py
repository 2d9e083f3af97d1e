"""A loop on Lightning Fabric, which starts the ranks.

autofit launch -- python fabric.py --batch_size 16
"""

import argparse

import lightning
import torch
from model import Config, LanguageModel, Text
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
for name, default in {**vars(Config()), "tokens": 128, "batch_size": 8, "grad_accum": 1, "epochs": 2}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--strategy", default="auto")
parser.add_argument("--precision", default="32-true")
args = parser.parse_args()

fabric = lightning.Fabric(strategy=args.strategy, precision=args.precision)
fabric.launch()
fabric.seed_everything(0)
model = fabric.setup(LanguageModel(Config(args.hidden_size, args.num_layers, args.vocab_size)))
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-3))
loader, held_out = fabric.setup_dataloaders(
    DataLoader(Text(1024, args.tokens), args.batch_size, shuffle=True),
    DataLoader(Text(32, args.tokens), args.batch_size),
)

for epoch in range(args.epochs):
    model.train()
    for number, tokens in enumerate(loader, 1):
        with fabric.no_backward_sync(model, enabled=number % args.grad_accum != 0):
            fabric.backward(model(tokens) / args.grad_accum)
        if number % args.grad_accum == 0:
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        losses = [model(tokens) for tokens in held_out]
    fabric.print(f"epoch {epoch}: held-out loss {sum(losses) / len(losses):.3f}")

fabric.save("model.ckpt", {"model": model})
