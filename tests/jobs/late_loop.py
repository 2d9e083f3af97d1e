"""A plain loop whose memory grows late, with its own checkpoint. --quirk says what its resuming forgets."""

import argparse
import json
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=16)
parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--growth_mib", type=int, default=0)
parser.add_argument("--start_from")
parser.add_argument("--quirk", default="")
args = parser.parse_args()

STARTED = time.time()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Tanh(), torch.nn.Linear(512, 8))
rows = torch.utils.data.TensorDataset(torch.arange(64), torch.randn(64, 128, 8))
loader = torch.utils.data.DataLoader(rows, args.batch_size)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
first = 0
if args.start_from:
    saved = torch.load(args.start_from)
    model.load_state_dict(saved["model"])
    for name, part in {"optimizer": optimizer, "schedule": schedule}.items():
        if args.quirk != name:
            part.load_state_dict(saved[name])
    first = 0 if args.quirk == "epoch" else saved["epoch"] + 1

for epoch in range(first, args.epochs):
    kept = None
    kept = torch.empty(args.growth_mib * 2**20 * (epoch in (20, 21)), dtype=torch.uint8)
    for number, (numbers, batch) in enumerate(loader):
        time.sleep(0.04)  # for each micro-batch, so that the largest is the fastest on any machine
        with open("samples-0.jsonl", "a") as log:
            update = (epoch * len(loader) + number) // args.gradient_accumulation_steps
            print(json.dumps([STARTED, update, numbers.tolist()]), file=log)
        (torch.nn.functional.mse_loss(model(batch), batch) / args.gradient_accumulation_steps).backward()
        if (number + 1) % args.gradient_accumulation_steps == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    torch.save({"epoch": epoch, **{name: part.state_dict() for name, part in parts.items()}}, "state.pt")
torch.save(model.state_dict(), "final.pt")
